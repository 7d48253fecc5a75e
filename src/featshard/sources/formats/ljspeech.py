"""LJ Speech, and the many corpora made like it, Piper's too: `metadata.csv` with `ID|text`, and `wavs/`."""

from collections.abc import Iterator
from pathlib import Path

from featshard.items import Item
from featshard.sources.archives.paths import Mounts
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import fields, folders, manifests, rows
from featshard.sources.parsing.roots import exists
from featshard.sources.parsing.suffixes import audio_stem


def _metadata(path: Path) -> Path:
    return path / "metadata.csv" if path.is_dir() else path


def _audio_folder(top: Path) -> Path:
    return top / "wav" if not (top / "wavs").is_dir() and (top / "wav").is_dir() else top / "wavs"


def detect(preview: Preview) -> bool:
    path = _metadata(preview.path)
    if not (path.is_file() and path.suffix in (".csv", ".txt")):
        return False
    wavs = _audio_folder(path.parent / (preview.source.root or ""))
    if not wavs.is_dir() or not fields.is_list(lines := preview.at(path).lines):
        return False
    name = fields.first_field(lines[0]).removeprefix(f"{wavs.name}/")
    return "/" not in name or not audio_stem(name) or (not name.startswith("/") and exists(wavs / name))


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    path = _metadata(path)
    root = report.shared(Mounts).at(Path(source.root), report) if source.root else path.parent
    return source.root or str(root), _items(path, _audio_folder(root), source, report)


def _items(path: Path, wavs: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    audio = folders.audio_in(wavs)
    unlisted = dict(audio)

    def convert(row: manifests.Row) -> Item:
        name = row["audio"].removeprefix(f"{wavs.name}/")
        stem = folders.composed(audio_stem(name) or name)
        unlisted.pop(stem, None)
        file = audio.get(stem) or (name if audio_stem(name) else f"{stem}.wav")
        return rows.to_item({"id": stem} | row | {"audio": f"{wavs.name}/{file}"})

    yield from report.converted(path, fields.read_rows(path, source, report), convert)
    for name in unlisted.values():
        report.left_out.add(f"{wavs / name}: {path.name} has no line for it")


FORMAT = Format("ljspeech", 60, detect, read, detected_at_top=True)
