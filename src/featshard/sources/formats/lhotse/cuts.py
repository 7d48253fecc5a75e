"""Turns Lhotse's cuts, recordings and supervisions into items. What is not listed here is refused."""

import math
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, structs

from featshard.errors import FeatshardError, ItemError
from featshard.items import MAX_ITEM_SECONDS, Effect, Item, Origin, Part, mixture
from featshard.sources.archives import tars
from featshard.sources.columns import SYNONYMS
from featshard.sources.parsing import commands, rows
from featshard.sources.settings import SourceSettings

Seconds = Annotated[float, Meta(ge=0, le=MAX_ITEM_SECONDS)]
Channels = int | Annotated[list[int], Meta(min_length=1)]
T = TypeVar("T")
_TRANSFORMS = {
    "Speed": ("speed", "factor", 0.25, 4),
    "Volume": ("volume", "factor", 0, rows.MAX_GAIN),
    "Resample": ("rate", "target_sampling_rate", 1000, 384_000),
}
_SAVE_IT = "write the audio to files with Lhotse's `save_audios`"


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Source(_Strict):
    type: str
    channels: list[int]
    source: Any
    video: Any = None


class _Transform(_Strict):
    name: str
    kwargs: dict[str, Any] = {}


class _Recording(_Strict):
    id: str
    sources: Annotated[list[_Source], Meta(min_length=1)]
    sampling_rate: int
    num_samples: int
    duration: float
    channel_ids: list[int] | None = None
    transforms: list[_Transform] | None = None


class _Supervision(_Strict):
    id: str
    start: float
    duration: float
    recording_id: str = ""
    channel: Channels = 0
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    gender: str | None = None
    custom: dict[str, Any] | None = None
    alignment: dict[str, list[Any]] | None = None


class _Cut(_Strict):
    id: str
    start: float
    duration: float
    channel: Channels
    type: str = ""
    supervisions: list[_Supervision] = []
    recording: _Recording | None = None
    features: Any = None
    custom: dict[str, Any] | None = None


class _Track(_Strict):
    cut: dict[str, Any]
    type: str | None = None
    offset: Seconds = 0.0
    snr: Annotated[float, Meta(ge=-200, le=200)] | None = None
    tag: str | None = None
    is_snr_reference: bool = False
    mute: bool = False

    @property
    def kind(self) -> str:
        return str(self.type or self.cut.get("type"))


class _MixedCut(_Strict):
    id: str
    tracks: Annotated[list[_Track], Meta(min_length=1)]
    type: str = ""
    transforms: list[_Transform] | None = None


class Converter:
    def __init__(self, manifest: Path, source: SourceSettings) -> None:
        self._manifest, self._source = manifest, source

    def cut(self, record: dict[str, Any]) -> Item:
        try:
            if "tracks" in record:
                return self._mixed(_checked(record, _MixedCut))
            return self._plain(_data_cut(record, record.get("type") or "MonoCut"))
        except ItemError as error:
            raise ItemError(f"cut {record.get('id')!r:.100}: {error}") from None

    def recording(self, record: dict[str, Any]) -> Item:
        found = _checked(record, _Recording)
        channels = [channel for source in found.sources for channel in source.channels]
        return self._plain(_Cut(found.id, 0, found.duration, channels, recording=found))

    def supervision(self, record: dict[str, Any], recording: dict[str, Any]) -> Item:
        found = _checked(record, _Supervision)
        cut = _Cut(
            found.id,
            found.start,
            found.duration,
            found.channel,
            supervisions=[structs.replace(found, start=0)],
        )
        cut.recording = _checked(recording, _Recording)
        return self._plain(cut)

    def _plain(self, cut: _Cut) -> Item:
        if cut.recording is None:
            raise ItemError("it has no `recording`; featshard computes from audio, not from stored features")
        effects = tuple(map(_effect, cut.recording.transforms or ()))
        speed = math.prod(value for name, value in effects if name == "speed")
        row = {"id": cut.id, "audio": "?", "start": cut.start * speed, "duration": cut.duration * speed}
        item = self._audio(rows.to_item(row), cut, cut.recording)
        if effects:
            item.origin = structs.replace(item.origin or Origin(), effects=effects)
        return _described(item, cut.supervisions, cut.duration, cut.custom)

    def _audio(self, item: Item, cut: _Cut, recording: _Recording) -> Item:
        channels = [cut.channel] if isinstance(cut.channel, int) else cut.channel
        if len(channels) > 1 and isinstance(self._source.channel, int):
            if self._source.channel not in channels:
                raise ItemError(f"the source's `channel` is {self._source.channel}, but it has {channels}")
            channels = [self._source.channel]
        picks = []
        for channel in channels:
            source = next((source for source in recording.sources if channel in source.channels), None)
            if source is None:
                raise ItemError(f"the recording {recording.id!r} has no channel {channel}")
            picks.append(self._from_source(item, source, source.channels.index(channel)))
        if len(picks) == 1:
            return picks[0]
        if any(sorted(source.channels) == sorted(channels) for source in recording.sources):
            return structs.replace(picks[0], channel=None)
        return structs.replace(item, audio=picks[0].audio, origin=Origin(averaged=tuple(picks)))

    def _from_source(self, item: Item, source: _Source, channel: int) -> Item:
        origin = None
        if source.type == "shar":
            if item.id not in self._shar_members:
                raise ItemError(f"its audio is not in {self._shar_tar}")
            origin = Origin(member=self._shar_members[item.id])
            return structs.replace(item, audio=self._shar_tar.name, channel=channel, origin=origin)
        if source.type not in ("file", "command") or not isinstance(source.source, str):
            raise ItemError(f"audio sources of type {source.type!r} are not supported; {_SAVE_IT}")
        if source.type == "command":
            commands.require_permission(source.source, self._source)
            origin = Origin(command_files=())
        return structs.replace(item, audio=source.source, channel=channel, origin=origin)

    @property
    def _shar_tar(self) -> Path:
        name = self._manifest.name.rpartition(".json")[0].replace("cuts", "recording", 1)
        return self._manifest.with_name(f"{name}.tar")

    @cached_property
    def _shar_members(self) -> dict[str, tuple[int, int]]:
        if not self._shar_tar.is_file():
            raise FeatshardError(
                f"{self._manifest} is part of a Shar folder, but {self._shar_tar} is missing."
            )
        return {
            name.rpartition(".")[0]: span
            for name, span in tars.members(self._shar_tar).items()
            if not name.endswith((".json", ".nodata", ".nometa"))
        }

    def _mixed(self, cut: _MixedCut) -> Item:
        if cut.transforms:
            raise ItemError(
                f"the transform {cut.transforms[0].name} on a MixedCut is not supported; {_SAVE_IT}"
            )
        audible = [track for track in cut.tracks if not track.mute] or cut.tracks
        reference = _reference(cut.tracks) if any(track.snr is not None for track in audible) else None
        parts, supervisions, end = [], [], 0.0
        for track in cut.tracks:
            heard = any(track is other for other in audible)
            if heard:
                end = max(end, track.offset + (rows.number(track.cut, "duration") or 0))
            if track.kind == "PaddingCut" or not (heard or track is reference):
                continue
            inner = _data_cut(track.cut, track.kind)
            if reference and track.kind == "MultiCut" and self._source.channel is None:
                raise ItemError("an `snr` between MultiCuts is not supported; set `channel` on the source")
            snr = None if track is reference and track is audible[0] else track.snr
            item = structs.replace(self._plain(inner), extra=None)
            if heard:
                parts.append(Part(item, track.offset, 1.0, snr, track is reference))
                supervisions += [structs.replace(s, start=s.start + track.offset) for s in inner.supervisions]
            else:  # it only sets the level of the others
                silent = structs.replace(item, text="", speaker="")
                parts.append(Part(silent, gain=0.0, reference=True))
        if not parts:
            raise ItemError("it holds only padding")
        item = rows.to_item({"id": cut.id, "audio": "?", "duration": round(end, 8)})
        customs = [track.cut.get("custom") for track in reversed(audible)]
        custom = {
            name: value for found in customs if isinstance(found, dict) for name, value in found.items()
        }
        return mixture(_described(item, supervisions, end, custom), parts)


def _checked(record: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ItemError(f"this is not understood as Lhotse's {kind.__name__[1:]}: {error}") from None


def _data_cut(record: dict[str, Any], kind: object) -> _Cut:
    if kind not in ("MonoCut", "MultiCut", "Cut"):
        raise ItemError(f"a {kind!s:.40} is not supported here; {_SAVE_IT}")
    return _checked(record, _Cut)


def _reference(tracks: list[_Track]) -> _Track:
    marked = [track for track in tracks if track.is_snr_reference]
    found = marked or [track for track in tracks if track.snr is None and track.kind != "PaddingCut"]
    if not found:
        raise ItemError("every track has an `snr`, so none is the reference; set `is_snr_reference` on one")
    return found[0]


def _effect(transform: _Transform) -> Effect:
    if transform.name not in _TRANSFORMS:
        raise ItemError(f"the transform {transform.name} is not supported; {_SAVE_IT}")
    name, key, low, high = _TRANSFORMS[transform.name]
    value = transform.kwargs.get(key)
    if unknown := set(transform.kwargs) - {key, "source_sampling_rate"}:
        raise ItemError(f"`{min(unknown)}` of the transform {transform.name} is not supported; {_SAVE_IT}")
    if not isinstance(value, int | float) or not low <= value <= high:
        raise ItemError(f"`{key}` of the transform {transform.name} must be from {low} to {high}")
    return name, float(value)  # type: ignore[return-value]


def _described(
    item: Item, supervisions: list[_Supervision], seconds: float, custom: dict[str, Any] | None
) -> Item:
    """Add text, speaker and the other columns. `supervisions` is kept where those cannot say it all."""
    ordered = sorted(supervisions, key=lambda found: (found.start, str(found.speaker or "")))
    extra: dict[str, Any] = {}
    if len(ordered) == 1:
        extra |= {"language": ordered[0].language, "gender": ordered[0].gender} | (ordered[0].custom or {})
    extra |= custom or {}
    extra = {f"original_{name}" if name in SYNONYMS else name: value for name, value in extra.items()}
    if len(ordered) > 1 or any(
        s.alignment or abs(s.start) + abs(s.duration - seconds) > 1e-3 for s in ordered
    ):
        extra["supervisions"] = msgspec.to_builtins(ordered)
    speakers = {str(found.speaker) for found in ordered if found.speaker is not None}
    item.text = " ".join(found.text for found in ordered if found.text)
    item.speaker = speakers.pop() if len(speakers) == 1 else ""
    item.extra = rows.extra_columns(extra)
    return item
