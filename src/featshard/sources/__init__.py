"""Corpora as they lie on disk. Each format is one module: a path in, a stream of items out."""

from pathlib import Path

from featshard.errors import FeatshardError, Problems, suggest
from featshard.sources import jsonl, librispeech, shaping
from featshard.sources.base import Format, Located, Reader, SourceSettings

__all__ = ["Located", "Reader", "SourceSettings", "open_source"]

# Detection tries them in this order.
FORMATS: dict[str, Format] = {"librispeech": librispeech, "jsonl": jsonl}


def open_source(source: SourceSettings, problems: Problems) -> Reader:
    """Return a reader that adds what it cannot understand to `problems`, and goes on."""
    return shaping.apply(_format_of(source).read(source, problems), source, problems)


def _format_of(source: SourceSettings) -> Format:
    path = Path(source.path)
    if not path.exists():
        raise FeatshardError(f"{path} does not exist. Correct the source's path in the config.")
    if source.format is not None:
        if source.format not in FORMATS:
            raise FeatshardError(f"{path}: no format {source.format!r}. {suggest(source.format, FORMATS)}")
        return FORMATS[source.format]
    for module in FORMATS.values():
        if module.detect(path):
            return module
    raise FeatshardError(
        f"{path} is in no format that featshard knows. Give a LibriSpeech folder (with *.trans.txt files), "
        "or a JSON Lines file with `id` and `audio` on each line."
    )
