"""All that a run does differently for an output of an earlier release. See docs/upgrading.md.

The tars of featshard 0.1 name neither the root of their audio nor the checksums of its samples, and the
recipes of 0.1 and 0.2 cover less of a user's class. What is lacking is found out here and kept beside the
stores, so the tars stay as they are, and the rest of the code meets one kind of tar.
"""

import fcntl
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from featshard.cache.item_audio import ItemAudio
from featshard.errors import FeatshardError
from featshard.extractors.user import dependencies, observed
from featshard.features.feature import Feature
from featshard.format.staging import STATE_FOLDER
from featshard.format.tar import Entry, Table, Tar, root_digest, shard_files
from featshard.items import Item, audio_files, files_stamp
from featshard.util.files import write_json

_CONTENTS_FILE, _SUFFIX = "contents.sqlite", ".contents"
_SAMPLE = 2  # items of a tar that are computed again
# Another card or library gives other last bits. Other audio gives differences near 1.
_TOLERANCE, _MODEL_TOLERANCE = 1e-3, 2e-2
Recompute = Callable[[Sequence[Item]], Sequence[np.ndarray | None]]
Each = Callable[..., Iterable[Any]]  # `map`, or that of a pool


def adopt_recipes(
    features: Iterable[Feature],
    stored: Collection[str],
    aliases: dict[str, str],
    classes: observed.Observations,
) -> bool:
    """Let classes as they are now stand for the arrays that a release stored. Say whether any did.

    A released recipe is adopted once. It would also match after an edit of a file that it never covered.
    """
    count = len(aliases)
    for feature in features:
        if feature.recipe in stored or feature.also or not (found := feature.dependencies):
            continue
        taken = {name for recipe, name in aliases.items() if recipe not in feature.released_recipes}
        names = (aliases.get(recipe, recipe) for recipe in feature.released_recipes)
        if name := next((name for name in names if name in stored and name not in taken), None):
            aliases[feature.recipe] = name
            # No job has seen which files it imports by a computed name.
            guessed = dependencies.digests_of(map(Path, found.guessed), Path(found.root))
            observed.add_all(classes, {found.key: observed.Observed({found.fingerprint: guessed})})
            observed.add_all(classes, {found.key: found.observed})
    return len(aliases) > count


def root_of(tar: Tar, known_roots: Mapping[str, str], otherwise: str) -> str:
    """Return the digest of the folder that a tar's audio was read from."""
    return tar.summary.digests.root or known_roots.get(tar.summary.identity, otherwise)


def record_root(tar: Tar, known_roots: dict[str, str], root_in_manifest: str) -> None:
    """Call it before the store gets a new manifest, which was the only place that named the root."""
    if not tar.summary.digests.root:
        known_roots.setdefault(tar.summary.identity, root_in_manifest)


def contents_of(tar: Tar, table: Table, output: Path) -> list[int]:
    """Return a checksum of each entry's input; 0 where none is known."""
    if table.contents:
        return table.contents
    identity = tar.summary.identity
    values = [value for (value,) in _query(output, "SELECT value FROM contents WHERE identity = ?", identity)]
    with suppress(FileNotFoundError):
        values.append(_new_contents(output, identity).read_bytes())
    for value in values:
        with suppress(msgspec.DecodeError):
            if len(found := msgspec.json.decode(value, type=list[int])) == len(table.entries):
                return found
    return [0] * len(table.entries)


def moved_without_contents(
    tar: Tar, made_under: str, feature: Feature, items: Sequence[Item], root: str, output: Path, stamps: bool
) -> list[tuple[Item, Entry]]:
    """Return the items whose audio has moved, and whose array only `adopt` can tell from a stale one.

    With `stamps`, a corpus in which no file has kept its time counts as moved.
    """
    if tar.summary.digests.root or not feature.reads_audio:
        return []
    table = tar.table()
    entries = {} if any(contents_of(tar, table, output)) else {entry.key: entry for entry in table.entries}
    pairs = [(item, entry) for item in items if (entry := entries.get(feature.key(item)))]
    has_moved = made_under != root_digest(root) or (
        stamps and all(entry.stamp != files_stamp(audio_files(item), root) for item, entry in pairs)
    )
    return pairs if has_moved else []


def adopt(
    tar: Tar,
    moved: Sequence[tuple[Item, Entry]],
    feature: Feature,
    root: str,
    output: Path,
    recompute: Recompute,
    each: Each,
) -> None:
    """Record the checksums of the moved audio, if a sample of the tar's arrays comes out the same again."""
    count = min(_SAMPLE, 1 + len(moved) // 32)
    sample = [moved[len(moved) * (2 * place + 1) // (2 * count)] for place in range(count)]
    fresh = recompute([item for item, _ in sample])
    if not all(_agree(feature, new, tar, entry) for new, (_, entry) in zip(fresh, sample, strict=True)):
        return

    def content(item: Item, entry: Entry) -> tuple[int, int]:
        audio = ItemAudio(item, root)
        with suppress(FeatshardError, OSError):  # the job that computes the item says why
            found = audio.content(feature)
            if entry.duration == audio.duration() and entry.levels in (None, audio.levels(feature)):
                return entry.key, found
        return entry.key, 0

    by_key = dict(each(content, *zip(*moved, strict=True)))
    contents = [by_key.get(entry.key, 0) for entry in tar.table().entries]
    write_json(_new_contents(output, tar.summary.identity), contents, sync=False)


def _agree(feature: Feature, now: np.ndarray | None, tar: Tar, entry: Entry) -> bool:
    storage = feature.convertible.get(tar.summary.digests.recipe, feature.storage)
    try:
        before = feature.encoding_of(storage).parse(tar.member(entry), np.dtype(storage.dtype))
    except FeatshardError:
        return False
    if now is None or now.shape != before.shape:
        return False
    tolerance = _MODEL_TOLERANCE if feature.model else _TOLERANCE
    if now.dtype.kind != "f":
        return bool(np.count_nonzero(now != before) <= tolerance * now.size)
    exact = before.astype(np.float64)
    return bool(np.linalg.norm(now - exact) <= tolerance * np.linalg.norm(exact))


def finish_interrupted_work(output: Path) -> None:
    """Put the checksums that jobs have found into one file, and publish what 0.1 was killed in publishing.

    Call it while holding the output's lock.
    """
    if paths := list((output / STATE_FOLDER).glob(f"*{_SUFFIX}")):
        with suppress(sqlite3.Error), closing(_connect(output, "rwc")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS contents (identity TEXT PRIMARY KEY, value BLOB)")
            rows = ((path.stem, path.read_bytes()) for path in paths)
            database.executemany("INSERT OR REPLACE INTO contents VALUES (?, ?)", rows)
        for path in paths:
            path.unlink()
    for ready in output.glob("[!.]*/[!.]*/.featshard-ready/"):
        for _, path in shard_files(ready):
            path.replace(ready.parent / path.name)
        shutil.rmtree(ready)


def is_locked_by_0_1(descriptor: int) -> bool:
    """0.1 locks with `flock`. To keep such a lock would block our own on NFS, so this only looks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _new_contents(output: Path, identity: str) -> Path:
    return output / STATE_FOLDER / f"{identity}{_SUFFIX}"


def _query(output: Path, query: str, *values: str) -> list[Any]:
    with suppress(sqlite3.Error), closing(_connect(output, "ro")) as database:
        return database.execute(query, values).fetchall()
    return []


def _connect(output: Path, mode: str) -> sqlite3.Connection:
    path = (output / STATE_FOLDER / _CONTENTS_FILE).absolute()
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}&nolock=1", uri=True)
