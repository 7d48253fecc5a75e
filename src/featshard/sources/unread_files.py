"""Counts the files of a corpus that no item came from, and names those that look as if they mattered."""

import itertools
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from featshard.errors import plural
from featshard.items import recordings_of
from featshard.sources.formats import Format
from featshard.sources.parsing import folders
from featshard.sources.parsing.suffixes import MEDIA_SUFFIXES
from featshard.sources.report import Located, Report, file_hash, not_among
from featshard.timemarks import PARSERS

_DOCUMENTATION = re.compile(
    r"(?i:readme|licen[sc]e|notice|copying|citation|changelog|update|dataset_infos?\.|cache-\w+\.arrow)|[A-Z_]+\.TXT$"
)
_AS_MANIFEST = "If it describes the corpus, give it as the source"
_ADVICE = {
    "transcript": "A transcript with no audio of its name beside it gives no item",
    "time marks": "To cut the recordings at these marks, set `segments: {by: sidecar}`",
    "manifest": _AS_MANIFEST,
    "archive": "To read it too, add it to `path`",
    "audio": "No item has this audio",
    "odd audio": "To read it, list it in a manifest, or convert it to FLAC",
}
_KINDS = {
    **dict.fromkeys((".txt", ".lab", ".trn", ".wrd"), "transcript"),
    **dict.fromkeys(PARSERS, "time marks"),
    **dict.fromkeys(
        (".csv", ".tsv", ".jsonl", ".json", ".scp", ".list", ".parquet", ".arrow", ".xlsx"), "manifest"
    ),
    **dict.fromkeys((".tar", ".tgz", ".zip", ".7z", ".rar", ".bz2", ".xz", ".zst"), "archive"),
    **dict.fromkeys((".pcm", ".raw", ".gsm", ".shn", ".ape", ".ac3", ".mpg", ".mpeg", ".vox"), "odd audio"),
    **dict.fromkeys(MEDIA_SUFFIXES, "audio"),
}


def of_folder(
    top: Path, found: Format, root: str, items: Iterator[Located], report: Report
) -> Iterator[Located]:
    """Pass the items on, and then count what is left."""
    named_before, with_text = report.left_out.count, False
    prefix, used = os.path.join(root, ""), report.used_files.append  # noqa: PTH118
    for located in items:
        first = located[0]
        with_text = with_text or bool(first.text)
        for item in recordings_of(first) if first.origin or first.sources else (first,):
            used(file_hash(item.audio if item.audio.startswith("/") else prefix + item.audio))
        yield located
    listings = folders.walk(top, report.trial())
    quiet = found.redundant_files if with_text else ()
    if report.left_out.count > named_before:  # the format has named them one by one
        quiet += ("audio", "transcript") if with_text else ("audio",)
    _count(itertools.islice(listings, 1 if found.audio_lies_elsewhere else None), report, quiet)


def between_archives(top: Path, report: Report, used: Iterable[Path]) -> Iterator[Located]:
    """Count what lies between a folder's archives. It yields nothing, and runs when they have been read."""
    for path in used:
        report.used(path)
    _count(folders.walk(top, report.trial()), report, ())
    yield from ()


def _count(listings: Iterable[tuple[Path, list[str]]], report: Report, quiet: tuple[str, ...]) -> None:
    used, report.used_files = np.frombuffer(report.used_files, np.int64), array("q")
    used.sort()
    counts: Counter[str] = Counter()
    examples: dict[str, Path] = {}
    for folder, names in listings:
        for name in not_among(used, folder, names):
            suffix = _suffix(name)
            report.unread_files[suffix] += 1
            if _kind(suffix) not in (None, *quiet) and not _DOCUMENTATION.match(name):
                counts[suffix] += 1
                examples.setdefault(suffix, folder / name)
    for suffix, count in counts.items():
        advice = _ADVICE[_kind(suffix) or ""]
        if report.cuts_at_marks and (suffix == ".json" or _kind(suffix) == "time marks"):
            advice = "No audio has that name, or another file has its time marks"
        elif suffix == ".json":
            advice = "For time marks, set `segments: {by: sidecar}`; give a manifest as the source itself"
        elif suffix == ".txt" and count == 1:
            advice += f". {_AS_MANIFEST}"
        files = (
            f"{plural(count, suffix + ' file')}, such as {examples[suffix]}, were"
            if count > 1
            else f"{examples[suffix]} was"
        )
        report.note(f"{files} not read. {advice}", topic=suffix)


def _suffix(name: str) -> str:
    found = re.search(r"\.\w{1,12}(\.gz)?$", name)
    return found[0].lower() if found else "no suffix"


def _kind(suffix: str) -> str | None:
    return _KINDS.get(suffix.removesuffix(".gz"))
