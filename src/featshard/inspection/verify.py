"""Rereads every byte of a store, with no need for its config or its audio."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.format import commit, side_files, staging
from featshard.format.dataset import DATASET_FILE, read_dataset_file
from featshard.format.index import INDEX_FILE, Header, Index
from featshard.format.manifest import MANIFEST_FILE, Manifest
from featshard.format.reread import reread
from featshard.format.tar import Tar, damage_mark, tar_path
from featshard.format.validation import VALIDATION_FILE, Validation, read_validation
from featshard.util import streams
from featshard.util.files import digest, file_digest


@dataclass
class Finding:
    size: int
    damage: str | None = None
    marked: bool = False  # the next run repairs it


def verify(path: Path) -> Iterator[Finding]:
    """Yield one finding for the store's own files, and one for each tar or missing feature."""
    store = path.absolute()
    if not (store / INDEX_FILE).exists():
        read_dataset_file(store)  # it says what this folder is, if not a store
        raise FeatshardError(f"{store / INDEX_FILE} is missing. Run the workflow to rebuild it.")
    header = Index(store).header
    yield _verify_own_files(store, header)
    tars = []
    for name, identities in header.identities.items():
        if not (store / name).is_dir():
            yield Finding(0, f"{store / name} is missing, and with it the feature {name!r}", marked=True)
            continue
        staged = staging.staged_folder(store / name, header.dataset["features"][name]["recipe"])
        tars += [([store / name, staged], *pair) for pair in zip(header.shards, identities, strict=True)]
    yield from streams.parallel_map(lambda tar: _verify_tar(*tar), tars, min(8, os.cpu_count() or 1))


def _verify_own_files(store: Path, header: Header) -> Finding:
    finding = Finding((store / INDEX_FILE).stat().st_size)
    if (store / commit.READY).is_dir():  # they are half those of the next store, which the next run completes
        return finding
    problems, record = [], None
    try:
        record = read_validation(store)
        if record.index_checksum != file_digest(store / INDEX_FILE):
            problems.append(f"{store / INDEX_FILE} is damaged (wrong checksum)")
        elif not _agrees(record, header):
            problems.append(f"{store / VALIDATION_FILE} is damaged: it names other tars than the index")
    except FeatshardError as error:
        problems.append(str(error))
    must_mark = bool(problems)
    if not _dataset_is_intact(store, header) or (record and record.contradicts(store / DATASET_FILE)):
        problems.append(f"{store / DATASET_FILE} is missing or damaged")
    problems += [
        f"{store / name} is missing or damaged"
        for name in side_files.lacking(store, header.dataset["features"])
    ]
    manifest_is_intact = _manifest_is_intact(store, record)
    if not manifest_is_intact:
        problems.append(f"{store / MANIFEST_FILE} is damaged")
    finding.damage = "\n".join(problems) or None
    with suppress(OSError):  # the store may be read-only
        if not manifest_is_intact:
            (store / MANIFEST_FILE).unlink(missing_ok=True)
        if must_mark:
            (store / VALIDATION_FILE).unlink(missing_ok=True)  # without it, the next run indexes again
        finding.marked = bool(problems)
    return finding


def _agrees(record: Validation, header: Header) -> bool:
    listed = {name: [tars.get(shard) for shard in header.shards] for name, tars in record.tars.items()}
    return listed == header.identities and len(record.skipped) == header.dataset["skipped"]


def _dataset_is_intact(store: Path, header: Header) -> bool:
    with suppress(FeatshardError, TypeError):
        return digest(read_dataset_file(store)) == digest(header.dataset)
    return False


def _manifest_is_intact(store: Path, record: Validation | None) -> bool:
    """A copy may lack it, since reading does not need it."""
    if not (path := store / MANIFEST_FILE).exists():
        return True
    if record and record.checksums:
        return not record.contradicts(path)
    with suppress(FeatshardError):
        Manifest(path).check(thoroughly=True)
        return True
    return False


def _verify_tar(folders: Sequence[Path], shard: int, identity: str) -> Finding:
    """A run that was killed while it published may have left the tar among the staged ones."""
    folder = next(
        (folder for folder in folders if _identity(tar_path(folder, shard)) == identity), folders[0]
    )
    try:
        tar = Tar(tar_path(folder, shard))
        reread(tar, tar.table())
    except FeatshardError as error:
        finding = Finding(0, str(error))
        with suppress(OSError):
            damage_mark(folder, shard).write_text(f"{error}\n")
            finding.marked = True
        return finding
    if tar.summary.identity != identity:  # intact, so a run decides by its digests whether to keep it
        return Finding(tar.size, f"{tar.path} is not the tar that was indexed; is a run unfinished?", True)
    return Finding(tar.size)


def _identity(path: Path) -> str | None:
    with suppress(FeatshardError):
        return Tar(path).summary.identity
    return None
