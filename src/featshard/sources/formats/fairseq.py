"""fairseq's manifest: a folder on the first line, then `path<TAB>samples`. Text is in `.wrd` or `.ltr`."""

import re
from collections.abc import Iterator
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.items import Item, with_origin
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import ids, manifests, rows, text
from featshard.sources.parsing.records import Record
from featshard.sources.parsing.roots import exists

_ROW = re.compile(r"([^\t]+?) *\t *(\d{1,15})")
_STORED_IN_A_ZIP = re.compile(r"(.+\.zip):(\d{1,15}):(\d{1,15})")


def detect(preview: Preview) -> bool:
    lines = preview.lines
    return len(lines) > 1 and "\t" not in lines[0] and "." in lines[1] and bool(_ROW.fullmatch(lines[1]))


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    lines = text.lines(path, report)
    folder = next(lines, (0, ""))[1].replace("\0", "")
    tops = (path.parent, *path.parent.parents, Path.cwd())
    root = next((top / folder for top in tops if exists(top / folder)), path.parent / folder)
    if not source.root and not exists(root):
        raise FeatshardError(
            f"{path}, line 1: the audio's folder {folder!r:.200} does not exist. "
            "Say where it is now with `root`."
        )
    report.took(audio="column_1")
    return source.root or str(root), manifests.items_of(
        path, _rows(path, lines, report), source, report, _item
    )


def _rows(path: Path, lines: Iterator[tuple[int, str]], report: Report) -> Iterator[Record]:
    labels = next((found for end in (".wrd", ".ltr") if (found := path.with_suffix(end)).is_file()), None)
    texts = (line.strip() for _, line in text.lines(labels, report, keep_blanks=True)) if labels else iter(())
    if labels:
        report.took(text=labels.name)
    for number, line in lines:
        words = next(texts, None)
        if labels and words is None:
            raise FeatshardError(f"{labels} has fewer lines than {path.name} has items. Write both again.")
        if words and labels and labels.suffix == ".ltr":
            words = words.replace(" ", "").replace("|", " ").strip()
        if match := _ROW.fullmatch(line):
            yield number, {"audio": match[1], "text": words, "num_samples": int(match[2])}
        else:
            report.problem(path, number, "a line must be a path, a tab, and the number of samples")
    if any(texts):
        raise FeatshardError(f"{labels} has more lines than {path.name} has items. Write both again.")


def _item(row: manifests.Row) -> Item:
    return at_its_offset(rows.to_item(row))


def at_its_offset(item: Item) -> Item:
    """Read `audio.zip:OFFSET:SIZE`, by which fairseq points into a zip that is not compressed."""
    if match := _STORED_IN_A_ZIP.fullmatch(item.audio):
        if item.id == ids.UNKNOWN:
            item.id = f"{match[1].removesuffix('.zip')}-{match[2]}"
        with_origin(item, member=(int(match[2]), int(match[3]))).audio = match[1]
    return item


FORMAT = Format("fairseq", 180, detect, read, has_columns=False)
