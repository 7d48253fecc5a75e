"""One item on its way to the tars of a job: each of its arrays is found, computed or refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from featshard.cache.decoding import Decoding
from featshard.cache.reuse import Finder, Found
from featshard.cache.target import Target
from featshard.cache.timing import Laps, Stopwatch
from featshard.errors import FeatshardError, ItemError, ShardError
from featshard.extraction.passes import Passes
from featshard.extraction.sink import Packed, Sink
from featshard.features.engine import Engine
from featshard.features.feature import Feature
from featshard.features.pieces import Result
from featshard.format import encodings, metadata, moments
from featshard.format.tar import Entry, Skip
from featshard.format.tar_writer import wrap
from featshard.items import Item, audio_files, audio_path, input_key


class MustCompute(FeatshardError):
    """A job that runs no extractor lacks an array."""


@dataclass
class ShardWork:
    """What the items of a shard share."""

    target: Target
    number: int
    items: Sequence[Item]
    sinks: Mapping[str, Sink]
    finders: Mapping[str, Finder]  # of the sinks' features, and of those that they are made from
    leave_out: Mapping[str, Skip] = field(default_factory=dict)

    def sinks_on(self, feature: Feature) -> list[Sink]:
        """Return the tars that need this feature's arrays."""
        return [s for s in self.sinks.values() if any(f.name == feature.name for f in s.feature.lineage())]

    def fail(self, feature: Feature, error: Exception) -> None:
        for sink in self.sinks_on(feature):
            sink.fail(error)


class Work:
    def __init__(self, shard: ShardWork, item: Item) -> None:
        self.shard, self.item, self.stamp = shard, item, 0
        self.decoding = Decoding(item, shard.target.policy.root)
        self.outcomes: dict[str, Packed | Skip] = {}
        self.waiting: dict[Engine, list[Feature]] = {}  # to be computed
        self.inputs: dict[Engine, Any] = {}
        self._entries: dict[str, tuple[Entry, int]] = {}  # with the content, of what is to be computed
        self._results: dict[str, tuple[Feature, Result]] = {}  # computed, and not yet packed

    @property
    def duration(self) -> float:
        return self.decoding.known_duration or 0.0

    def gather(self, passes: Passes, clock: Stopwatch, laps: Laps) -> None:
        """Take the arrays that exist, compute those that need no batch, and prepare the others' input."""
        if not (sinks := [sink for sink in self.shard.sinks.values() if not sink.error]):
            return
        try:
            self.stamp = self.shard.target.policy.stamp(self.item)  # first: a change meanwhile is seen later
        except (OSError, FeatshardError) as error:
            for sink in sinks:
                sink.fail(error)
            return
        for sink in sorted(sinks, key=lambda sink: not sink.feature.reads_audio):  # they give the duration
            self._need(sink.feature, passes, clock, laps)
        for engine in passes.engines:
            if engine in self.waiting and self.prepare(engine) and engine.itemwise:
                laps.end("decoding")
                self._compute_alone(engine)
                laps.end(f"model {engine.features[0].name}")
                self.pack()
                laps.end("writing")
        if len(self.inputs) == len(self.waiting):
            self.decoding.release()
        laps.end("decoding")

    def _need(self, feature: Feature, passes: Passes, clock: Stopwatch, laps: Laps) -> None:
        if feature.name in self.outcomes or feature.name in self._entries:
            return
        try:
            content = self._take_existing(feature)
            if content is None:
                return
            if feature.upstream:
                self._need(feature.upstream, passes, clock, laps)
            if not passes.can_compute(feature):
                raise MustCompute("an audio file or a tar has changed since the plan was made. Run again.")
            entry = Entry(self.item.id, feature.key(self.item), self.stamp, self.decoding.duration(), (), [])
            entry.levels = self.decoding.levels(feature) if feature.reads_audio else None
            self.waiting.setdefault(passes.loaded_engine(feature, clock, laps), []).append(feature)
            self._entries[feature.name] = (entry, content)
        except ItemError as error:
            self._refuse(feature, error, audio_fault=True)
        except Exception as error:
            if isinstance(error, OSError) and not error.filename:
                error.filename = audio_path(self.item, self.shard.target.policy.root)
            self.shard.fail(feature, error)

    def _take_existing(self, feature: Feature) -> int | None:
        """Take the item's array or skip from a tar. If there is none, return the content of its input."""
        finder, key = self.shard.finders[feature.name], feature.key(self.item)
        if skip := self.shard.leave_out.get(self.item.id) or finder.skip_of(self.item):
            self.outcomes[feature.name] = skip
            return None
        if found := finder.by_place(key, self.stamp):
            self._take(feature, found, key, found.content, by_place=True)
            return None
        content = self._content(feature) if feature.reads_audio else key
        found = finder.by_content(content) if content else None
        if not found and finder.sample_agreed and (old := finder.moved_without_content(key)):
            found = old if sounds_alike(old.entry, self.decoding, feature) else None
        if not found:
            return content
        self._take(feature, found, key, content, by_place=False)
        return None

    def _content(self, feature: Feature) -> int:
        """A stored array that this feature is made from spares the decoding."""
        for other in () if feature.input.sample_rate else list(feature.lineage())[1:]:
            if found := self.shard.finders[other.name].by_place(other.key(self.item), self.stamp):
                is_audio_alone = not (other.reads_text or other.columns)
                return feature.key_with(self.item, found.content) if found.content and is_audio_alone else 0
        return self.decoding.content(feature)

    def _take(self, feature: Feature, found: Found, key: int, content: int, *, by_place: bool) -> None:
        old, recipe = found.entry, found.tar.summary.digests.recipe
        try:
            data = found.tar.member(old)
        except ShardError as error:
            Path(found.tar.path).with_suffix(".damaged").write_text(f"{error}\n")
            raise FeatshardError(f"{error}. It is marked, and the next run computes it afresh.") from None
        if feature.reads_audio:
            self.decoding.known_duration = self.decoding.known_duration or old.duration
            stamp, duration = old.stamp if by_place else self.stamp, old.duration
        else:
            stamp, duration, content = self.stamp, self.decoding.duration(), key
        entry = Entry(self.item.id, key, stamp, duration, old.shape, old.warnings, old.levels)
        if recipe != feature.recipe:
            storage = feature.convertible[recipe]
            array = feature.encoding_of(storage).parse(data, np.dtype(storage.dtype))
            self._encode(feature, entry, content, (array, None), computed=False)
        else:
            dtype = np.dtype(feature.dtype)
            sums = feature.sums(feature.encoding.parse(data, dtype)) if feature.has_moments else None
            self._wrap(feature, entry, content, [data], sums, computed=False)

    def awaits_upstream(self, engine: Engine) -> bool:
        upstream = engine.features[0].upstream
        return upstream is not None and any(
            upstream.name == f.name for fs in self.waiting.values() for f in fs
        )

    def prepare(self, engine: Engine) -> bool:
        """Make the engine's input, if that can be done yet. Return whether there is one."""
        if engine in self.inputs or self.awaits_upstream(engine):
            return engine in self.inputs
        features = self.waiting[engine]
        try:
            self._prepare(engine, features)
        except ItemError as error:
            for feature in features:
                self._refuse(feature, error)
        except Exception as error:
            for feature in features:
                self.shard.fail(feature, error)
        sinks = [sink for feature in features for sink in self.shard.sinks_on(feature)]
        if engine not in self.inputs or all(sink.doomed or sink.error for sink in sinks):
            self.drop(engine)
        return engine in self.inputs

    def _prepare(self, engine: Engine, features: Sequence[Feature]) -> None:
        example = self.decoding.example(features[0])
        if upstream := features[0].upstream:
            self.pack()
            outcome = self.outcomes.get(upstream.name)
            if not isinstance(outcome, Packed):
                self.outcomes |= {feature.name: outcome for feature in features if outcome}
                return
            member = b"".join(outcome.wrapped.buffers[1:-1])
            encoding = upstream.with_channels(example.channels).encoding
            example.array = encoding.parse(member, np.dtype(upstream.dtype))
        self.inputs[engine] = engine.prepare(example)
        for feature in features:
            self._entries[feature.name][0].warnings = example.warnings

    def _compute_alone(self, engine: Engine) -> None:
        try:
            self.receive(engine, engine.compute_one(self.inputs[engine], self.item.id))
        except Exception as error:
            self.abandon(engine, error)

    def receive(self, engine: Engine, results: Sequence[Result]) -> None:
        wanted = {feature.name for feature in self.drop(engine)}
        for feature, result in zip(engine.features, results, strict=True):
            if feature.name in wanted:
                self._results[feature.name] = (feature, result)

    def abandon(self, engine: Engine, error: Exception) -> None:
        for feature in self.drop(engine):
            self.shard.fail(feature, error)

    def drop(self, engine: Engine) -> list[Feature]:
        self.inputs.pop(engine, None)
        return self.waiting.pop(engine, [])

    @property
    def is_packed(self) -> bool:
        return not self._results

    def pack(self) -> None:
        """Turn the computed arrays into members."""
        while self._results:
            name, (feature, result) = self._results.popitem()
            try:
                self._encode(feature, *self._entries[name], result, computed=True)
            except Exception as error:
                self.shard.fail(feature, error)

    def _encode(
        self, feature: Feature, entry: Entry, content: int, result: Result, *, computed: bool
    ) -> None:
        array, sums = result
        try:
            stored = encodings.converted(array, feature.dtype)
            if feature.has_moments and sums is None:
                sums = feature.sums(stored)
            if not (sums and array.dtype.kind == "f" and math.isfinite(sums[1].sum())):  # else all is finite
                stored = encodings.cast(array, feature.dtype, feature.output.allow_nan)
            pieces = feature.encoding.encode(stored)
        except ItemError as error:
            self._refuse(feature, error)
            return
        entry.shape = stored.shape
        self._wrap(feature, entry, content, pieces, sums if feature.has_moments else None, computed)

    def _wrap(
        self,
        feature: Feature,
        entry: Entry,
        content: int,
        pieces: encodings.Pieces,
        sums: moments.Sums | None,
        computed: bool,
    ) -> None:
        row = metadata.encode(self.item, entry.duration, self.shard.target.manifest.source.columns)
        wrapped = wrap(entry, content, pieces, row, feature.encoding.suffix)
        self.outcomes[feature.name] = Packed(wrapped, sums, computed)

    def _refuse(self, feature: Feature, error: ItemError, audio_fault: bool = False) -> None:
        item = self.item
        files = list(audio_files(item)) if item.sources or item.origin else None
        name, recipe = ("", "") if audio_fault else (feature.name, feature.recipe)
        key = input_key(item, "audio") if audio_fault else feature.key(item)
        reads: Any = "audio" if audio_fault or feature.reads_audio else "text"
        skip = Skip(item.id, item.audio, str(error), name, recipe, reads, key, self.stamp, files)
        self.outcomes[feature.name] = skip
        for sink in () if self.shard.target.policy.skip else self.shard.sinks_on(feature):
            sink.doomed = True


def sounds_alike(entry: Entry, decoding: Decoding, feature: Feature) -> bool:
    """Compare audio with the little that an entry without a content says of it."""
    decoding.sounds(feature)
    return entry.duration == decoding.duration() and entry.levels in (None, decoding.levels(feature))
