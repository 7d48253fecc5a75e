"""LibriSpeech's layout: audio files beside a `*.trans.txt` with lines of `ID TRANSCRIPT`."""

from collections.abc import Iterator
from pathlib import Path

from featshard.errors import FeatshardError, Problems
from featshard.items import Item
from featshard.sources import folders, text
from featshard.sources.base import Located, Reader, SourceSettings

_TRANSCRIPTS = ".trans.txt"


def detect(path: Path) -> bool:
    return path.is_dir() and any(
        name.endswith(_TRANSCRIPTS) for _, names in folders.walk(path) for name in names
    )


def read(source: SourceSettings, problems: Problems) -> Reader:
    if not Path(source.path).is_dir():
        raise FeatshardError(f"{source.path} is not a folder. Give the folder that holds the speakers.")
    left_out = Problems()
    return Reader(source.root or source.path, _items(Path(source.path), problems, left_out), left_out)


def _items(top: Path, problems: Problems, left_out: Problems) -> Iterator[Located]:
    for folder, names in folders.walk(top):
        prefix = "" if folder == top else f"{folder.relative_to(top)}/"
        audio: dict[str, str] = {}
        for name in names:
            # Recipes often leave a WAV copy beside each FLAC file.
            if (stem := folders.audio_stem(name)) and (stem not in audio or name.endswith(".flac")):
                audio[stem] = name
        unlisted = dict(audio)
        for transcripts in (folder / name for name in names if name.endswith(_TRANSCRIPTS)):
            for number, line in text.lines(transcripts, problems):
                item_id, *words = line.split(maxsplit=1)
                unlisted.pop(item_id, None)
                path = prefix + audio.get(item_id, f"{item_id}.flac")
                yield Item(item_id, path, "".join(words), item_id.partition("-")[0]), str(transcripts), number
        for name in unlisted.values():
            left_out.add(f"{folder / name}: no *{_TRANSCRIPTS} beside it has its line")
