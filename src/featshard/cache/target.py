"""Where a source's tars lie and go in one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from featshard.cache.reuse import Policy
from featshard.features.feature import Feature
from featshard.format.manifest import Manifest
from featshard.format.tar import Tar, locate, open_sound


@dataclass(frozen=True)
class Target:
    store: Path
    manifest: Manifest
    policy: Policy
    folders: Mapping[str, Path]  # where each stored feature's new tars go
    scratch_name: (
        str  # of a folder beside them. A later run removes it, which stops this one from publishing.
    )

    @property
    def output(self) -> Path:
        return self.store.parent

    def scratch(self, feature: str) -> Path:
        return self.store / feature / self.scratch_name

    def own_tars(self, feature: Feature, shard: int) -> list[Tar]:
        return own_tars(self.store / feature.name, self.folders.get(feature.name), shard)

    def newest(self, feature: str, shard: int) -> Path:
        """Return the path of the tar that the new store would have."""
        staged = locate(self.folders.get(feature, self.store / feature), shard)
        return staged if staged.exists() else locate(self.store / feature, shard)


def own_tars(home: Path, folder: Path | None, shard: int) -> list[Tar]:
    """Return a shard's sound tars: the staged one, and then the public one."""
    return [tar for place in dict.fromkeys([folder or home, home]) if (tar := open_sound(place, shard))]
