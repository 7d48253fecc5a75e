"""Looks for the arrays of a source's stale tars: they exist, may exist, or must be computed."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from featshard.cache import upgrade
from featshard.cache.catalog import CachedTar, Catalog, TarFolder, cached_tars_in, catalog_path, place_hash
from featshard.cache.history import History
from featshard.cache.item_audio import ItemAudio
from featshard.cache.reuse import ArrayFinder, ReusePolicy
from featshard.cache.target import own_tars
from featshard.config import Config
from featshard.errors import FeatshardError, ShardError
from featshard.features.feature import Feature, with_inputs
from featshard.format.manifest import Manifest, open_manifest, run_manifest
from featshard.format.tar import Entry, Tar, root_digest, shard_files
from featshard.items import Item, audio_files, recordings_of
from featshard.planning.source_plan import SourcePlan, Task

LARGE_SOURCE = 200_000  # items. Beyond them, the plan looks for arrays only where many are likely to exist.
_FEW = 32  # items in doubt that the plan decodes itself, to spare a round of jobs
_SMALL_FILE = 8 << 20


@dataclass(frozen=True)
class _Shards(Container[int]):
    with_tars: set[int]
    below: int

    def __contains__(self, shard: object) -> bool:
        return shard in self.with_tars or (isinstance(shard, int) and shard < self.below)


def shards_to_examine(
    config: Config,
    source: str,
    features: Sequence[Feature],
    folders: Sequence[TarFolder],
    previous: Manifest | None,
) -> Container[int]:
    """A dry run keeps the items of these shards alone."""
    store = config.output / source
    recipes = {recipe for feature in with_inputs(features).values() for recipe in feature.recipes}
    with_tars = {
        number for folder in folders if folder.store == store for number, _ in shard_files(folder.path)
    }
    is_resharded = previous is not None and previous.source.layout != config.layout(source)
    useful = [folder for folder in folders if folder.recipe in recipes]
    likely = [f for f in useful if not _is_in_use(f, config, features) or (is_resharded and f.store == store)]
    arrays = sum(folder.items_per_tar * len(folder.tars()) for folder in likely)
    below = -(-max(LARGE_SOURCE, 10 * arrays) // config.run.shard_size) if useful or is_resharded else 0
    return _Shards(with_tars, below)


def _is_in_use(folder: TarFolder, config: Config, features: Iterable[Feature]) -> bool:
    """Say whether a folder belongs to a source of the config, and to a feature with its present recipe."""
    if folder.store is None or folder.store.name not in config.sources:
        return False
    name = folder.feature
    is_current = any((feature.name, feature.recipe) == (name, folder.recipe) for feature in features)
    return is_current and name in config.stored_features(folder.store.name)


def find(
    plan: SourcePlan,
    config: Config,
    history: History,
    folders: Sequence[TarFolder],
    run_folder: Path,
    *,
    dry: bool,
    compared: bool,
) -> None:
    """Settle each task's action and count. Other tars are read only if a shard's own lack arrays."""
    manifest = Manifest(run_manifest(run_folder, plan.name))
    stale_features = [
        plan.features[name] for name in plan.tasks if name in plan.features and plan.stale(name)
    ]
    searches = {name: _Search(plan, feature, manifest) for name, feature in plan.features.items()}
    for feature in with_inputs(stale_features).values():
        tasks = plan.stale(feature.name) if feature.name in plan.tasks else {}
        tasks = {n: task for n, task in tasks.items() if not task.afresh and task.action != "repack"}
        search = searches[feature.name]
        stale = [_StaleTar(number, task) for number, task in tasks.items() if number in plan.examined]
        lacking: list[_StaleTar] = []
        for tar in stale:
            has_own = tar.task.has_own
            if has_own and not lacking:
                search.examine(tar)
            if lacking or not has_own or tar.lacking:
                lacking.append(tar)
        is_an_input = feature.name not in plan.tasks
        if lacking or len(stale) < len(tasks) or (is_an_input and not _is_inherited(plan, feature)):
            cached, orphaned = _cached_tars(plan, feature, config, history, folders)
            if cached:
                search.catalog = Catalog.build(
                    cached,
                    config.output,
                    reads_audio=feature.reads_audio,
                    with_stamps=plan.policy.check_audio,
                )
                if not dry:
                    search.catalog.save(catalog_path(run_folder, plan.name, feature.name))
                for tar in lacking:
                    search.examine(tar)
                for number in tasks.keys() - {tar.number for tar in stale}:
                    tasks[number].may_reuse_more = True
            search.settle(stale, orphaned, compared)
    plan.arrays_leaving = sum(searches[name].count_leaving() for name in plan.to_publish if name in searches)


def _is_inherited(plan: SourcePlan, feature: Feature) -> bool:
    return all(plan.inherits_all(feature.name, shard) for shard in plan.scan.sizes)


def _cached_tars(
    plan: SourcePlan, feature: Feature, config: Config, history: History, folders: Sequence[TarFolder]
) -> tuple[list[CachedTar], int]:
    """Return the tars that may hold the feature's arrays, and how many arrays lie in no current tar."""
    # A large source's current tars hold other items than its stale ones, and take long to read.
    passed_over = plan.current if plan.scan.items > LARGE_SOURCE else ()
    cached, orphaned = [], 0
    for folder in folders:
        if folder.recipe in feature.recipes:
            manifest = open_manifest(folder.store) if folder.store else None
            root = root_digest(manifest.source.root) if manifest else ""
            but = passed_over if folder.path.is_relative_to(plan.store / feature.name) else ()
            found = list(cached_tars_in(folder, root, history.roots, but, history.discarded))
            if folder.store == plan.store or not _is_in_use(folder, config, plan.features.values()):
                orphaned += sum(tar.items for tar in found if Path(tar.path) not in plan.current)
            cached += found
    return cached, orphaned


@dataclass
class _StaleTar:
    number: int
    task: Task
    lacking: int = 0  # items with no array at their place
    touched: int = 0  # of those, the ones whose id had an array or a skip before
    few: list[Item] = field(default_factory=list)  # the lacking items, where they are few


@dataclass
class _Search:
    """For the arrays of one feature."""

    plan: SourcePlan
    feature: Feature
    manifest: Manifest
    catalog: Catalog | None = None
    _staying: set[int] = field(default_factory=set)  # places of the arrays that the new tars take
    _own: list[CachedTar] = field(default_factory=list)  # of the stale shards

    def _finder(self, shard: int, catalog: Catalog | None) -> ArrayFinder:
        name = self.feature.name
        own = own_tars(self.plan.store / name, self.plan.folders[name], shard)
        return ArrayFinder(self.feature, self.plan.policy, own, catalog)

    def examine(self, tar: _StaleTar) -> None:
        """Look for each item's array at its place."""
        feature, policy, task = self.feature, self.plan.policy, tar.task
        try:
            finder = self._finder(tar.number, None)
        except ShardError:
            task.reason, task.afresh = "damaged", True
            return
        self._own += [CachedTar.of(own.tar, own.root) for own in finder.own]
        items, with_stamps = self.manifest.items(tar.number), feature.reads_audio and policy.check_audio
        places = [(item, feature.key(item), policy.stamp(item) if with_stamps else 0) for item in items]
        skipped = {item.id for item in items if finder.skip_of(item)} if finder.own else set()
        wanted = [
            place for place in places if place[0].id not in skipped and not finder.is_inherited(place[0])
        ]
        wanted = [place for place in wanted if not finder.by_place(*place[1:])]
        if self.catalog:
            held = self.catalog.has([finder.place_hash(key, stamp) for _, key, stamp in wanted])
            wanted = [place for place, is_held in zip(wanted, held, strict=True) if not is_held]
        if self.plan.scan.items <= LARGE_SOURCE:
            self._staying.update(finder.place_hash(key, stamp) for _, key, stamp in places)
        lacking = [item for item, _, _ in wanted]
        tar.lacking, tar.few = len(lacking), lacking if len(lacking) <= _FEW else []
        task.reused, task.skipped = len(items) - len(skipped) - len(lacking), len(skipped)
        task.action = "extract" if lacking else "repack"
        if lacking and (moved := finder.to_adopt(items)):
            task.action, task.same_items, tar.lacking = "adopt", True, 0
            task.reason, task.reused = "the audio has moved, so a sample is recomputed", len(moved[0][1])
        elif feature.reads_audio:
            before = {found.entry.id for own in finder.own for found in own.arrays if found.content}
            before |= {name for own in finder.own if own.root != policy.here for name in own.skips}
            tar.touched = sum(item.id in before for item in lacking)

    def settle(self, stale: Sequence[_StaleTar], orphaned: int, compared: bool) -> None:
        """Decide about the lacking arrays, which may exist for the same audio at another place.

        A job looks for each by its content before it computes it. Where all are likely to be found, a CPU job
        does that, and loads no model.
        """
        for tar in stale:
            if compared and tar.task.action == "adopt":  # its sample came out otherwise
                tar.task.action, tar.task.reason, tar.task.reused = "extract", "audio changed", 0
            tar.task.same_items &= not compared
        doubtful = [tar for tar in stale if tar.lacking and not tar.task.afresh]
        if not (self.catalog and self.feature.reads_audio):
            return
        root = self.plan.policy.root
        if sum(tar.lacking for tar in doubtful) <= _FEW and all(
            _is_quick_to_decode(item, root) for tar in doubtful for item in tar.few
        ):
            for tar in doubtful:
                self._look_by_content(tar)
            return
        orphaned -= sum(tar.task.reused + tar.touched for tar in stale)
        for tar in doubtful:
            unknown_ids = tar.lacking - tar.touched
            may_exist = not unknown_ids or (self.plan.ids_may_have_changed and unknown_ids <= orphaned)
            if may_exist and not compared:
                orphaned -= unknown_ids
                tar.task.action, tar.task.reason = "compare", "the audio may be the same"
                tar.task.reused += tar.lacking
            else:
                tar.task.may_reuse_more = True

    def _look_by_content(self, tar: _StaleTar) -> None:
        finder, policy = self._finder(tar.number, self.catalog), self.plan.policy
        for item in tar.few:
            with suppress(FeatshardError, OSError):  # the job says why
                if found := finder.by_content(ItemAudio(item, policy.root).content(self.feature)):
                    tar.task.reused, tar.lacking = tar.task.reused + 1, tar.lacking - 1
                    self._staying.add(self._place(found.tar, found.entry, policy))
        tar.task.action = "extract" if tar.lacking else "repack"

    def count_leaving(self) -> int:
        """Count the published arrays that no new tar is known to take."""
        plan, name, policy = self.plan, self.feature.name, self.plan.policy
        tasks, replaced, staged = plan.tasks[name].values(), plan.replaced[name], plan.staged.get(name, [])
        usable = [
            tar
            for tar in replaced
            if tar.recipe == self.feature.recipe and tar.identity not in policy.discarded
        ]
        lost, in_usable = (sum(tar.items for tar in tars) for tars in (replaced, usable))
        is_rough = plan.scan.items > LARGE_SOURCE or plan.parents.has_any(name)
        if is_rough or any(task.is_in_doubt for task in tasks):
            taken = sum(task.reused for task in tasks) + sum(tar.items for tar in staged)
            return lost - min(in_usable, taken)
        self._staying.update(place for place, _ in self._inputs(staged if usable else ()))
        elsewhere = [content for place, content in self._inputs(usable) if place not in self._staying]
        # The same audio may have been stored again since, at its new place.
        others = [*staged, *(self.catalog.tars if self.catalog else self._own)] if elsewhere else []
        contents = {content for place, content in self._inputs(others) if place in self._staying} - {0}
        return lost - in_usable + sum(content not in contents for content in elsewhere)

    def _inputs(self, tars: Iterable[CachedTar]) -> Iterator[tuple[int, int]]:
        """Yield the place and the content of each array's input."""
        for cached in tars:
            with suppress(ShardError):
                table = (tar := Tar(Path(cached.path))).table()
                contents = upgrade.contents_of(tar, table, self.plan.policy.output)
                yield from zip(
                    (self._place(tar, entry, self.plan.policy) for entry in table.entries),
                    contents,
                    strict=True,
                )

    def _place(self, tar: Tar, entry: Entry, policy: ReusePolicy) -> int:
        if not self.feature.reads_audio:
            return entry.key
        return place_hash(entry.key, entry.stamp if policy.check_audio else 0, policy.root_of(tar))


def _is_quick_to_decode(item: Item, root: str) -> bool:
    if any(recording.is_command for recording in recordings_of(item)):
        return False
    with suppress(OSError):
        return all(os.stat(Path(root, name)).st_size <= _SMALL_FILE for name in audio_files(item))  # noqa: PTH116
    return True
