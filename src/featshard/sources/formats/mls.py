"""Multilingual LibriSpeech: `transcripts.txt` beside `audio/SPEAKER/BOOK/SPEAKER_BOOK_N.flac` or `.opus`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, text

_ID = re.compile(r"([^\W_]+)_([^\W_]+)_\w+")


def detect(preview: Preview) -> bool:
    return any(
        _ID.match(text.head(split / "transcripts.txt", preview.report, 1000).lstrip())
        for split in _splits(preview.path)
    )


def _splits(top: Path) -> list[Path]:
    found = [top, *(sorted(top.glob("[!.]*/")) if top.is_dir() else ())]
    return [split for split in found if (split / "transcripts.txt").is_file() and (split / "audio").is_dir()]


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    report.took(text="transcripts.txt", speaker="the id")
    return source.root or str(path), _items(folders.require(path), report)


def _items(top: Path, report: Report) -> Iterator[Located]:
    for split in _splits(top):
        transcripts, prefix = split / "transcripts.txt", folders.prefix(split / "audio", top)
        listing = functools.lru_cache(64)(folders.audio_in)
        for number, line in text.lines(transcripts, report):
            item_id, *words = line.split(maxsplit=1)
            if not (match := _ID.fullmatch(item_id)):
                report.problem(transcripts, number, f"{item_id!r:.100} is not an id such as 10_2150_000001")
                continue
            book = f"{prefix}{match[1]}/{match[2]}/"
            name = listing(top / book).get(item_id, f"{item_id}.flac")
            yield Item(item_id, book + name, "".join(words), match[1]), str(transcripts), number


FORMAT = Format(
    "mls", 90, detect, read, has_columns=False, detected_at_top=True, redundant_files=("transcript",)
)
