"""One source in one run, as its jobs see it: its items, its features, and where its tars lie and go."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from featshard.cache.catalog import Catalog, catalog_path
from featshard.cache.history import read_status
from featshard.cache.reuse import ArrayFinder, ReusePolicy
from featshard.features.feature import Feature
from featshard.format.manifest import Manifest
from featshard.format.tar import Tar, locate, open_intact_tar


@dataclass(frozen=True)
class Target:
    store: Path
    run_folder: Path
    manifest: Manifest
    policy: ReusePolicy
    features: Mapping[str, Feature]
    folders: Mapping[str, Path]  # where each stored feature's new tars go
    on_gpu: Collection[str] = ()  # the features that a GPU job computes on its device
    _catalogs: dict[str, Catalog | None] = field(default_factory=dict)

    @property
    def source(self) -> str:
        return self.store.name

    @property
    def output(self) -> Path:
        return self.store.parent

    def scratch(self, feature: str = "") -> Path:
        return scratch_folder(self.store / feature, self.run_folder)

    def finder(self, feature: Feature, shards: Sequence[int]) -> ArrayFinder:
        if (name := feature.name) not in self._catalogs:
            self._catalogs[name] = Catalog.load(catalog_path(self.run_folder, self.source, name))
        own = [tar for shard in shards for tar in own_tars(self.store / name, self.folders.get(name), shard)]
        return ArrayFinder(feature, self._policy_for(name, shards, own), own, self._catalogs[name])

    def _policy_for(self, name: str, shards: Sequence[int], own: Sequence[Tar]) -> ReusePolicy:
        """A redo may give the very bytes that it ruled out, and later jobs of the run read them."""
        if not (ruled_out := {tar.summary.identity for tar in own}.intersection(self.policy.discarded)):
            return self.policy
        statuses = (read_status(self.run_folder, self.source, name, shard) for shard in shards)
        remade = ruled_out & {one.identity for one in statuses if one and one.state == "done"}
        return replace(self.policy, discarded=set(self.policy.discarded) - remade) if remade else self.policy

    def newest(self, feature: str, shard: int) -> Path:
        """Return the path of the tar that the new store would have."""
        staged = locate(self.folders.get(feature, self.store / feature), shard)
        return staged if staged.exists() else locate(self.store / feature, shard)


def scratch_folder(parent: Path, run_folder: Path) -> Path:
    """Return where a run writes unfinished files. The next run removes it, and so shuts this one out."""
    return parent / f".partial-{run_folder.name.removeprefix('run-')}"


def own_tars(home: Path, folder: Path | None, shard: int) -> list[Tar]:
    """Return a shard's intact tars: the staged one, and then the public one."""
    return [tar for place in dict.fromkeys([folder or home, home]) if (tar := open_intact_tar(place, shard))]
