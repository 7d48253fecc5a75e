"""What the formats share: a folder that is filled only on success, shards, tar members and names."""

import io
import itertools
import math
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from featshard.errors import FeatshardError
from featshard.format.reader import StoredItem, StoreReader
from featshard.store import Store, reader_of

_ITEMS_PER_REPORT = 100_000


@contextmanager
def staged(out: Path, pattern: str, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to write in. On success its files replace those of `out` that match `pattern`."""
    out.mkdir(parents=True, exist_ok=True)
    earlier = sorted(path for path in out.iterdir() if re.fullmatch(pattern, path.name))
    if earlier and not overwrite:
        raise FeatshardError(f"{earlier[0]} exists. Choose another folder, or pass --overwrite.")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        yield Path(scratch)
        for path in earlier:  # a reader would take a longer export's last shards for this one's
            (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)
        for path in sorted(Path(scratch).iterdir()):
            path.replace(out / path.name)


def shards(store: Store) -> Iterator[Iterator[StoredItem]]:
    """Yield the items of each shard, and report progress on a large store."""
    reader = reader_of(store)
    for first, end in itertools.pairwise([0, *reader.shard_ends]):
        yield map(reader.at, range(first, end))
        report_progress(reader, first, end)


def report_progress(reader: StoreReader, before: int, done: int) -> None:
    if before // _ITEMS_PER_REPORT < done // _ITEMS_PER_REPORT:
        print(f"{done:,} of {len(reader):,} items exported", file=sys.stderr)


def add_member(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))


def name_of(item_id: str) -> str:
    """Return an id as one part of a path. `urllib.parse.unquote` gives the id back."""
    return re.sub(r"[%/\\\x00-\x1f\x7f]|^\.", lambda match: f"%{ord(match[0]):02X}", item_id)


def token_lines(tokens: np.ndarray) -> list[str]:
    """Return an item's tokens as text: one line for each codebook."""
    tokens = np.atleast_1d(tokens)
    codebooks = tokens.reshape(len(tokens), math.prod(tokens.shape[1:])).T
    return [" ".join(map(str, codebook)) for codebook in codebooks.tolist()]
