"""Compares one source with its store, tar by tar, from their digests alone."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from featshard.cache import upgrade
from featshard.cache.catalog import CachedTar
from featshard.cache.history import History
from featshard.cache.parents import ParentArrays
from featshard.cache.reuse import ReusePolicy
from featshard.config import Config, FeatureConfig
from featshard.config.selection import Selection
from featshard.errors import FeatshardError, ShardError, listed
from featshard.features.feature import Feature, with_inputs
from featshard.features.probes import ProbeSpec
from featshard.format import staging
from featshard.format.manifest import Manifest, Shard, open_manifest, run_manifest
from featshard.format.tar import Skip, Tar, open_intact_tar, root_digest, shard_files
from featshard.kmeans.fits import PendingFit
from featshard.manifest.scan import Scan
from featshard.publishing import index, validate

_REDO = "a redo was asked for"
Action = Literal["extract", "repack", "compare", "adopt"]


@dataclass
class Task:
    """What a stale tar needs.

    `compare`: its audio must be decoded to tell whether its arrays exist. `adopt`: see `upgrade.adopt`.
    """

    action: Action
    reason: str
    afresh: bool = False  # keep nothing that exists
    has_own: bool = False  # the shard has a tar of this recipe
    same_items: bool = False  # the tar may hold as it is: only its audio's root, size or time differs
    reused: int = 0  # arrays, with those in doubt
    skipped: int = 0  # items that stay skipped
    may_reuse_more: bool = False  # the job may find some of the others by their audio's content

    @property
    def is_in_doubt(self) -> bool:
        return self.action in ("compare", "adopt")


@dataclass
class SourcePlan:
    name: str
    store: Path
    scan: Scan
    configs: dict[str, FeatureConfig]  # of the stored features, and of all that they need
    features: dict[str, Feature]
    unavailable: dict[str, str]  # features whose model a dry run cannot look at, with the cause
    probes: list[ProbeSpec] = field(default_factory=list)  # that some of those lack
    policy: ReusePolicy = field(init=False)
    fits: list[PendingFit] = field(default_factory=list)
    folders: dict[str, Path] = field(default_factory=dict)  # where each feature's new tars go
    tasks: dict[str, dict[int, Task]] = field(default_factory=dict)
    put_off: dict[str, dict[int, Task]] = field(default_factory=dict)  # stale, but outside `only`
    to_redo: dict[str, set[int]] = field(default_factory=dict)  # see `History.to_redo`
    emptied: list[int] = field(default_factory=list)  # shards whose items have all left the source
    manifest_changed: bool = True
    ids_may_have_changed: bool = True  # the source is new, has moved or has lost items
    has_readers: bool = False  # a store is published here
    published: bool = False  # and it is all that the config asks for
    to_publish: list[str] = field(default_factory=list)  # the features that this run finishes and publishes
    held: list[str] = field(default_factory=list)  # published features that stay as they are meanwhile
    blocking: list[str] = field(default_factory=list)  # waiting features that keep finished ones unpublished
    items_leaving: int = 0
    arrays_leaving: int = 0
    replaced: dict[str, list[CachedTar]] = field(default_factory=dict)  # the published tars that go
    staged: dict[str, list[CachedTar]] = field(default_factory=dict)  # finished ones that take their place
    bytes_replaced: int = 0
    examined: Container[int] = ()  # shards whose items are at hand
    current: set[Path] = field(default_factory=set)  # tars
    superseded: list[Path] = field(default_factory=list)  # staged files that no longer serve
    item_bytes: dict[str, float] = field(default_factory=dict)  # by recipe, in a tar that exists
    matched: list[str] = field(default_factory=list)  # see `Selection.matched`
    parents: ParentArrays = field(default_factory=ParentArrays)
    notes: list[str] = field(default_factory=list)  # on what is not taken from the parents

    def inherited(self, feature: str, shard: int) -> int:
        """Count the arrays that the source's parents have."""
        counts = self.scan.inherited.get(shard, {})
        return sum(count for parent, count in counts.items() if feature in self.parents.parents[parent].names)

    def inherits_all(self, feature: str, shard: int) -> bool:
        return self.inherited(feature, shard) == self.scan.sizes[shard]

    def stale(self, feature: str) -> dict[int, Task]:
        return self.tasks[feature] | self.put_off[feature]


def compare(
    plan: SourcePlan, config: Config, history: History, run_folder: Path, only: Selection, redo: Selection
) -> None:
    """Fill in the plan's tasks, and what it publishes."""
    found, names, previous = plan.scan, config.stored_features(plan.name), open_manifest(plan.store)
    stored = [plan.features[name] for name in names if name in plan.features]
    _check_columns(plan.name, found, names, stored)
    needed = list(with_inputs(stored).values())
    check_audio, skip = found.stamps is not None, config.run.on_error == "skip"
    plan.policy = ReusePolicy(
        config.output,
        found.source.root,
        check_audio,
        skip,
        needed,
        history.roots,
        history.discarded,
        plan.parents,
    )
    if previous:
        before, now = previous.shards(), run_manifest(run_folder, plan.name)
        plan.emptied = sorted({s.number for s in before} - {s.number for s in found.shards})
        plan.manifest_changed = (previous.source, before) != (found.source, found.shards)
        plan.items_leaving = _count_leaving(previous, now, plan) if plan.manifest_changed else 0
        has_moved = previous.source.root != found.source.root
        plan.ids_may_have_changed = has_moved or found.resharded or plan.items_leaving > 0
    publication = index.Publication(plan.store)
    plan.has_readers = publication.exists
    comparison = _Comparison(plan, history, root_digest((previous or found).source.root), run_folder)
    for name in names:
        comparison.add(name, publication, only, redo)
    comparison.decide_publishing(publication, config.run.max_skipped)


class _Comparison:
    def __init__(self, plan: SourcePlan, history: History, root_before: str, run_folder: Path) -> None:
        self._manifest = run_manifest(run_folder, plan.name)
        self._plan, self._policy, self._history, self._root_before = plan, plan.policy, history, root_before
        self._identities: dict[str, dict[int, str]] = {}
        self._unsettled: set[str] = set()  # features with a tar that is staged, or was never reread
        self._skipped = 0

    def add(self, name: str, publication: index.Publication, only: Selection, redo: Selection) -> None:
        plan, home, feature = self._plan, self._plan.store / name, self._plan.features.get(name)
        folder = staging.folder_to_write(home, feature.recipe, publication.lists(name)) if feature else home
        plan.folders[name], plan.tasks[name], plan.put_off[name], self._identities[name] = folder, {}, {}, {}
        plan.replaced[name], skipped = [], 0
        files = {place: _by_shard(place) for place in dict.fromkeys([folder, home])}
        new_recipe = _why_another_recipe(feature, publication.entries.get(name, {}))
        unfinished_redo = self._history.to_redo.get(key := f"{plan.name}/{name}", ())
        plan.to_redo |= {key: set()} if unfinished_redo else {}
        for shard in plan.scan.shards:
            number = shard.number
            tars = {place: self._open(place, number) for place, present in files.items() if number in present}
            current = next(
                (tar for tar in tars.values() if tar and self._is_current(tar, feature, shard)), None
            )
            is_redone = redo.has(plan.name, name, number) or number in unfinished_redo
            is_selected = not only or only.has(plan.name, name, number)
            if current and not is_redone:
                skipped += current.summary.skipped
                self._accept(name, number, current)
                plan.superseded += files[folder].get(number, ()) if current.path.parent != folder else ()
                if current.path.parent != home:  # an earlier run has staged it
                    plan.staged.setdefault(name, []).append(
                        CachedTar.of(current, self._policy.root_of(current))
                    )
                    self._replace(name, tars.get(home))
                continue
            if is_redone:
                plan.to_redo.setdefault(key, set()).add(number)
                task = Task("extract", _REDO, afresh=True)
            elif feature is None:
                task = Task("extract", "model not known yet")
            else:
                task = self._task(feature, shard, list(tars.values()), new_recipe)
            if feature and (inherited := plan.inherited(name, number)):
                task.reused, task.same_items = inherited, False
                task.action = "repack" if plan.inherits_all(name, number) else task.action
            (plan.tasks if is_selected else plan.put_off)[name][number] = task
            if is_selected and feature:
                self._replace(name, tars.get(home))
        for number in files[home].keys() - {shard.number for shard in plan.scan.shards}:
            self._unsettled.add(name)
            self._replace(name, self._open(home, number) if feature else None)
        plan.superseded += [other for other in home.glob(f"{staging.NEXT}*") if feature and other != folder]
        self._skipped = max(self._skipped, skipped)
        if not publication.lists(name):
            plan.replaced[name] = []

    def _open(self, folder: Path, shard: int) -> Tar | None:
        if tar := open_intact_tar(folder, shard):
            upgrade.record_root(tar, self._history.roots, self._root_before)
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
        if self._history.was_redone(self._plan.name, feature.name, tar):
            return False
        with suppress(ShardError):
            skips = tar.table().skips if tar.summary.skipped else ()
            is_same_audio = not self._stamps_differ(tar, feature.name, shard.number)
            is_same_marks = self._marks_remain(skips, shard.number)
            return is_same_audio and is_same_marks and all(map(self._policy.cause_remains, skips))
        return False

    def _marks_remain(self, skips: Sequence[Skip], shard: int) -> bool:
        """An item that `marks` refused is left out of all tars, whose digests do not cover its marks."""
        doubtful = [skip for skip in skips if any(one.marks_paths for one in self._policy.refusing(skip))]
        if not doubtful or shard not in self._plan.examined:
            return True
        items = {item.id: item for item in Manifest(self._manifest).items(shard)}
        return all(self._policy.skip_holds(skip, items[skip.id]) for skip in doubtful)

    def _accept(self, name: str, shard: int, tar: Tar) -> None:
        self._identities[name][shard] = tar.summary.identity
        self._plan.current.add(tar.path)
        is_home = tar.path.parent.parent == self._plan.store
        if not (is_home and self._history.was_reread(self._plan.name, name, shard, tar)):
            self._unsettled.add(name)

    def _task(self, feature: Feature, shard: Shard, tars: Sequence[Tar | None], new_recipe: str) -> Task:
        if not tars or not tars[0]:
            return Task("extract", "damaged" if tars else "new")
        old = tars[0].summary.digests
        new = feature.digests(shard, old.stamps)
        differences = {
            new_recipe: old.recipe != new.recipe,
            _REDO: self._history.was_redone(self._plan.name, feature.name, tars[0]),
            "items changed": old.values != new.values,
            "audio changed": self._stamps_differ(tars[0], feature.name, shard.number),
            "metadata changed": old.metadata != new.metadata,
        }
        reason = next((why for why, holds in differences.items() if holds), "skipped items are tried again")
        return Task("extract", reason, has_own=old.recipe == new.recipe, same_items=old == new)

    def _replace(self, name: str, tar: Tar | None) -> None:
        if tar:
            self._plan.bytes_replaced += tar.size
            self._plan.replaced[name].append(CachedTar.of(tar, self._policy.root_of(tar)))

    def decide_publishing(self, publication: index.Publication, max_skipped: float) -> None:
        """Features that wait outside `only` stay as they were published, if the items are the same."""
        plan, features = self._plan, self._plan.features
        finished = [name for name in plan.tasks if not plan.put_off[name]]
        is_partial = len(finished) < len(plan.tasks)
        held = [name for name in publication.entries if name not in finished] if is_partial else []
        is_up_to_date = (
            not any(plan.tasks[name] or name in self._unsettled for name in finished)
            and not plan.manifest_changed
            and not validate.too_many_skips(self._skipped, plan.scan.items, max_skipped)
            and publication.matches(
                [features[name].with_channels(plan.scan.source.channels) for name in finished],
                self._identities,
                held,
            )
        )
        plan.published = is_up_to_date and not is_partial
        if held and plan.manifest_changed:
            plan.blocking = held if finished else []
        elif not (
            is_up_to_date
            and publication.tracks(
                [features[name].with_channels(plan.scan.source.channels) for name in finished]
            )
        ):
            plan.to_publish, plan.held = finished, held


def _why_another_recipe(feature: Feature | None, published: Mapping[str, Any]) -> str:
    if feature and feature.dependencies and "tracked" in published:
        changed = feature.dependencies.changed_since(published["tracked"])
        return f"{listed(changed) if 0 < len(changed) < 4 else 'its settings or files'} changed"
    return "settings or model changed"


def _by_shard(folder: Path) -> dict[int, list[Path]]:
    found: dict[int, list[Path]] = {}
    for number, path in reversed(shard_files(folder)):  # a tar before its mark
        found.setdefault(number, []).append(path)
    return found


def _check_columns(source: str, found: Scan, names: Sequence[str], features: Sequence[Feature]) -> None:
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


def _count_leaving(previous: Manifest, manifest: Path, plan: SourcePlan) -> int:
    """Count the ids that the source no longer has. An id keeps its shard, unless all are assigned afresh."""
    now = {shard.number: shard.text for shard in plan.scan.shards}
    before = {shard.number: shard.text for shard in previous.shards()}
    changed = {n for n in before.keys() | now.keys() if before.get(n) != now.get(n)}
    changed = {
        n for n in changed if (n in plan.examined or n not in now) and (n in before or plan.scan.resharded)
    }

    def ids(items: Manifest) -> np.ndarray:
        found = bytearray()
        for shard, block in items.id_hashes():
            found += block if shard in changed else b""
        return np.frombuffer(found, "<u8")

    if not changed:
        return 0
    old, new = ids(previous), ids(Manifest(manifest))
    old.sort()
    new.sort()
    parts = np.array_split(old, 1 + len(old) // 1_000_000)
    return len(old) - sum(int((new.searchsorted(p, "right") - new.searchsorted(p)).sum()) for p in parts)
