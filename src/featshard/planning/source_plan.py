"""Compares one source with its store, tar by tar, from their digests alone."""

from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featshard.cache.catalog import Shelf
from featshard.cache.history import History
from featshard.cache.reuse import Policy
from featshard.config import Config
from featshard.config.selection import Selection
from featshard.errors import FeatshardError, ShardError
from featshard.features.feature import Feature
from featshard.format import staging
from featshard.format.manifest import Manifest, Shard, open_manifest, spooled_manifest
from featshard.format.tar import Tar, open_sound, root_digest, shard_files
from featshard.manifest.scan import Scan, scan
from featshard.planning.tasks import Stale, Task, reason_for, recipes_of
from featshard.publishing import index, validate

LARGE_SOURCE = 200_000  # items. Beyond them, the plan looks for arrays only where many are likely to exist.


@dataclass
class SourcePlan:
    name: str
    store: Path
    scan: Scan
    folders: dict[str, Path] = field(default_factory=dict)  # where each feature's new tars go
    tasks: dict[str, dict[int, Task]] = field(default_factory=dict)
    put_off: dict[str, dict[int, Task]] = field(default_factory=dict)  # stale, but outside `only`
    emptied: list[int] = field(default_factory=list)  # shards whose items have all left the source
    manifest_changed: bool = True
    has_readers: bool = False  # a store is published here
    published: bool = False  # and it is all that the config asks for
    to_publish: list[str] = field(default_factory=list)  # the features that this run finishes and publishes
    held: list[str] = field(default_factory=list)  # published features that stay as they are meanwhile
    blocking: list[str] = field(default_factory=list)  # waiting features that keep finished ones unpublished
    items_leaving: int = 0
    arrays_replaced: dict[str, int] = field(
        default_factory=dict
    )  # in public tars that go, of the same recipe
    arrays_outdated: int = 0  # in public tars of another recipe
    bytes_replaced: int = 0
    former_roots: dict[str, str] = field(default_factory=dict)
    stale: list[Stale] = field(default_factory=list)
    examined: Container[int] = ()  # shards whose items are at hand
    current: set[Path] = field(default_factory=set)  # tars
    superseded: list[Path] = field(default_factory=list)  # staged files that no longer serve

    @property
    def will_publish(self) -> bool:
        return bool(self.to_publish)

    @property
    def arrays_leaving(self) -> int:
        staying = {name: sum(task.reused for task in tasks.values()) for name, tasks in self.tasks.items()}
        return self.arrays_outdated + sum(
            max(0, n - staying[name]) for name, n in self.arrays_replaced.items()
        )


@dataclass(frozen=True)
class _Examined(Container[int]):
    with_tars: set[int]
    below: int

    def __contains__(self, shard: object) -> bool:
        return shard in self.with_tars or (isinstance(shard, int) and shard < self.below)


@dataclass
class SourcePlanner:
    config: Config
    features: Mapping[str, Feature]
    history: History
    shelves: Sequence[Shelf]
    only: Selection
    redo: Selection
    spool: Path
    dry: bool
    scans: dict[str, Scan]  # a source is read once, though its features may be made again

    def scan(self, name: str) -> Scan:
        if name not in self.scans:
            config, store, spool = self.config, self.config.output / name, spooled_manifest(self.spool, name)
            examined = self._examined(name, self._features(name), open_manifest(store)) if self.dry else None
            self.scans[name] = scan(name, config.sources[name], config.run, store, spool, examined)
        return self.scans[name]

    def _features(self, source: str) -> list[Feature]:
        return [self.features[name] for name in self.config.stored_features(source) if name in self.features]

    def plan(self, name: str) -> SourcePlan:
        config, store = self.config, self.config.output / name
        names, previous = config.stored_features(name), open_manifest(store)
        features, found = self._features(name), self.scan(name)
        examined, spool = self._examined(name, features, previous), spooled_manifest(self.spool, name)
        _check_columns(name, found, names, features)
        plan = SourcePlan(name, store, found, examined=examined)
        if previous:
            before = previous.shards()
            plan.emptied = sorted({s.number for s in before} - {s.number for s in found.shards})
            plan.manifest_changed = (previous.source, before) != (found.source, found.shards)
            plan.items_leaving = _count_leaving(previous, spool, plan) if plan.manifest_changed else 0
        by_recipe = {made.recipe: made for feature in features for made in feature.lineage()}
        skip = config.run.on_error == "skip"
        policy = Policy(found.source.root, found.stamps is not None, skip, by_recipe, plan.former_roots)
        publication = index.Publication(store)
        plan.has_readers = publication.exists
        comparison = _Comparison(self, plan, policy, previous)
        for feature in names:
            comparison.add(feature, publication.lists(feature))
        comparison.decide_publishing(publication)
        return plan

    def _examined(self, name: str, features: Collection[Feature], previous: Manifest | None) -> _Examined:
        """A dry run keeps a shard's items only to look for their arrays."""
        config, store, recipes = self.config, self.config.output / name, recipes_of(features)
        with_tars = {number for s in self.shelves if s.store == store for number, _ in shard_files(s.folder)}
        is_resharded = previous is not None and (
            (previous.source.shard_size, previous.source.shard_hours, previous.source.shuffle)
            != (config.run.shard_size, config.run.shard_hours, config.sources[name].seed)
        )
        useful = [shelf for shelf in self.shelves if shelf.recipe in recipes]
        likely = [s for s in useful if not self.is_in_use(s) or (is_resharded and s.store == store)]
        arrays = sum(shelf.items_per_tar * len(shelf.tars()) for shelf in likely)
        below = -(-max(LARGE_SOURCE, 10 * arrays) // config.run.shard_size) if useful or is_resharded else 0
        return _Examined(with_tars, below)

    def is_in_use(self, shelf: Shelf) -> bool:
        """Say whether a folder belongs to a feature of the config, with its present recipe."""
        if shelf.store is None or shelf.store.name not in self.config.sources:
            return False
        name = shelf.folder.relative_to(shelf.store).parts[0]
        is_wanted = name in self.config.stored_features(shelf.store.name) and name in self.features
        return is_wanted and self.features[name].recipe == shelf.recipe


class _Comparison:
    def __init__(self, planner: SourcePlanner, plan: SourcePlan, policy: Policy, previous: Manifest | None):
        self._planner, self._plan, self._policy, self._history = planner, plan, policy, planner.history
        self._root_before = root_digest(previous.source.root) if previous else policy.here
        is_new_here = previous is None or self._root_before != policy.here
        self._is_shaken = is_new_here or plan.scan.resharded or plan.items_leaving > 0
        self._identities: dict[str, dict[int, str]] = {}
        self._unsettled: set[str] = set()  # features with a tar that is staged, or was never reread
        self._skipped = 0

    def add(self, name: str, is_published: bool) -> None:
        plan, planner, home = self._plan, self._planner, self._plan.store / name
        feature = planner.features.get(name)
        folder = staging.folder_to_write(home, feature.recipe, is_published) if feature else home
        plan.folders[name], plan.tasks[name], plan.put_off[name], self._identities[name] = folder, {}, {}, {}
        plan.arrays_replaced[name], skipped = 0, 0
        files = {place: _by_shard(place) for place in dict.fromkeys([folder, home])}
        for shard in plan.scan.shards:
            number = shard.number
            tars = {place: self._open(place, number) for place, present in files.items() if number in present}
            current = next(
                (tar for tar in tars.values() if tar and self._is_current(tar, feature, shard)), None
            )
            is_redone = planner.redo.has(plan.name, name, number)
            is_selected = not planner.only or planner.only.has(plan.name, name, number)
            if current and not is_redone:
                skipped += current.summary.skipped
                self._accept(name, number, current)
                plan.superseded += files[folder].get(number, ()) if current.path.parent != folder else ()
                continue
            if is_redone or feature is None:
                task = Task("extract", "asked for" if is_redone else "model not found", afresh=is_redone)
            else:
                task = self._task(feature, shard, list(tars.values()))
                spool = spooled_manifest(planner.spool, plan.name)
                plan.stale.append(
                    Stale(feature, shard, task, folder, home, spool, self._policy, self._is_shaken)
                )
            (plan.tasks if is_selected else plan.put_off)[name][number] = task
            if is_selected and feature:
                self._count_replaced(feature, None if is_redone else tars.get(home))
        for number in files[home].keys() - {shard.number for shard in plan.scan.shards}:
            self._unsettled.add(name)
            if feature:
                self._count_replaced(feature, self._open(home, number))
        plan.superseded += [other for other in home.glob(f"{staging.NEXT}*") if feature and other != folder]
        self._skipped = max(self._skipped, skipped)

    def _open(self, folder: Path, shard: int) -> Tar | None:
        tar = open_sound(folder, shard)
        if tar and not tar.summary.digests.root:  # featshard 0.1 left the root to the manifest
            identity = tar.summary.identity
            if (root := self._history.roots.setdefault(identity, self._root_before)) != self._policy.here:
                self._plan.former_roots[identity] = root
        return tar

    def _stamps_differ(self, tar: Tar, name: str, shard: int) -> bool:
        made = f"{tar.summary.digests.stamps.partition('@')[0]}@{self._policy.root_of(tar)}"
        known = (made, self._history.confirmed_stamps(self._plan.name, name, shard, tar))
        if (stamps := self._plan.scan.stamps) is None:
            return not any(one and one.endswith(f"@{self._policy.here}") for one in known)
        return f"{stamps[shard]}@{self._policy.here}" not in known

    def _is_current(self, tar: Tar, feature: Feature | None, shard: Shard) -> bool:
        digests = tar.summary.digests
        if feature is None or digests != feature.digests(shard, digests.stamps):
            return False
        with suppress(ShardError):
            skips = tar.table().skips if tar.summary.skipped else ()
            is_same_audio = not self._stamps_differ(tar, feature.name, shard.number)
            return is_same_audio and all(map(self._policy.cause_remains, skips))
        return False

    def _accept(self, name: str, shard: int, tar: Tar) -> None:
        self._identities[name][shard] = tar.summary.identity
        self._plan.current.add(tar.path)
        is_home = tar.path.parent.parent == self._plan.store
        if not (is_home and self._history.was_reread(self._plan.name, name, shard, tar)):
            self._unsettled.add(name)

    def _task(self, feature: Feature, shard: Shard, tars: Sequence[Tar | None]) -> Task:
        if not tars or not tars[0]:
            return Task("extract", "damaged" if tars else "new")
        old = tars[0].summary.digests
        new = feature.digests(shard, old.stamps)
        differences = {
            "settings or model changed": old.recipe != new.recipe,
            "items changed": old.values != new.values,
            "audio changed": self._stamps_differ(tars[0], feature.name, shard.number),
            "metadata changed": old.metadata != new.metadata,
        }
        return Task(
            "extract", reason_for(differences, "skipped items are tried again"), same_items=old == new
        )

    def _count_replaced(self, feature: Feature, tar: Tar | None) -> None:
        if tar:
            self._plan.bytes_replaced += tar.size
            if tar.summary.digests.recipe == feature.recipe:
                self._plan.arrays_replaced[feature.name] += tar.summary.items
            else:
                self._plan.arrays_outdated += tar.summary.items

    def decide_publishing(self, publication: index.Publication) -> None:
        """Features that wait outside `only` stay as they were published, if the items are the same."""
        plan, features = self._plan, self._planner.features
        finished = [name for name in plan.tasks if not plan.put_off[name]]
        is_partial = len(finished) < len(plan.tasks)
        held = [name for name in publication.entries if name not in finished] if is_partial else []
        is_up_to_date = (
            not any(plan.tasks[name] or name in self._unsettled for name in finished)
            and not plan.manifest_changed
            and not validate.too_many_skips(
                self._skipped, plan.scan.items, self._planner.config.run.max_skipped
            )
            and publication.matches(
                [features[name].with_channels(plan.scan.source.channels) for name in finished],
                self._identities,
                held,
            )
        )
        plan.published = is_up_to_date and not is_partial
        if held and plan.manifest_changed:
            plan.blocking = held if finished else []
        elif not is_up_to_date:
            plan.to_publish, plan.held = finished, held


def _by_shard(folder: Path) -> dict[int, list[Path]]:
    found: dict[int, list[Path]] = {}
    for number, path in reversed(shard_files(folder)):  # a tar before its mark
        found.setdefault(number, []).append(path)
    return found


def _check_columns(source: str, found: Scan, names: Collection[str], features: Collection[Feature]) -> None:
    columns = found.source.columns
    if clash := sorted(set(columns) & set(names)):
        raise FeatshardError(f"source {source!r} has a column {clash[0]!r}. Give that feature another name.")
    known = ["id", "text", "speaker", *columns]
    for feature in features:
        if absent := [name for name in feature.columns if name not in known]:
            raise FeatshardError(
                f"feature {feature.name!r} reads the column {absent[0]!r}, and source {source!r} has only "
                f"{', '.join(known)}. Correct `reads`, or leave the feature out of that source's `features`."
            )


def _count_leaving(previous: Manifest, spool: Path, plan: SourcePlan) -> int:
    """Count the ids that the source no longer has. An id keeps its shard, unless all are assigned afresh."""
    now = {shard.number: shard.text for shard in plan.scan.shards}
    before = {shard.number: shard.text for shard in previous.shards()}
    changed = {n for n in before.keys() | now.keys() if before.get(n) != now.get(n)}
    changed = {
        n for n in changed if (n in plan.examined or n not in now) and (n in before or plan.scan.resharded)
    }

    def ids(manifest: Manifest) -> np.ndarray:
        found = bytearray()
        for shard, block in manifest.id_hashes():
            found += block if shard in changed else b""
        return np.frombuffer(found, "<u8")

    if not changed:
        return 0
    old, new = ids(previous), ids(Manifest(spool))
    old.sort()
    new.sort()
    parts = np.array_split(old, 1 + len(old) // 1_000_000)
    return len(old) - sum(int((new.searchsorted(p, "right") - new.searchsorted(p)).sum()) for p in parts)
