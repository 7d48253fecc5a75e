"""Finds the format of one path."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from featshard.errors import FeatshardError, suggest
from featshard.sources.archives import paths
from featshard.sources.preview import Format, Preview
from featshard.sources.report import Report
from featshard.sources.settings import SourceSettings

# Each format's module, in the order that detection tries them.
FORMATS = {
    "kaldi": "kaldi",
    "parquet": "parquet",
    "gigaspeech": "gigaspeech",
    "lhotse": "lhotse",
    "nemo_tarred": "nemo_tarred",
    "ljspeech": "ljspeech",
    "filelist": "filelist",
    "audiofolder": "audiofolder",
    "mls": "mls",
    "librispeech": "librispeech",
    "libritts": "libritts",
    "vctk": "vctk",
    "jasper": "jasper",
    "webdataset": "webdataset",
    "folder": "folder",
    "speechbrain": "speechbrain",
    "nemo": "nemo",
    "jsonl": "jsonl",
    "fairseq": "fairseq",
    "csv": "csv",
}
_OTHER_NAMES = {
    **dict.fromkeys(("tsv", "commonvoice"), "csv"),
    **dict.fromkeys(("json", "wenet"), "jsonl"),
    **dict.fromkeys(("vits", "piper"), "filelist"),
    "shar": "lhotse",
    "tar": "webdataset",
    "arrow": "parquet",
}
_NO_COLUMNS = ("kaldi", "lhotse", "mls", "librispeech", "libritts", "vctk", "jasper", "folder", "fairseq")
_KNOWN_BY_THEIR_TOP = (
    "kaldi",
    "gigaspeech",
    "lhotse",
    "nemo_tarred",
    "ljspeech",
    "filelist",
    "mls",
    "vctk",
    "jasper",
)


def module(name: str) -> Format:
    return cast(Format, importlib.import_module(f"featshard.sources.formats.{FORMATS[name]}"))


def detect(path: Path, source: SourceSettings, report: Report) -> tuple[str, Path]:
    """Return the format, and the path to read it at: an archive often wraps its corpus in a folder."""
    named = None if source.format is None else _OTHER_NAMES.get(source.format, source.format)
    if named is not None and named not in FORMATS:
        raise FeatshardError(f"{path}: no format {source.format!r}. {suggest(named, FORMATS)}")
    for folder in _wrapping_folders(path):
        preview = Preview(folder, source, report)
        for name in _KNOWN_BY_THEIR_TOP:
            if named in (None, name) and module(name).detect(preview):
                return name, folder
        if not named and preview.common_voice_splits:
            return "folder", folder
    preview = Preview(path, source, report)
    return named or next(name for name in FORMATS if module(name).detect(preview)), path


def check_columns(name: str, path: Path, source: SourceSettings) -> None:
    if source.columns and name in _NO_COLUMNS:
        raise FeatshardError(f"{path} is read as {name}, which has no columns. Remove `columns`.")


def _wrapping_folders(path: Path) -> Iterator[Path]:
    """In an archive, yield a folder and those below it, as long as each is the only one."""
    while paths.archive_of(path) and path.is_dir():
        yield path
        inner = [folder for folder in path.glob("[!.]*/") if folder.name != "__MACOSX"]
        if len(inner) != 1:
            return
        path = inner[0]
