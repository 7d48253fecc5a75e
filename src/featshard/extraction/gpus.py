"""Finds a job's GPU, and shares those of one machine among its jobs where no scheduler does."""

import errno
import itertools
import logging
import os
import re
import socket
import subprocess
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.features.feature import Feature, with_inputs
from featshard.util.files import digest

_QUEUE_SECONDS, _CARD_SECONDS = 0.1, 0.01  # between tries
_JOBS_FOR_A_CARD = 3  # one computes, one loads its model, and one imports PyTorch
_ROOMY = 0.4  # of a card's memory: with this much in use, a second job like the first fits with room to spare
log = logging.getLogger("featshard")


def local_gpus() -> list[str]:
    """Return the devices that the user may use, as CUDA_VISIBLE_DEVICES names them, without torch."""
    present = _ask("index").split()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA stops at the first name that it does not know.
    names = (name.strip() for name in visible.split(","))
    return list(
        itertools.takewhile(
            lambda name: name in present or name.startswith(("GPU-", "MIG-")), names if present else ()
        )
    )


def cores_to_book(cores: int) -> int:
    """Return what a job asks Snakemake for: fewer than it uses, so that others start up meanwhile."""
    return max(1, cores // _JOBS_FOR_A_CARD)


class Turn:
    """A job's place in the line for a device. While one job computes on a card, the next loads its model.

    A claim is a name among Linux's abstract sockets, since many shared file systems have no locks. It ends
    with its process.
    """

    def __init__(self, gpus: Sequence[str], run_folder: Path) -> None:
        self._gpus, self._prefix = gpus, f"\0featshard-{digest(str(run_folder))}-gpu"
        self._card: socket.socket | None = None
        self._next: socket.socket | None = None
        self.gpu = ""

    def queue(self) -> bool:
        """Wait until this job is the next on some device, and choose that. Say whether it is free already."""
        while True:
            places = {gpu: held for gpu in self._gpus if (held := self._claim(gpu, "next"))}
            for self.gpu in places:
                if card := self._claim(self.gpu, "card"):
                    self._card = card
                    break
            if places:
                self._next = places.pop(self.gpu)
                for other in places.values():
                    other.close()
                os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
                return self._card is not None
            time.sleep(_QUEUE_SECONDS)

    def has_room(self) -> bool:
        """Say whether a second model may be loaded beside the one that is at work."""
        answer = _ask("memory.used,memory.total,compute_mode", f"--id={self.gpu}")
        found = re.fullmatch(r"(\d+), (\d+), (\w+)\s*", answer)
        if found is None:
            return not self.gpu.startswith("MIG-")  # a slice is small, and the driver does not say how full
        return found[3] == "Default" and int(found[1]) < _ROOMY * int(found[2])

    def wait(self) -> None:
        """Wait until the device is this job's alone to compute on."""
        while not (card := self._card or self._claim(self.gpu, "card")):
            time.sleep(_CARD_SECONDS)
        self._card = card

    def admit_next(self) -> None:
        """Call it once the device shows the memory that this job takes."""
        if self._next:
            self._next.close()

    def close(self) -> None:
        self.admit_next()
        if self._card:
            self._card.close()

    def _claim(self, gpu: str, role: str) -> socket.socket | None:
        held = socket.socket(socket.AF_UNIX)
        try:
            held.bind(f"{self._prefix}-{self._gpus.index(gpu)}-{role}")
        except OSError as error:
            held.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return held


def find_gpu(features: Sequence[Feature], on_gpu: Collection[str]) -> tuple[str | None, dict[str, Exception]]:
    """Return the UUID of the job's GPU, if any, and an error for each feature that cannot do without."""
    log.debug("CUDA_VISIBLE_DEVICES=%s", os.environ.get("CUDA_VISIBLE_DEVICES"))
    wanting = [feature for name, feature in with_inputs(features).items() if name in on_gpu]
    try:
        from featshard.extractors.neural.device import usable_gpu

        if gpu := usable_gpu():
            return gpu, {}
    except FeatshardError as error:  # on CPU, the job would only run until its time is up
        return None, {feature.name: error for feature in wanting}
    problem = f"the job was given a GPU, but PyTorch on {socket.gethostname()} finds none"
    lacking = FeatshardError(f"{problem}. Check the driver and PyTorch's CUDA build, or set `device: cpu`.")
    if any(feature.common.device != "cuda" for feature in wanting):
        log.warning("%s, so it ran on CPU. `device: cuda` makes this an error.", problem)
    return None, {feature.name: lacking for feature in wanting if feature.common.device == "cuda"}


def _ask(fields: str, *options: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
