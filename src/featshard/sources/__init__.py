"""Corpora as they lie on disk. Each format is one module: a path in, a stream of items out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from featshard.errors import Problems
from featshard.format.manifest import Manifest
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import SourceSettings

__all__ = ["Located", "OpenedSource", "SourceSettings", "open_source"]


@dataclass
class OpenedSource:
    root: str  # where relative audio paths start
    items: Iterator[Located]  # in the same order on every machine
    report: Report  # whole once the items are read

    @property
    def format(self) -> str:
        return " and ".join(self.report.formats)

    @property
    def left_out(self) -> Problems:
        return self.report.left_out

    @property
    def filtered(self) -> Counter[str]:
        return self.report.filtered

    @property
    def notes(self) -> list[str]:
        return self.report.notes


def open_source(source: SourceSettings, problems: Problems, previous: Manifest | None = None) -> OpenedSource:
    """Return a reader that adds what it cannot understand to `problems`, and goes on.

    `previous` spares it the inflating of archives that it has seen.
    """
    from featshard.sources.archives.gzip_indexes import GzipIndexes  # jobs import none of this

    report = Report(problems, source.encoding)
    report.stored_columns = previous.source.columns if previous else ()
    report.shared(GzipIndexes).previous = previous
    return OpenedSource(*_read(source, report), report)


def _read(source: SourceSettings, report: Report) -> Corpus:
    from featshard.sources import augmenting, dispatch, shaping

    report.cuts_at_marks = source.segments is not None and source.segments.by == "sidecar"
    root, items = dispatch.read(source, report)
    items = shaping.apply(items, root, source, report)
    return root, augmenting.with_copies(items, source.augment, report, _read) if source.augment else items
