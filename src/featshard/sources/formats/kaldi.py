"""A Kaldi data folder: `wav.scp`, and optionally `segments`, `text`, `utt2spk` and durations."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item, Origin
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import commands, rows, text
from featshard.sources.parsing.lookup import Lookup, scratch_database
from featshard.sources.parsing.roots import rooted, single_files
from featshard.sources.report import place


def detect(preview: Preview) -> bool:
    return (preview.path / "wav.scp").is_file() or (
        preview.path.suffix.lower() == ".scp" and preview.path.is_file()
    )


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    scp = path / "wav.scp" if path.is_dir() else path
    if not scp.is_file():
        raise FeatshardError(f"{path} has no wav.scp. Give Kaldi's data folder, such as data/train.")
    root, items = rooted(source, scp.parent, _items(scp, source, report))
    return root, single_files(items, root, report)


def _pairs(path: Path, report: Report) -> Iterator[tuple[int, str, str]]:
    for number, line in text.lines(path, report) if path.is_file() else ():
        key, *rest = line.split(maxsplit=1)
        yield number, key, "".join(rest)


def _items(scp: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    folder = scp.parent
    segmented = (folder / "segments").is_file()
    listing = folder / "segments" if segmented else scp
    lengths = folder / ("reco2dur" if segmented or not (folder / "utt2dur").exists() else "utt2dur")
    with scratch_database() as database:
        texts, speakers, durations = (
            Lookup(database, path, _pairs(path, report), report)
            for path in (folder / "text", folder / "utt2spk", lengths)
        )
        report.took(audio=scp.name, **({"start": "segments", "end": "segments"} if segmented else {}))
        report.took(
            **{
                own: found.path.name
                for own, found in (("text", texts), ("speaker", speakers))
                if found.exists
            }
        )
        recordings = Lookup(database, scp, _pairs(scp, report) if segmented else (), report)

        def convert(pair: tuple[str, str]) -> Item:
            key, audio = pair
            row: dict[str, Any] = {"id": key, "text": texts.get(key), "speaker": speakers.get(key)}
            for name, lookup in (("text", texts), ("speaker", speakers)):
                if row[name] is None and lookup.exists:
                    report.note(f"{lookup.path} lacks some utterances; their `{name}` is empty")
            if not segmented:
                return _item(row, audio, durations.get(key), source)
            recording, span = _segment(audio)
            if (found := recordings.get(recording)) is None:
                raise ItemError(f"the recording {recording!r} is not in {scp.name}")
            return _item(row | span, found, None, source)

        pairs = ((number, (key, value)) for number, key, value in _pairs(listing, report))
        yield from report.converted(listing, pairs, convert)
        for lookup in (recordings, texts):
            for number, key in lookup.unused():
                report.left_out.add(f"{place(str(lookup.path), number)}: {key!r} is not in {listing.name}")


def _segment(line: str) -> tuple[str, dict[str, str]]:
    fields = line.split()
    if len(fields) not in (3, 4):
        raise ItemError("a line of `segments` must be: utterance, recording, start, end")
    span = dict(zip(("start", "end", "channel"), fields[1:], strict=False))
    if re.fullmatch(r"-1(\.0*)?", span["end"]):  # to the end of the recording
        del span["end"]
    return fields[0], span


def _item(row: dict[str, Any], audio: str, duration: str | None, source: SourceSettings) -> Item:
    origin = Origin(stated=rows.number({"duration": duration}, "duration") or None)
    if audio.endswith("|"):
        audio, origin = audio[:-1].strip(), structs.replace(origin, command_files=())
        commands.require_permission(audio, source)
    elif re.search(r"\.ark:\d+$", audio):
        raise ItemError(
            f"its audio lies in a Kaldi archive ({audio:.100}); write it to files with `wav-copy`"
        )
    item = rows.to_item(row | {"audio": audio})
    item.origin = None if origin == Origin() else origin
    return item


FORMAT = Format(
    "kaldi",
    10,
    detect,
    read,
    has_columns=False,
    detected_at_top=True,
    redundant_files=("manifest",),
    audio_lies_elsewhere=True,
)
