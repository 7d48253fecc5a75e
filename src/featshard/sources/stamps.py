"""Takes the sizes and times of many audio files at once."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from featshard.items import Stamp, stamp_key, stamp_of

LARGE_FILE = 500_000  # bytes; ten minutes of speech take more in any format
_SLOW_STAT = 100e-6  # seconds; above this the disk is remote, and threads hide its latency


def stamp_keys(names: Sequence[str], root: str, large: dict[str, int]) -> dict[str, int]:
    """A missing file has the key 0. `large` gets the sizes of large files."""
    unique, prefix = list(dict.fromkeys(names)), os.path.join(root, "")  # noqa: PTH118
    paths = [name if name.startswith("/") else prefix + name for name in unique]
    tried, started = max(4, len(paths) // 128), time.perf_counter()
    found: list[Stamp] = [stamp_of(path) for path in paths[:tried]]
    if time.perf_counter() - started > tried * _SLOW_STAT:
        with ThreadPoolExecutor(16) as pool:
            found += pool.map(stamp_of, paths[tried:])
    else:
        found += map(stamp_of, paths[tried:])
    large |= {n: s[0] for n, s in zip(unique, found, strict=True) if s and s[0] > LARGE_FILE}
    return dict(zip(unique, map(stamp_key, found), strict=True))
