"""How long a GPU has been at work, by the driver's own count. The host's clock cannot tell."""

import subprocess
import threading
import time
from contextlib import suppress

_EVERY_MS = 200


class DeviceBusy:
    def __init__(self, gpu: str) -> None:
        """`gpu` is its UUID."""
        self._seconds: float | None = None
        self._sampler: subprocess.Popen[str] | None = None
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={_EVERY_MS}"]
        with suppress(OSError):
            self._sampler = subprocess.Popen(
                ["nvidia-smi", f"--id={gpu}", *query],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            threading.Thread(target=self._follow, args=[self._sampler], daemon=True).start()

    def seconds(self) -> float | None:
        """Return None where the driver does not say, as for a MIG slice."""
        return self._seconds

    def close(self) -> None:
        if self._sampler:
            self._sampler.kill()
            self._sampler.wait()

    def _follow(self, sampler: subprocess.Popen[str]) -> None:
        last = time.perf_counter()
        for line in sampler.stdout or ():
            now = time.perf_counter()
            if line.strip().isdigit():
                self._seconds = (self._seconds or 0.0) + (now - last) * int(line) / 100
            last = now
