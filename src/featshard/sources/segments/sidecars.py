"""Finds the time marks of each recording: in a file of its name, or in one that covers many."""

import functools
import itertools
import math
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from featshard.errors import FeatshardError, suggest_path
from featshard.sources.archives.paths import ArchivePath, archive_of
from featshard.sources.parsing import folders, text
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.report import Report, place
from featshard.sources.settings import SegmentSettings
from featshard.timemarks import MANY_RECORDINGS, PARSERS, Interval, asr_json, textgrid

_LANGUAGE = re.compile(r"\.[a-z]{2,3}(-[\w-]+)?$")  # talk.en.vtt
Sidecar = tuple[Path, list[Interval]]


class Sidecars:
    def __init__(self, path: Path, settings: SegmentSettings, report: Report) -> None:
        """`path` is the source's. The sidecars of a manifest's audio are not searched for far."""
        self._settings, self._report = settings, report
        folder = path if path.is_dir() else path.parent
        self._top = folder / settings.path if settings.path else path if path.is_dir() else None
        if self._top and not self._top.exists():
            raise FeatshardError(
                f"`segments.path` is {self._top}, which does not exist. "
                f"{suggest_path(self._top, 'Correct it.')}"
            )
        self._in_folder = functools.lru_cache(16)(self._by_stem)
        self._read = functools.lru_cache(4)(self._read_file)
        self._asked: set[tuple[Path, str]] = set()
        self._reported: set[Path] = set()

    def of(self, audio: str) -> Sidecar | None:
        """Return a recording's marks. Where it has none, the report says why."""
        path = ArchivePath(audio) if archive_of(audio) else Path(audio)
        stem, cause = _stem(media_stem(path.name) or path.stem, bare=True), "no file has its time marks"
        beside = [] if self._settings.path else self._in_folder(path.parent).get(stem, [])
        for file in beside or _nearest(self._anywhere.get(stem, []), path):
            if _kind(file.name) == ".json" and not asr_json.has_marks(
                text.document(file, self._report.trial())
            ):
                cause = f"{file.name} has no time marks in a form that featshard knows, nor has another file"
                continue
            marks = self._read(file, stem)
            if len({_stem(mark.recording) for mark in marks}) > 1:
                marks = [mark for mark in marks if _stem(mark.recording) == stem]
            if marks:
                return file, marks
            cause = f"{file.name} has no marks for it"
            break
        else:
            if covering := self._covering.get(stem):
                self._asked.add((covering[0], stem))
                return covering
        self._report.left_out.add(f"{audio}: {cause}")
        return None

    def report_the_rest(self) -> None:
        """Name the recordings that a file of many lists, and that the source does not have."""
        shared = {file for file, _ in self._asked}
        for stem, (file, marks) in self._covering.items() if shared else ():
            if file in shared and (file, stem) not in self._asked:
                where = place(str(file), marks[0].line)
                self._report.left_out.add(f"{where}: the recording {stem!r} has no audio")

    def _by_stem(self, folder: Path) -> dict[str, list[Path]]:
        return _by_stem([folder / name for name in folders.names_in(folder)])

    @cached_property
    def _files(self) -> list[Path]:
        if self._top is None or not self._top.is_dir():
            return [self._top] if self._top else []
        listings = folders.walk(self._top, self._report.trial())
        return [folder / name for folder, names in listings for name in names if _kind(name) in PARSERS]

    @cached_property
    def _anywhere(self) -> dict[str, list[Path]]:
        return _by_stem(self._files)

    @cached_property
    def _covering(self) -> dict[str, Sidecar]:
        found: dict[str, Sidecar] = {}
        files = (file for file in self._files if _kind(file.name) in MANY_RECORDINGS)
        for file in sorted(files, key=_preference):
            for mark in self._read(file, ""):
                if (entry := found.setdefault(_stem(mark.recording), (file, [])))[0] is file:
                    entry[1].append(mark)
        return found

    def _read_file(self, file: Path, recording: str) -> list[Interval]:
        kind, report = _kind(file.name), self._report
        most = math.inf if kind in MANY_RECORDINGS else text.MAX_DOCUMENT
        parsed = PARSERS[kind](text.document(file, report, most), recording)
        if kind == ".textgrid" and not parsed.problems:
            textgrid.choose_tiers(parsed, self._settings.tier)
        if file not in self._reported:  # it may be read for its own name, and again for others
            self._reported.add(file)
            report.filtered.update(parsed.left_out)
            for line, cause in parsed.problems:
                report.problem(file, line, cause)
            for topic, warning in parsed.warnings.items():
                report.note(f"in {file}, {warning}", topic)
        return [mark for mark in parsed.intervals if mark.text or mark.tier is None]


def _kind(name: str) -> str:
    return f".{name.rpartition('.')[2].lower()}"  # Kaldi's recipes call theirs just `stm` and `rttm`


def _stem(recording: str, bare: bool = False) -> str:
    """Return a recording's name as a line of fields would give it. `bare`: it has no suffix."""
    name = recording.rpartition("/")[2]
    return " ".join(folders.composed(name if bare else media_stem(name) or name).split())


def _preference(file: Path) -> int:
    return list(PARSERS).index(_kind(file.name))


def _by_stem(files: list[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    ordered = sorted((file for file in files if _kind(file.name) in PARSERS), key=_preference)
    for file in ordered:
        found[_stem(file.stem)].append(file)
    for file in ordered:
        if _LANGUAGE.search(file.stem) and not media_stem(file.stem):
            found[_stem(_LANGUAGE.sub("", file.stem))].append(file)
    return found


def _nearest(files: list[Path], audio: Path) -> list[Path]:
    """Choose among sidecars of one name in other folders: `dev/stm/a.stm` goes with `dev/sph/a.sph`."""
    has_own_audio = (file for file in files if (file.parent / audio.name).is_file())
    taken = set(has_own_audio) - {file for file in files if file.parent == audio.parent}

    def closeness(file: Path) -> tuple[int, int]:
        return _shared(file.parts, audio.parts), _shared(file.parts[-2::-1], audio.parts[-2::-1])

    free = [file for file in files if file not in taken]
    best = max(map(closeness, free), default=None)
    found = [file for file in free if closeness(file) == best]
    if len(places := sorted({file.parent for file in found if file.suffix == found[0].suffix})) > 1:
        raise FeatshardError(
            f"{audio} has time marks in both {places[0]} and {places[1]}. "
            "Choose the folder with `segments.path`."
        )
    return found


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))
