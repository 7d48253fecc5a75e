"""`featshard push`: makes a folder or a URL hold the same store as a local folder.

The destination's own files say what it lacks, so a push keeps no state and any kill can be resumed. The index
goes last. Until then readers there hold the old one, by whose checksums they refuse every replaced tar.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from featshard.errors import FeatshardError, ShardError, plural
from featshard.export.destination import Destination, destination_at
from featshard.format import commit, side_files
from featshard.format.dataset import DATASET_FILE
from featshard.format.fetch import File, LocalFile
from featshard.format.index import FOOTER, INDEX_FILE, Index
from featshard.format.manifest import MANIFEST_FILE
from featshard.format.reader import StoreReader
from featshard.format.reread import reread
from featshard.format.tar import Tar
from featshard.format.validation import VALIDATION_FILE, read_validation
from featshard.util import streams, units
from featshard.util.files import file_digest

_LOOKING_THREADS, _SENDING_THREADS = 16, 4
_BLOCK = 8 << 20
_TAR = r"[^/.][^/]*/\d{6,}\.tar"
_PARTIAL = rf"({_TAR}|{side_files.NAME}|\w+\.\w+)\.[0-9a-f]{{12}}\.partial"  # what a killed push leaves


@dataclass(frozen=True)
class _IndexedTar:
    name: str
    feature: str
    shard_index: int
    identity: str


def push(
    path: Path, url: str, *, dry_run: bool = False, verify: bool = False, overwrite: bool = False
) -> str:
    """Copy what the destination lacks, delete the tars that left the store, and say what was done."""
    destination = destination_at(url)
    if isinstance(destination.path, Path) and destination.path.resolve().is_relative_to(path.resolve()):
        raise FeatshardError(
            f"{destination.path} is the store itself, or lies inside it. Choose another folder."
        )
    while True:
        store = StoreReader(path)
        try:
            return _push(store, destination, dry_run, verify, overwrite)
        except ShardError as error:
            if StoreReader(path).index.header == store.index.header:
                raise FeatshardError(
                    f"{error}\nThe index was not sent. Repair the store with `featshard verify` and the "
                    "workflow, and push again; what was sent is kept."
                ) from None
        print(f"A run has updated {path}. Going on with the new store.", file=sys.stderr)


def _push(store: StoreReader, destination: Destination, dry_run: bool, verify: bool, overwrite: bool) -> str:
    files, tars, present = _own_files(store), _indexed_tars(store), _Contents(destination, verify)
    lacking = [feature for feature in store.features if store.lacks(feature)]
    wanted = [tar for tar in tars if tar.feature not in lacking]
    found = list(streams.parallel_map(lambda tar: present.identity(tar.name), wanted, _LOOKING_THREADS))
    if not overwrite:
        present.refuse_foreign(
            [tar.name for tar, identity in zip(wanted, found, strict=True) if not identity]
        )
    stale = [tar for tar, identity in zip(wanted, found, strict=True) if identity != tar.identity]
    stale.sort(
        key=lambda tar: tar.name in present.sizes
    )  # the old store stays readable for as long as it can
    changed = {name: file for name, file in files.items() if not present.equals(name, file)}
    surplus = present.surplus({*files, *(tar.name for tar in tars)})

    size = sum(file.size for file in changed.values()) + sum(
        store.open_tar(tar.feature, tar.shard_index).size for tar in stale
    )
    if not dry_run:
        for name in filter(re.compile(_PARTIAL).fullmatch, present.sizes):
            destination.delete(name)
        _send_tars(store, stale, destination)
        for name, file in changed.items():
            destination.put(name, file)
        for name in surplus:
            destination.delete(name)

    sent, kept = len(stale) + len(changed), len(wanted) + len(files) - len(stale) - len(changed)
    lines = [
        f"{'Would send' if dry_run else 'Sent'} {plural(sent, 'file')} ({units.size(size)}) to "
        f"{destination.path}; {kept:,} already there"
        if sent
        else f"{destination.path} is up to date: {plural(kept, 'file')}"
    ]
    if surplus:
        verb = "Would delete" if dry_run else "Deleted"
        lines.append(
            f"{verb} {plural(len(surplus), 'file')} that the store no longer has, such as {surplus[0]}"
        )
    return "\n".join(lines + [f"{name} is left out: this copy lacks its tars" for name in lacking])


def _own_files(store: StoreReader) -> dict[str, LocalFile]:
    """Open the files beside the tars, in the order of sending. A run can then no longer change them."""
    names = [
        *sorted(side_files.names_in(store.info["features"])),
        VALIDATION_FILE,
        MANIFEST_FILE,
        DATASET_FILE,
    ]
    way_out = "If a run is updating the store, push again afterwards; else run the workflow."
    if (store.path / commit.READY).exists():
        raise FeatshardError(f"{store.path} is in the middle of an update. {way_out}")
    files = {
        name: LocalFile(store.path / name) for name in (*names, INDEX_FILE) if (store.path / name).exists()
    }
    is_damaged = dict.fromkeys(side_files.lacking(store.path, store.info["features"]), True)
    is_damaged[INDEX_FILE] = Index(files[INDEX_FILE]).header != store.index.header
    if VALIDATION_FILE in files:  # a copy that was made for reading may lack it, and the manifest
        record = read_validation(store.path)
        checksums = (record.checksums or {}) | {INDEX_FILE: record.index_checksum}
        for name in checksums.keys() & files.keys():
            is_damaged[name] = is_damaged.get(name) or file_digest(files[name].stable_path) != checksums[name]
    if damaged := [name for name, differs in is_damaged.items() if differs]:
        raise FeatshardError(f"{store.path / damaged[0]} is damaged, or has just changed. {way_out}")
    return files


def _indexed_tars(store: StoreReader) -> list[_IndexedTar]:
    return [
        _IndexedTar(store.tar_name(feature, shard_index), feature, shard_index, identity)
        for feature, identities in store.index.header.identities.items()
        for shard_index, identity in enumerate(identities)
    ]


def _send_tars(store: StoreReader, tars: Sequence[_IndexedTar], destination: Destination) -> None:
    def send(indexed: _IndexedTar) -> int:
        tar = store.open_tar(indexed.feature, indexed.shard_index)
        reread(tar, tar.table())  # a damaged tar has an intact one's identity: no later push would replace it
        assert isinstance(tar.file, LocalFile)
        destination.put(indexed.name, tar.file)
        return tar.size

    total = 0
    for count, size in enumerate(streams.parallel_map(send, tars, _SENDING_THREADS), 1):
        total += size
        if count % 20 == 0:
            print(f"{count:,} of {len(tars):,} tars sent, {units.size(total)}", file=sys.stderr)


class _Contents:
    """What the destination held at the start. With `verify`, every byte is read."""

    def __init__(self, destination: Destination, verify: bool) -> None:
        self._destination, self._verify = destination, verify
        self.sizes = destination.sizes()

    def identity(self, name: str, *, quickly: bool = False) -> str | None:
        """Return the identity of a tar, unless it is missing, damaged or another program's."""
        if self.sizes.get(name):
            with suppress(ShardError, FileNotFoundError):
                tar = Tar(self._destination.open(name, self.sizes[name]))
                if self._verify and not quickly:
                    reread(tar, tar.table())
                return tar.summary.identity
        return None

    def equals(self, name: str, file: File) -> bool:
        if self.sizes.get(name) != file.size:
            return False
        other = self._destination.open(name, file.size)
        if name == INDEX_FILE and not self._verify:  # its footer has a checksum of all the tars' identities
            return _footer(other) == _footer(file)
        spans = [(start, min(_BLOCK, file.size - start)) for start in range(0, file.size, _BLOCK)]
        return all(other.read(*span) == file.read(*span) for span in spans)

    def surplus(self, kept: set[str]) -> list[str]:
        """Return our files of an earlier store. A WebDataset reader would take such tars for this one's."""
        others = sorted(self.sizes.keys() - kept)
        tars = [name for name in others if re.fullmatch(_TAR, name)]
        found = streams.parallel_map(lambda name: self.identity(name, quickly=True), tars, _LOOKING_THREADS)
        companions = (VALIDATION_FILE, MANIFEST_FILE) * (INDEX_FILE in self.sizes)
        return [name for name, identity in zip(tars, found, strict=True) if identity] + [
            name for name in others if name in companions or re.fullmatch(side_files.NAME, name)
        ]

    def refuse_foreign(self, unreadable_tars: Sequence[str]) -> None:
        """Where there is no store, a file under one of our names is somebody else's, or a killed push's."""
        if INDEX_FILE in self.sizes:
            return
        has_tars = any(self.identity(name, quickly=True) for name in self.sizes if re.fullmatch(_TAR, name))
        names = [*unreadable_tars, *(() if has_tars else (DATASET_FILE, VALIDATION_FILE, MANIFEST_FILE))]
        if foreign := [name for name in names if name in self.sizes]:
            raise FeatshardError(
                f"{self._destination.path}/{foreign[0]} exists, and is no part of a featshard store. "
                "Push to another place, or pass --overwrite."
            )


def _footer(file: File) -> bytes:
    return file.read(max(0, file.size - FOOTER.size), FOOTER.size)
