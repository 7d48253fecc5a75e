"""The keys of a source. See docs/sources.md."""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, field, structs, to_builtins

from featshard.errors import FeatshardError
from featshard.items import MAX_ITEM_SECONDS
from featshard.sources.columns import SYNONYMS
from featshard.util.settings import Settings, parse

Text = Annotated[str, Meta(min_length=1)]


class SegmentSettings(Settings, frozen=True, kw_only=True):
    by: Literal["sidecar", "time", "vad"] | None = None
    at: Text | None = None  # a feature of time marks, in the stores that the source is made from
    max: Annotated[float, Meta(ge=0.1, le=MAX_ITEM_SECONDS)] | None = None
    path: Text | None = None  # where the sidecars lie, from the source's folder
    tier: Text | None = None  # of a TextGrid
    pause: Annotated[float, Meta(ge=0, le=MAX_ITEM_SECONDS)] | None = None  # seconds that end a piece
    pad: Annotated[float, Meta(ge=0, le=60)] | None = None

    def __post_init__(self) -> None:
        if not (self.by or self.at):
            raise ValueError(
                "`by` is missing; give sidecar, time or vad, or name a feature of marks with `at`"
            )
        if self.by and self.at:
            raise ValueError("it has both `by` and `at`; remove one")
        if self.by != "sidecar" and (self.path or self.tier):
            raise ValueError("`path` and `tier` go with `by: sidecar`")
        if self.by in ("sidecar", "time") and (self.pause, self.pad) != (None, None):
            raise ValueError("`pause` and `pad` go with `at` or `by: vad`")

    @property
    def longest(self) -> float:
        return self.max or (MAX_ITEM_SECONDS if self.by == "sidecar" else 30.0)


class PortionSettings(Settings, frozen=True, kw_only=True):
    # A single number is the range from 0. With a `Meta` on it, msgspec 0.23 crashes on this union.
    range: float | tuple[float, float]
    by: Text = "id"
    seed: Annotated[int, Meta(ge=0, le=2**62)] = 0

    def __post_init__(self) -> None:
        if not 0 <= self.bounds[0] < self.bounds[1] <= 1:
            raise ValueError("`range` must rise, from 0 to at most 1, as in `range: [0.9, 1]`")

    @property
    def bounds(self) -> tuple[float, float]:
        return self.range if isinstance(self.range, tuple) else (0, self.range)


class AugmentSettings(Settings, frozen=True, kw_only=True):
    copies: Annotated[int, Meta(ge=1, le=100)] = 1
    # Each is a source: a path, several, or a source's keys.
    noise: Text | tuple[Text, ...] | dict[str, Any] | None = None
    reverb: Text | tuple[Text, ...] | dict[str, Any] | None = None
    snr: float | tuple[float, float] | None = None  # decibels; None: from 5 to 20
    seed: Annotated[int, Meta(ge=0, le=2**62)] = 0

    def __post_init__(self) -> None:
        if self.noise is None and self.reverb is None:
            raise ValueError("it needs `noise`, `reverb` or both, as in `augment: {noise: musan/}`")
        if self.noise is None and self.snr is not None:
            raise ValueError("`snr` goes with `noise`")
        if not -40 <= self.snr_range[0] <= self.snr_range[1] <= 80:
            raise ValueError("`snr` is a number or a rising range, from -40 to 80 dB, as in `snr: [5, 20]`")

    @property
    def snr_range(self) -> tuple[float, float]:
        snr = (5.0, 20.0) if self.snr is None else self.snr
        return snr if isinstance(snr, tuple) else (snr, snr)

    def source(self, key: str) -> "SourceSettings | None":
        """Return the source that `noise` or `reverb` describes."""
        if (entry := getattr(self, key)) is None:
            return None
        keys = entry if isinstance(entry, dict) else {"path": entry}
        if refused := [name for name in ("from", "augment", "features", "after") if keys.get(name)]:
            raise FeatshardError(f"`augment.{key}` is read from its `path`, and takes no `{refused[0]}`.")
        return parse(SourceSettings, keys, f"augment.{key}")

    def with_paths(self, change: Callable[[str], str]) -> "AugmentSettings":
        found = {key: source for key in ("noise", "reverb") if (source := self.source(key))}
        return structs.replace(
            self, **{key: to_builtins(source.with_paths(change)) for key, source in found.items()}
        )


class SourceSettings(Settings, frozen=True, kw_only=True):
    path: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    made_from: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None = field(
        default=None, name="from"
    )
    prefix: str | tuple[str, ...] = ()  # of the ids: one for each store that the source is made from
    root: str | None = None
    after: Text | tuple[Text, ...] = ()  # files that other rules of the workflow make before it is read
    format: str | None = None
    columns: dict[str, str | None] = {}  # noqa: RUF012 - msgspec copies empty defaults
    allow_commands: bool = False
    channel: Annotated[int, Meta(ge=0, le=1000)] | Literal["all"] | None = None
    min_duration: Annotated[float, Meta(ge=0)] | None = None
    max_duration: Annotated[float, Meta(gt=0)] | None = None
    limit: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    shuffle: bool | Annotated[int, Meta(ge=0, le=2**62)] = False  # a seed; `true` stands for 0
    speeds: Annotated[tuple[Annotated[float, Meta(ge=0.25, le=4)], ...], Meta(min_length=1)] = (1.0,)
    features: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # see `stored_features`
    encoding: str | None = None
    where: dict[str, Any] = {}  # noqa: RUF012
    portion: Annotated[float, Meta(gt=0, le=1)] | PortionSettings | None = None
    segments: SegmentSettings | None = None
    trim: Annotated[float, Meta(gt=0, le=200)] | None = None  # decibels under the peak
    loudness: Annotated[float, Meta(gt=-70, le=0)] | None = None  # LUFS
    augment: AugmentSettings | None = None

    def __post_init__(self) -> None:
        if self.path is None and self.made_from is None:
            raise ValueError("`path` is missing; add it, or name another source with `from`")
        if self.path and self.made_from:
            raise ValueError(
                "it has both `path` and `from`; make a source of that path, and list it in `from`"
            )
        if len(set(self.parents)) < len(self.parents):
            raise ValueError("`from` names a source twice; remove one")
        if any(re.match(r"[a-z][a-z0-9+]+://", path) for path in self.paths):
            raise ValueError("`path` is a URL, but a source is read from a disk. Download or mount it first")
        _check_columns(self.columns)
        for name, wanted in self.where.items():
            _check_condition(name, wanted)
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if len(set(self.speeds)) < len(self.speeds):
            raise ValueError("`speeds` has a value twice; remove one")
        if self.max_duration and (self.min_duration or 0) > self.max_duration:
            raise ValueError("`min_duration` is over `max_duration`, which leaves no items")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.made_from,) if isinstance(self.made_from, str) else self.made_from or ()

    @property
    def changes_audio(self) -> bool:
        changes = (self.segments, self.augment, self.trim, self.loudness, self.channel)
        return self.speeds != (1.0,) or any(change is not None for change in changes)

    @property
    def named_columns(self) -> dict[str, str]:
        """The columns that its keys name, each with one such key."""
        named = {name: f"columns.{own}" for own, name in self.columns.items() if name}
        if portion := self.portion_settings:
            named[portion.by] = "portion.by"
        return named | dict.fromkeys(self.where, "where")

    @property
    def portion_settings(self) -> PortionSettings | None:
        return PortionSettings(range=self.portion) if isinstance(self.portion, int | float) else self.portion

    @property
    def awaited(self) -> tuple[str, ...]:
        return (self.after,) if isinstance(self.after, str) else self.after

    @property
    def items_per_original(self) -> int:
        return len(self.speeds) * (1 + (self.augment.copies if self.augment else 0))

    @property
    def chooses_by_recording(self) -> bool:
        return "recording" in self.where or getattr(self.portion, "by", None) == "recording"

    def with_paths(self, change: Callable[[str], str]) -> "SourceSettings":
        """Return the settings with each path changed: those of `path`, `root`, `after` and `in_file`."""

        def condition(wanted: Any) -> Any:
            if not isinstance(wanted, dict):
                return wanted
            return {
                key: change(part) if key == "in_file" else condition(part) for key, part in wanted.items()
            }

        paths = tuple(map(change, self.paths))
        return structs.replace(
            self,
            path=paths[0] if len(paths) == 1 else paths or None,
            root=None if self.root is None else change(self.root),
            after=tuple(map(change, self.awaited)),
            augment=self.augment and self.augment.with_paths(change),
            where={name: condition(wanted) for name, wanted in self.where.items()},
        )

    @property
    def seed(self) -> int | None:
        if isinstance(self.shuffle, bool):
            return 0 if self.shuffle else None
        return self.shuffle


def _check_columns(columns: dict[str, str | None]) -> None:
    for own, name in columns.items():
        if own not in SYNONYMS:
            hint = f"Write `{name}: {own}`" if name in SYNONYMS else f"Choose from: {', '.join(SYNONYMS)}"
            raise ValueError(f"`columns` has the key {own!r}, but its keys are featshard's names. {hint}.")
    named = [name for name in columns.values() if name]
    if len(set(named)) < len(named):
        raise ValueError("`columns` names one column twice; without `id`, ids are made from the paths")


def _check_condition(name: str, wanted: object) -> None:
    if not isinstance(wanted, dict):
        values = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not values or any(isinstance(value, list | dict) for value in values):
            raise ValueError(
                f"`where.{name}` must be a value, a list of values, or a range such as {{min: 3}}"
            )
        return
    if not wanted or not set(wanted) <= {"min", "max", "not", "in_file"}:
        raise ValueError(
            f"`where.{name}` is {wanted!r:.60}; a range has `min`, `max` or both, "
            "and the other keys are `not` and `in_file`"
        )
    if "not" in wanted:
        _check_condition(f"{name}.not", wanted["not"])
    if "in_file" in wanted and not (isinstance(wanted["in_file"], str) and wanted["in_file"]):
        raise ValueError(
            f"`where.{name}.in_file` must be the path of a text file with one value on each line"
        )
    try:
        low, high = float(wanted.get("min", "-inf")), float(wanted.get("max", "inf"))
    except (TypeError, ValueError):
        raise ValueError(f"`min` and `max` of `where.{name}` must be numbers") from None
    if not low <= high:
        raise ValueError(f"`min` of `where.{name}` is over its `max`, which leaves no items")


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding), codecs.getincrementaldecoder(encoding)
    except (LookupError, ValueError):
        raise ValueError(
            f"`encoding` is {encoding!r}; give one of Python's names, such as utf-8, cp1250, gbk or shift_jis"
        ) from None
