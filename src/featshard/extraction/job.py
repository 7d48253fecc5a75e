"""What a job does for its shards: confirms the tars that hold as they are, and makes the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec

from featshard import audio
from featshard.cache.catalog import Catalog, catalog_path
from featshard.cache.reuse import Finder
from featshard.cache.target import Target
from featshard.cache.timing import Stopwatch
from featshard.errors import FeatshardError
from featshard.extraction import compare, extract
from featshard.extraction.passes import Passes
from featshard.extraction.sink import Sink, Validated
from featshard.extraction.work import ShardWork
from featshard.features.feature import Feature
from featshard.format.tar import Skip, Tar


class Order(msgspec.Struct, array_like=True, frozen=True):
    """One tar to make."""

    feature: str
    afresh: bool = False
    same_items: bool = False  # see `Task`


class Listener(extract.Listener, Protocol):
    def began(self, shard: int, feature: str) -> None: ...

    def confirmed(self, shard: int, feature: str, outcome: compare.Confirmed) -> None: ...


class Job:
    def __init__(
        self, target: Target, features: Mapping[str, Feature], spool: Path, passes: Passes, listener: Listener
    ) -> None:
        self._target, self._features, self._passes, self._listener = target, features, passes, listener
        self._catalogs = {name: Catalog.load(catalog_path(spool, name)) for name in features}
        self._sample_agreed: set[tuple[int, str]] = set()
        self._sinks: list[Sink] = []
        audio.use_seek_indexes("job", target.manifest.seek_index)

    def run(self, orders: Mapping[int, Sequence[Order]], threads: int, clock: Stopwatch) -> None:
        try:
            with closing(extract.Extraction(self._passes, threads, clock)) as extraction:
                left = {n: self._confirm(n, tars, extraction) for n, tars in orders.items()}
                extraction.make_tars(self._shards(left), self._listener)
        finally:
            for sink in self._sinks:
                sink.discard()

    def _confirm(self, number: int, orders: Sequence[Order], extraction: extract.Extraction) -> list[Order]:
        """Return the orders whose tar must be written."""
        unsure = [order for order in orders if order.same_items and not order.afresh]
        if not unsure or not (shard := self._open(number, unsure)):
            return [order for order in orders if order not in unsure]
        compare.recompute_sample(shard, extraction)
        self._sample_agreed |= {(number, name) for name in shard.sinks if shard.finders[name].sample_agreed}
        holding = compare.confirm(shard, extraction.pool)
        for name, outcome in holding.items():
            self._listener.confirmed(number, name, outcome)
        return [order for order in orders if order.feature not in holding]

    def _shards(self, orders: Mapping[int, Sequence[Order]]) -> Iterator[ShardWork]:
        for number, tars in orders.items():
            if tars and (shard := self._open(number, tars)):
                self._sinks += shard.sinks.values()
                yield shard

    def _open(self, number: int, orders: Sequence[Order]) -> ShardWork | None:
        target, afresh = self._target, {order.feature for order in orders if order.afresh}

        def finder(feature: Feature) -> Finder:
            if feature.name in afresh:
                return Finder(feature, target.policy, (), target.output)
            own = target.own_tars(feature, number)
            found = Finder(feature, target.policy, own, target.output, self._catalogs[feature.name])
            found.sample_agreed = (number, feature.name) in self._sample_agreed
            return found

        try:
            for order in orders:
                self._listener.began(number, order.feature)
            return _shard_work(target, number, [self._features[order.feature] for order in orders], finder)
        except (FeatshardError, OSError) as error:
            for order in orders:
                self._listener.ended(number, order.feature, error)
            return None


def _shard_work(
    target: Target, number: int, features: Sequence[Feature], finder: Callable[[Feature], Finder]
) -> ShardWork:
    made = {other.name: other for feature in features for other in feature.lineage()}
    sinks = {feature.name: Sink(target, feature, number) for feature in features}
    finders = {name: finder(feature) for name, feature in made.items()}
    items = target.manifest.items(number)
    for found in finders.values():
        found.look_for_touching(items)
    return ShardWork(target, number, items, sinks, finders)


class _Outcome:
    outcome: Validated | Exception

    def progressed(self, shard: ShardWork, items: int, seconds: float) -> None:
        pass

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None:
        self.outcome = outcome


def repack_without(target: Target, feature: Feature, number: int, skips: Mapping[str, Skip]) -> Validated:
    """Write a current tar again, without the items that other features skip."""
    trusting = replace(target, policy=replace(target.policy, check_audio=False))

    def finder(made: Feature) -> Finder:
        found = Finder(made, trusting.policy, [Tar(target.newest(feature.name, number))], target.output)
        for held in found.own:
            held.root = trusting.policy.here
        return found

    shard, result = replace(_shard_work(trusting, number, [feature], finder), leave_out=skips), _Outcome()
    with (
        closing(Passes((), (), 1)) as passes,
        closing(extract.Extraction(passes, 1, Stopwatch())) as extraction,
    ):
        extraction.make_tars([shard], result)
    if isinstance(result.outcome, Exception):
        raise result.outcome
    return result.outcome
