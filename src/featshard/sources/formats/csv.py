"""featshard's own format as CSV or TSV, and Common Voice, whose audio lies in `clips/`."""

from pathlib import Path

from msgspec import structs

from featshard.errors import FeatshardError
from featshard.sources.archives.paths import Mounts
from featshard.sources.columns import plain
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings, fairseq
from featshard.sources.parsing import delimited, manifests, text
from featshard.sources.parsing.roots import exists, single_files


def detect(preview: Preview) -> bool:
    return preview.path.is_file() or bool(_common_voice_splits(preview.path))


def _common_voice_splits(path: Path) -> list[Path]:
    return sorted(path.glob("[!.]*.tsv")) if (path / "clips").is_dir() else []


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    if splits := _common_voice_splits(path):
        raise FeatshardError(
            f"{path} is Common Voice, with several splits. "
            f"Give one as the source: {', '.join(split.name for split in splits)}. The first is {splits[0]}."
        )
    if text.is_binary(path):
        raise FeatshardError(
            f"{path} is not a text file, so it is in no format that featshard knows. "
            "Give audio, a folder, a zip, a tar, Parquet, or a manifest as CSV, TSV or JSON."
        )
    root = report.shared(Mounts).at(Path(source.root), report) if source.root else path.parent
    first = {plain(name): cell for name, cell in delimited.first(path, {}, report).items()}
    items = manifests.read_items(path, source, report)
    if "path" in first and "/" not in first["path"] and (root / "clips").is_dir():
        return str(
            root / "clips" if "client_id" in first or not exists(root / first["path"]) else root
        ), items
    if ".zip:" in first.get("audio", ""):
        items = ((fairseq.at_its_offset(item), file, line) for item, file, line in items)
    top, items = manifests.with_root(
        path, structs.replace(source, root=source.root and str(root)), report, items
    )
    return top, single_files(items, top, report)


FORMAT = Format("csv", 190, detect, read, aliases=("tsv", "commonvoice"), detected_at_top=True)
