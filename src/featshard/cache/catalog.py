"""Finds the tars of an output that hold an array, by its input: under any name, staged, or replaced.

The plan writes a catalog only for a feature that lacks arrays. It is a sorted file of 64-bit values, each
the top of an input's checksum over the number of a tar. That tar's own record then settles the matter.
"""

from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from featshard.cache import upgrade
from featshard.errors import ShardError
from featshard.format import staging
from featshard.format.tar import Tar


class CachedTar(msgspec.Struct, array_like=True, frozen=True):
    """A tar whose arrays may be taken."""

    path: str
    recipe: str
    identity: str
    root: str  # under which its entries' stamps were taken
    items: int

    @classmethod
    def of(cls, tar: Tar, root: str) -> "CachedTar":
        return cls(str(tar.path), tar.summary.digests.recipe, tar.summary.identity, root, tar.summary.items)

    def open(self, output: Path) -> Tar | None:
        """Find it even if another job of this run has published or replaced it meanwhile."""
        first = Path(self.path)
        places = [
            first,
            first.parent.parent / first.name,
            staging.kept_path(output, self.recipe, self.identity),
        ]
        for path in places:
            with suppress(ShardError):
                if (tar := Tar(path)).summary.identity == self.identity:
                    return tar
        return None


@dataclass(frozen=True)
class TarFolder:
    """A folder of tars with one recipe."""

    path: Path
    recipe: str
    store: Path | None  # None for replaced tars
    items_per_tar: int
    item_bytes: float

    @property
    def feature(self) -> str:
        return self.path.relative_to(self.store).parts[0] if self.store else ""

    def tars(self) -> list[Path]:
        paths = [path for path in self.path.glob("*.tar") if not path.with_suffix(".damaged").exists()]
        return sorted(paths) if self.store else sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def tar_folders(output: Path) -> list[TarFolder]:
    """Return every folder of tars in an output, those with the newest arrays first."""
    homes = sorted(output.glob("[!.]*/[!.]*/"))
    folders: list[tuple[Path, Path | None]] = [
        *((staged, home.parent) for home in homes for staged in home.glob(f"{staging.NEXT}*/")),
        *((home, home.parent) for home in homes),
        *((folder, None) for folder in staging.kept_folder(output).glob("*/")),
    ]
    found = []
    for folder, store in folders:
        with suppress(PermissionError):  # the output may hold other things
            if summary := staging.first_summary(folder):
                items, item_bytes = summary.items + summary.skipped, summary.size / max(1, summary.items)
                found.append(TarFolder(folder, summary.digests.recipe, store, items, item_bytes))
    return found


def place_hash(key: int, stamp: int, root: str) -> int:
    """Return what stands for an input in the quick test: its place, its size and its time."""
    return key ^ stamp ^ int(root or "0", 16)


def hashes_of(cached: CachedTar, output: Path, *, reads_audio: bool, with_stamps: bool) -> Iterator[int]:
    table = (tar := Tar(Path(cached.path))).table()
    if not reads_audio:
        yield from (entry.key for entry in table.entries)
        return
    mask, base = -1 if with_stamps else 0, place_hash(0, 0, cached.root)
    yield from [entry.key ^ (entry.stamp & mask) ^ base for entry in table.entries]
    yield from filter(None, upgrade.contents_of(tar, table, output))


class Catalog:
    def __init__(self, tars: Sequence[CachedTar], values: np.ndarray) -> None:
        self.tars, self._values = tars, values
        self._bits = len(tars).bit_length()

    @classmethod
    def build(
        cls, tars: Sequence[CachedTar], output: Path, *, reads_audio: bool, with_stamps: bool
    ) -> "Catalog":
        """Read the tars' records, in 16 bytes for each array."""
        bits, values = np.uint64(len(tars).bit_length()), array("Q")
        for number, cached in enumerate(tars):
            with suppress(ShardError):
                found = hashes_of(cached, output, reads_audio=reads_audio, with_stamps=with_stamps)
                hashes = np.fromiter(found, np.uint64)
                values.frombytes((hashes >> bits << bits | np.uint64(number)).tobytes())
        ordered = np.frombuffer(values, np.uint64)
        ordered.sort()
        return cls(tars, ordered)

    def save(self, path: Path) -> None:
        path.with_name(f"{path.name}.json").write_bytes(msgspec.json.encode(self.tars))
        with path.open("wb") as file:
            file.write(self._values.data)

    @classmethod
    def load(cls, path: Path) -> "Catalog | None":
        if not path.exists() or not path.stat().st_size:
            return None
        tars = msgspec.json.decode(path.with_name(f"{path.name}.json").read_bytes(), type=list[CachedTar])
        return cls(tars, np.asarray(np.memmap(path, np.uint64, "r")))

    def holders(self, value: int) -> Iterator[CachedTar]:
        top = value >> self._bits
        place = int(self._values.searchsorted(np.uint64(top << self._bits)))
        while place < len(self._values) and (found := int(self._values[place])) >> self._bits == top:
            yield self.tars[found - (top << self._bits)]
            place += 1

    def has(self, hashes: Collection[int]) -> list[bool]:
        if not len(self._values):
            return [False] * len(hashes)
        bits = np.uint64(self._bits)
        tops = np.fromiter(hashes, np.uint64, len(hashes)) >> bits
        places = self._values.searchsorted(tops << bits).clip(max=len(self._values) - 1)
        return list((self._values[places] >> bits == tops).tolist())


def catalog_path(run_folder: Path, source: str, feature: str) -> Path:
    return run_folder / "sources" / source / f"{feature}.catalog"


def cached_tars_in(
    folder: TarFolder,
    root: str,
    known_roots: Mapping[str, str],
    but: Collection[Path],
    discarded: Collection[str],
) -> Iterator[CachedTar]:
    """`root` is that of the manifest beside the folder."""
    for path in folder.tars():
        if path not in but:
            with suppress(ShardError):
                summary = (tar := Tar(path)).summary
                if summary.digests.recipe == folder.recipe and summary.identity not in discarded:
                    yield CachedTar.of(tar, upgrade.root_of(tar, known_roots, root))
