"""Imports librosa's pYIN so that many jobs can do it at once.

The first import compiles for a minute, into Numba's cache. If two processes write that cache together,
every later call ends in a segmentation fault (https://github.com/numba/numba/issues/10128).
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from featshard.util.extras import optional
from featshard.util.files import digest


def import_pyin() -> Callable[..., Any]:
    librosa = optional("librosa", "pitch", "`pitch` with `method: pyin`")  # it loads its parts when used
    import numba
    from llvmlite.binding import get_host_cpu_features
    from platformdirs import user_cache_path

    installed = Path(librosa.__file__).stat().st_mtime_ns
    cache = (librosa.__file__, installed, numba.__version__, numba.config.CACHE_DIR)
    name = digest(repr(cache), get_host_cpu_features().flatten())
    with alone_until_done_once(user_cache_path("featshard") / f"librosa-{name}.lock"):
        pyin: Callable[..., Any] = librosa.pyin
    return pyin


@contextmanager
def alone_until_done_once(lock: Path) -> Iterator[None]:
    """Let in one process at a time until one has come through, and from then on all."""
    with ExitStack() as held:
        first = None
        with suppress(OSError):  # a home folder may be read-only, or have no locks
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(lock.open("ab", buffering=0))
            fcntl.lockf(file, fcntl.LOCK_EX)
            first = None if file.seek(0, 2) else file
        if not first:
            held.close()
        yield
        with suppress(OSError):
            if first:
                first.write(b"done\n")
