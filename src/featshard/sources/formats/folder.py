"""Any folder of audio files, each with an optional transcript of the same name in a `.txt` or `.lab`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, ids, text
from featshard.sources.parsing.suffixes import AUDIO_SUFFIXES, TRANSCRIPTS

_MANIFESTS = (
    ".csv",
    ".tsv",
    ".jsonl",
    ".jsonl.gz",
    ".json",
    ".scp",
    ".list",
    ".parquet",
    ".trans.txt",
    "transcripts.txt",
)
_HTK_LABEL = re.compile(r"[\d.]+\s+[\d.]+\s+(\S.*)")
FolderListing = tuple[
    Path, dict[str, str], list[str]
]  # a folder, the stem of each audio file, and all its names


def detect(preview: Preview) -> bool:
    return preview.path.is_dir()


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    items = _items_of_folder(folders.require(path), report)
    is_alone = source.paths == (str(path),)  # else two folders may each have a 1.wav
    return source.root or str(path), items if is_alone else report.shared(ids.Repeats).numbered(items)


def items_of_files(top: Path, files: list[Path], report: Report) -> Iterator[Located]:
    """Yield the audio files that `path` names itself."""
    by_folder = itertools.groupby(files, lambda file: file.parent)
    listings = (
        (folder, folders.audio_names(file.name for file in found), folders.names_in(folder))
        for folder, found in by_folder
    )
    return report.shared(ids.Repeats).numbered(_items(top, listings, report))


def _items_of_folder(top: Path, report: Report) -> Iterator[Located]:
    listings = ((folder, folders.audio_names(names), names) for folder, names in folders.walk(top, report))
    items = _items(top, listings, report)
    if first := next(items, None):
        yield first
        yield from items
        return
    found = (folder / name for folder, names in folders.walk(top, report.trial()) for name in names)
    manifest = next((path for path in found if path.name.endswith(_MANIFESTS)), None)
    advice = (
        f"If {manifest} describes the corpus, give that as the source"
        if manifest
        else "Correct the path, or give a manifest"
    )
    raise FeatshardError(
        f"{top} holds no items: no file ends in {', '.join(sorted(AUDIO_SUFFIXES))}. {advice}."
    )


def _items(top: Path, listings: Iterable[FolderListing], report: Report) -> Iterator[Located]:
    count = transcribed = 0
    for folder, stems, names in listings:
        prefix, repeats = folders.prefix(folder, top), Counter(stems.values())
        texts = {
            folders.composed(name[:-4]): name
            for end in reversed(TRANSCRIPTS)
            for name in names
            if name.lower().endswith(end)
        }
        for name, stem in stems.items():
            beside = texts.get(stem) or texts.get(folders.composed(name))
            item = Item(folders.composed(prefix + (stem if repeats[stem] == 1 else name)), prefix + name)
            if beside:
                item.text = spoken(text.document(folder / beside, report), beside)
                report.took(text=f"*{beside[-4:].lower()}")
            count, transcribed = count + 1, transcribed + bool(beside)
            yield item, f"{folder}/{name}", 0
    if 0 < transcribed < count:
        report.note(f"{count - transcribed:,} of {count:,} audio files have no .txt, so their text is empty")


def spoken(content: str, name: str) -> str:
    """Return a transcript as one line. Of HTK's labels, with two times before each, keep the labels."""
    lines = list(filter(None, map(str.strip, content.split("\n"))))
    timed = [_HTK_LABEL.fullmatch(line) for line in lines] if name.lower().endswith(".lab") else []
    return " ".join(match[1] for match in timed if match) if timed and all(timed) else " ".join(lines)


FORMAT = Format("folder", 200, detect, read, has_columns=False)
