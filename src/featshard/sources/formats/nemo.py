"""NeMo's manifests: JSON Lines with `audio_filepath`, `offset`, `duration` and `text`, and no ids."""

from pathlib import Path

from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import manifests
from featshard.sources.parsing.roots import rooted


def detect(preview: Preview) -> bool:
    return bool(preview.layout) and "audio_filepath" in preview.record


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    return rooted(source, path.parent, manifests.read_items(path, source, report))


FORMAT = Format("nemo", 160, detect, read)
