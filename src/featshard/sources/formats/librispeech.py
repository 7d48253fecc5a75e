"""LibriSpeech's layout: audio files beside a `*.trans.txt` with lines of `ID TRANSCRIPT`."""

from collections.abc import Iterator
from pathlib import Path

from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, text

_TRANSCRIPTS = ".trans.txt"


def detect(preview: Preview) -> bool:
    return preview.has_file(_TRANSCRIPTS)


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    report.took(text=f"*{_TRANSCRIPTS}", speaker="the id")
    return source.root or str(path), _items(folders.require(path), report)


def _items(top: Path, report: Report) -> Iterator[Located]:
    for folder, names in folders.walk(top, report):
        prefix, audio = folders.prefix(folder, top), folders.audio_by_stem(names)
        unlisted = dict(audio)
        for transcripts in (folder / name for name in names if name.endswith(_TRANSCRIPTS)):
            file = str(transcripts)
            for number, line in text.lines(transcripts, report):
                item_id, *words = line.split(maxsplit=1)
                item_id = folders.composed(item_id)
                unlisted.pop(item_id, None)
                path = prefix + audio.get(item_id, f"{item_id}.flac")
                yield Item(item_id, path, "".join(words), item_id.partition("-")[0]), file, number
        for name in unlisted.values():
            report.left_out.add(f"{folder / name}: no *{_TRANSCRIPTS} beside it has its line")


FORMAT = Format("librispeech", 100, detect, read, has_columns=False)
