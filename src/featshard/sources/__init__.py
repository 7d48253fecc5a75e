"""Corpora as they lie on disk. Each format is one module: a path in, a stream of items out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from featshard.errors import FeatshardError, Problems
from featshard.format.manifest import Manifest
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import SourceSettings

if TYPE_CHECKING:
    from featshard.sources.stores.parent import Derivation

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


def open_source(
    source: SourceSettings,
    problems: Problems,
    previous: Manifest | None = None,
    derivation: "Derivation | None" = None,
) -> OpenedSource:
    """Return a reader that adds what it cannot understand to `problems`, and goes on.

    `previous` spares it the inflating of archives that it has seen.
    """
    from featshard.sources.archives.gzip_indexes import GzipIndexes  # jobs import none of this

    report = Report(problems, source.encoding)
    report.stored_columns = previous.source.columns if previous else ()
    report.shared(GzipIndexes).previous = previous
    return OpenedSource(*_read(source, report, derivation), report)


def _read(source: SourceSettings, report: Report, derivation: "Derivation | None" = None) -> Corpus:
    from featshard.sources import augmenting, dispatch, shaping
    from featshard.sources.stores import reading

    report.cuts_at_marks = source.segments is not None and source.segments.by == "sidecar"
    if not derivation:
        _require_no_keys_of_stores(source)
    root, items = reading.read(source, derivation, report) if derivation else dispatch.read(source, report)
    items = shaping.apply(items, root, source, report)
    if derivation:
        items = reading.without_features(items, source, derivation)
    return root, augmenting.with_copies(items, source.augment, report, _read) if source.augment else items


def _require_no_keys_of_stores(source: SourceSettings) -> None:
    cut = source.segments
    keys = {"prefix": source.prefix, "segments.at": cut and cut.at, "by: vad": cut and cut.by == "vad"}
    for key in (key for key, value in keys.items() if value):
        raise FeatshardError(
            f"`{key}` needs a store, and {source.paths[0]} is none. "
            "Make a source of that path, and put the key into another that names it in `from`."
        )
