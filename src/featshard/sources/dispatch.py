"""Reads each path of a source in its own format, and joins them under one root."""

import itertools
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from featshard.errors import FeatshardError, suggest_path
from featshard.items import recordings_of, stamp_of, with_origin
from featshard.sources import globs, recordings, unread_files
from featshard.sources.archives import placing
from featshard.sources.archives.paths import Mounts
from featshard.sources.formats import Format, folder, format_of, named_formats
from featshard.sources.parsing import commands
from featshard.sources.parsing.suffixes import is_archive, media_stem
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import SourceSettings


def read(source: SourceSettings, report: Report) -> Corpus:
    given = [globs.split(path) for path in source.paths]
    found = [path for top, pattern in given for path in (globs.matches(top, pattern) if pattern else [top])]
    if len(paths := list(dict.fromkeys(found))) < len(found):
        report.note("`path` names some files more than once; each is read once")
    is_audio = all(media_stem(path.name) and path.is_file() for path in paths)
    if len(given) == 1 and not given[0][1] and not is_audio:
        return _read(paths[0], source, report)
    top = Path(os.path.commonpath([(top if pattern else top.parent).absolute() for top, pattern in given]))
    if not is_audio:
        return _joined(top, paths, source, report)
    _choose(folder.FORMAT, top, source, report)
    items = folder.items_of_files(top, [path.absolute() for path in paths], report)
    return _finished((str(top), items), top, source, report)


def _read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    mounts = report.shared(Mounts)
    path = mounts.at(path, report, [found.is_a_tar for found in named_formats(source)] == [True])
    if not path.exists():
        raise FeatshardError(
            f"{path} does not exist. {suggest_path(path, 'Correct the path of the source.')}"
        )
    if not (path.is_dir() or path.is_file()):
        raise FeatshardError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    if source.root:
        mounts.at(Path(source.root), report)
    found, inner = format_of(path, source, report)
    if found.archives and (archives := found.archives(path, source, report)):
        if not path.is_dir():
            return _joined(path.parent, archives, source, report)
        root, items = _joined(path, archives, source, report)
        return root, itertools.chain(items, unread_files.between_archives(path, report, archives))
    _choose(found, path, source, report)
    root, items = found.read(inner, source, report)
    if path.is_dir() and not (found.reads_single_tars and is_archive(path.name)):
        items = unread_files.of_folder(path, found, root, items, report)
    return _finished((root, items), inner, source, report)


def _choose(found: Format, path: Path, source: SourceSettings, report: Report) -> None:
    if source.columns and not found.has_columns:
        raise FeatshardError(f"{path} is read as {found.name}, which has no columns. Remove `columns`.")
    report.durations_cut |= found.durations_cut
    if found.name not in report.formats:
        report.formats.append(found.name)


def _finished(corpus: Corpus, path: Path, source: SourceSettings, report: Report) -> Corpus:
    """Take the steps that still need the paths of the audio as the format gave them."""
    root, items = corpus
    if source.allow_commands:
        items = _with_command_files(items, root)
    if source.segments:
        from featshard.sources.segments import cutting

        items = cutting.cut(items, root, path, source.segments, report)
    if source.chooses_by_recording:
        items = recordings.named(items, root)
    return placing.placed(root, items)


def _with_command_files(items: Iterator[Located], root: str) -> Iterator[Located]:
    """Note the files that each command names, so that a change in one redoes the item."""
    for located in items:
        for item in recordings_of(located[0]):
            if item.is_command:
                words = commands.audio_words(item.audio)
                files = tuple(word for word in words if stamp_of(os.path.join(root, word)))  # noqa: PTH118
                with_origin(item, command_files=files)
        yield located


def _joined(top: Path, paths: Iterable[Path], source: SourceSettings, report: Report) -> Corpus:
    root = placing.real_folder(top)
    corpora = (_read(path, source, report) for path in paths)
    return root, itertools.chain.from_iterable(_rebased(corpus, root) for corpus in corpora)


def _rebased(corpus: Corpus, root: str) -> Iterator[Located]:
    """Let relative paths start at `root`."""
    if (way := os.path.relpath(corpus[0], root)) == ".":
        return corpus[1]
    return absolute(corpus) if way.startswith("..") else _under(way, corpus[1])


def absolute(corpus: Corpus) -> Iterator[Located]:
    return _under(os.path.abspath(corpus[0]), corpus[1])  # noqa: PTH100


def _under(folder: str, items: Iterator[Located]) -> Iterator[Located]:
    prefix = os.path.join(folder, "")  # noqa: PTH118

    def moved(name: str) -> str:
        return name if name.startswith("/") else prefix + name

    for located in items:
        parts = recordings_of(located[0])
        for item in parts:
            if item.origin and item.origin.command_files is not None:
                item.audio = f"cd -- {shlex.quote(prefix)} || exit; {item.audio}"
                with_origin(item, command_files=tuple(map(moved, item.origin.command_files)))
            else:
                item.audio = moved(item.audio)
        if parts[0] is not located[0]:
            located[0].audio = parts[0].audio
        yield located
