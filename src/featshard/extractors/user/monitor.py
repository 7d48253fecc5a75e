"""In a job: compares what a class imports and writes with what the plan has put into its recipe."""

import os
import time
from contextlib import suppress
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.extractors.user import files, observed, syntax, watch
from featshard.extractors.user.dependencies import Dependencies, digests_of
from featshard.extractors.user.observed import CHANGED, Observed
from featshard.util.files import file_digest

_TIME_SHARE = 0.02  # of a job, for looking at the data files again and again
_QUICK = 0.001  # seconds
_planned_code: set[str] = set()  # of all classes in this process


class Monitor:
    """Make it before the class is."""

    def __init__(self, planned: Dependencies) -> None:
        self._planned, self._data_files = planned, planned.data_files()
        self._at_start: dict[Path, tuple[str, files.Stamp]] | None = self._stamps()
        self._holding = {Path(path): file.stamp for path, file in planned.data.items()}
        self._imports: set[tuple[Path, str]] = set()
        self._reported = set(planned.observed.written)
        self._next_look, self._writes = 0.0, 0
        _planned_code.update(planned.code)
        for path in map(Path, planned.code):
            self._require_unchanged(path, file_digest(path) if path.is_file() else "")

    def check(self, seen: watch.Watch, state: Path | None) -> None:
        """Call it after the class's code has run, and before its results are stored."""
        news = Observed()
        if imports := self._new_imports(seen):
            news.used[self._planned.fingerprint] = imports
        if (began := time.monotonic()) >= self._next_look or len(seen.written) > self._writes:
            self._writes = len(written := set(seen.written))
            self._look_at_data(written, news)
            spent = time.monotonic() - began
            self._next_look = began + spent / _TIME_SHARE * (spent > _QUICK)
        if state and news != Observed():
            observed.save(state, self._planned.key, news)

    def _new_imports(self, seen: watch.Watch) -> dict[str, str]:
        planned, imports = self._planned, set(seen.imported.items())
        if planned.is_dynamic:  # what another class has imported is not imported again
            imports |= {
                (path, was)
                for own in list(watch.imported.values())
                for path, was in list(own.items())
                if str(path) in planned.guessed
                or (str(path) not in _planned_code and path.is_relative_to(seen.home))
            }
        new, self._imports = imports - self._imports, imports
        found: dict[str, str] = {}
        for path, was in new:
            if str(path) in planned.code:
                self._require_unchanged(path, was)
            elif path.is_file():
                digests = digests_of([path], Path(planned.root))
                found |= digests if file_digest(path) == was else dict.fromkeys(digests, CHANGED)
        known = planned.observed.used.get(planned.fingerprint, {})
        return {name: value for name, value in found.items() if known.get(name) != value}

    def _require_unchanged(self, path: Path, imported_as: str) -> None:
        file = self._planned.code[str(path)]
        if imported_as == file.digest:
            return
        is_as_imported = path.is_file() and file_digest(path) == imported_as
        if not is_as_imported or syntax.syntax_digest(path) != self._planned.syntax[file.name]:
            raise FeatshardError(f"its code has changed since the plan was made ({path}). Run again.")

    def _look_at_data(self, written: set[str], news: Observed) -> None:
        planned, now, at_start, self._at_start = self._planned, self._stamps(), self._at_start, None
        names = {Path(path): file.name for path, file in planned.data.items()}
        for path, name in (names | {path: name for path, (name, _) in now.items()}).items():
            before = planned.data[str(path)].digest if path in names else ""
            if name in self._reported:
                continue
            if written and os.path.realpath(path) in written:
                news.written[name] = before
                self._reported.add(name)
            elif not self._holds(path, now.get(path), before):
                news.used.setdefault(planned.fingerprint, {})[name] = CHANGED
                if at_start is not None and at_start.get(path) != now.get(path):
                    news.suspected[name] = {planned.fingerprint: before}

    def _holds(self, path: Path, found: tuple[str, files.Stamp] | None, before: str) -> bool:
        """A file that has changed is reported once for each stamp."""
        if found is None or self._holding.get(path) == found[1]:
            return found is not None
        self._holding[path] = found[1]
        with suppress(OSError):
            return bool(before) and files.digest_of(path, found[1]) == before
        return False

    def _stamps(self) -> dict[Path, tuple[str, files.Stamp]]:
        stamps = {}
        for path, name in self._data_files.find().items():
            with suppress(FileNotFoundError):
                stamps[path] = (name, files.stamp_of(path))
        return stamps
