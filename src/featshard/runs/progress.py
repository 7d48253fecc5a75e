"""One line per feature while a run works, read from the notes that its jobs leave."""

import shutil
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from featshard.cache import history
from featshard.cache.history import Note
from featshard.errors import plural
from featshard.planning.plan import Plan
from featshard.util import units

_PLAIN_SECONDS = 30  # between lines, where there is no terminal to redraw


@dataclass
class Tally:
    name: str
    sizes: dict[tuple[str, int], int]  # the items of each tar that is to be made, by source and shard
    notes: dict[tuple[str, int], Note] = field(default_factory=dict)
    fit_note: Path | None = None

    def line(self, now: float) -> str:
        notes, total = self.notes.values(), sum(self.sizes.values())
        done = sum(
            self.sizes[key] if n.state == "done" else n.progress[0]
            for key, n in self.notes.items()
            if n.state != "failed"
        )
        failed = [self.sizes[key] for key, note in self.notes.items() if note.state == "failed"]
        parts, left = [f"{self.name}: {done:,} of {total:,} items"], total - done - sum(failed)
        if not notes:
            return f"{parts[0]}, {self._fitting() or 'waiting'}"
        spent = max(
            1e-3,
            (now if left else max(note.times[1] for note in notes)) - min(note.times[0] for note in notes),
        )
        if audio := sum(note.progress[1] for note in notes):
            parts.append(f"{audio / spent:,.0f} x real time")
        if left and done:
            parts.append(f"{units.span(spent * left / done)} left")
        return ", ".join(parts + ([f"{plural(len(failed), 'shard')} failed"] if failed else []))

    def _fitting(self) -> str:
        with suppress(OSError):
            return self.fit_note.read_text() if self.fit_note else ""
        return ""


class Progress:
    def __init__(self, plan: Plan, run_folder: Path, interval: float, stream: TextIO = sys.stderr) -> None:
        self._folder, self._interval, self._stream = run_folder, interval, stream
        self._tallies: dict[str, Tally] = {}
        for source in plan.sources:
            items = source.scan.sizes
            for name, tasks in source.tasks.items():
                for number in tasks:
                    self._tallies.setdefault(name, Tally(name, {})).sizes[source.name, number] = items[number]
        for name in self._tallies.keys() & {fit.features[0] for fit in plan.fits}:
            self._tallies[name].fit_note = history.fit_note_path(run_folder, name)
        self._settled: set[Path] = set()
        self._shown: list[str] = []
        self._shown_at, self._drawn = time.monotonic(), 0
        self._drawing, self._stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._show(last=True)
        self._drawn = 0

    def make_room(self) -> None:
        """Erase the lines for another message. The next update draws below it."""
        with self._drawing:
            self._erase()

    def _follow(self) -> None:
        while not self._stopped.wait(self._interval):
            self._show(last=False)

    def _show(self, last: bool) -> None:
        for path in set(self._folder.glob("notes/*.json")) - self._settled:
            note = history.read_note(path)
            tally = self._tallies.get(note.feature) if note else None
            if note and tally and note.times[0] and (note.source, note.shard) in tally.sizes:
                tally.notes[note.source, note.shard] = note
            if note and note.state == "done":
                self._settled.add(path)
        lines = [tally.line(time.time()) for tally in self._tallies.values()]
        with self._drawing:
            if self._stream.isatty():
                self._erase()
                width, self._drawn = shutil.get_terminal_size().columns - 1, len(lines)
                self._stream.writelines(f"{line[:width]}\n" for line in lines)
            elif last or time.monotonic() - self._shown_at >= _PLAIN_SECONDS:
                self._stream.writelines(f"{line}\n" for line in lines if line not in self._shown)
                self._shown, self._shown_at = lines, time.monotonic()
            self._stream.flush()

    def _erase(self) -> None:
        if self._drawn:
            self._stream.write(f"\x1b[{self._drawn}F\x1b[J")
            self._stream.flush()
            self._drawn = 0
