"""One line per feature while a run works, read from the status files that its jobs leave."""

import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featshard.cache import history
from featshard.cache.history import TarStatus
from featshard.errors import plural
from featshard.planning.record import PlanRecord
from featshard.util import units

_PLAIN_SECONDS = 30  # between lines, where there is no terminal to redraw


@dataclass
class Tally:
    name: str
    sizes: dict[tuple[str, int], int]  # the items of each tar that is to be made, by source and shard
    statuses: dict[tuple[str, int], TarStatus] = field(default_factory=dict)
    fit_status: Path | None = None

    def line(self, now: float, has_ended: bool = False) -> str:
        statuses, total = self.statuses.values(), sum(self.sizes.values())
        done = sum(
            self.sizes[key] if n.state == "done" else n.progress[0]
            for key, n in self.statuses.items()
            if n.state != "failed"
        )
        failed = [self.sizes[key] for key, status in self.statuses.items() if status.state == "failed"]
        parts, left = [f"{self.name}: {done:,} of {total:,} items"], total - done - sum(failed)
        if not statuses:
            return f"{parts[0]}, {self._fitting() or 'waiting'}"
        spent = max(
            1e-3,
            (now if left else max(status.times[1] for status in statuses))
            - min(status.times[0] for status in statuses),
        )
        if audio := sum(status.progress[1] for status in statuses):
            parts.append(units.speed(audio / spent))
        if left and done and not has_ended:
            parts.append(f"{units.span(spent * left / done)} left")
        return ", ".join(parts + ([f"{plural(len(failed), 'shard')} failed"] if failed else []))

    def _fitting(self) -> str:
        with suppress(OSError):
            return self.fit_status.read_text() if self.fit_status else ""
        return ""


class Progress:
    def __init__(self, run_folder: Path, interval: float) -> None:
        self._folder, self._interval = run_folder, interval
        self._tallies: dict[str, Tally] = {}
        self._settled: set[Path] = set()
        self._shown: list[str] = []
        self._shown_at = time.monotonic()
        self._live: Any = None  # on a terminal
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def add(self, plan: PlanRecord) -> None:
        with self._lock:
            for _, _, job in plan.all_jobs():
                for shard, name in ((n, tar.feature) for n, tars in job.shards.items() for tar in tars):
                    self._tallies.setdefault(name, Tally(name, {})).sizes[plan.source, shard] = plan.sizes[
                        shard
                    ]
            for name in self._tallies.keys() & plan.fit_sources.keys():
                self._tallies[name].fit_status = history.fit_status_path(self._folder, name)
            if self._tallies and self._thread.ident is None:
                self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.ident:
            self._thread.join()
            self._show(last=True)
            if self._live:
                self._live.transient = False
                self._live.stop()
                self._live = None

    def make_room(self) -> None:
        """Erase the lines for another message. The next update draws below it."""
        with self._lock:
            if self._live:
                self._live.stop()
                self._live = None

    def _follow(self) -> None:
        while not self._stopped.wait(self._interval):
            self._show(last=False)

    def _show(self, last: bool) -> None:
        with self._lock:
            for path in set(history.status_folder(self._folder).glob("*.json")) - self._settled:
                status = history.status_in(path)
                tally = self._tallies.get(status.feature) if status else None
                if status and tally and status.times[0] and (status.source, status.shard) in tally.sizes:
                    tally.statuses[status.source, status.shard] = status
                    self._settled.update([path] * (status.state == "done"))
            lines = [tally.line(time.time(), last) for tally in self._tallies.values()]
            if sys.stderr.isatty():
                self._draw("\n".join(lines))
            elif last or time.monotonic() - self._shown_at >= _PLAIN_SECONDS:
                print(
                    *(f"{line}\n" for line in lines if line not in self._shown),
                    sep="",
                    end="",
                    file=sys.stderr,
                )
                self._shown, self._shown_at = lines, time.monotonic()

    def _draw(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            plain = {"redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, **plain)  # type: ignore[arg-type]
            self._live.start()
            self._live.console.show_cursor()  # a killed run could not bring it back
        self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
