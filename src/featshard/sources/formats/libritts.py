"""LibriTTS: each audio file beside its `.normalized.txt` and `.original.txt`."""

from collections.abc import Iterator
from pathlib import Path

from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, text
from featshard.sources.parsing.suffixes import media_stem


def detect(preview: Preview) -> bool:
    return preview.has_file(".normalized.txt")


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    report.took(text="*.normalized.txt", speaker="the id")
    return source.root or str(path), _items(folders.require(path), report)


def _items(top: Path, report: Report) -> Iterator[Located]:
    for folder, names in folders.walk(top, report):
        present, prefix = set(names), folders.prefix(folder, top)
        for stem, name in folders.audio_by_stem(names).items():
            normalized, original = (f"{media_stem(name)}.{kind}.txt" for kind in ("normalized", "original"))
            if normalized not in present:
                report.left_out.add(f"{folder / name}: no {normalized} lies beside it")
                continue
            item = Item(stem, prefix + name, text.whole(folder / normalized, report), stem.partition("_")[0])
            if original in present:
                item.extra = {"original_text": text.whole(folder / original, report)}
            yield item, str(folder / name), 0


FORMAT = Format("libritts", 110, detect, read, has_columns=False, redundant_files=("manifest",))
