"""Keeps Triton's compiled kernels as one file. Its own cache has eight for each, in the home folder."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from featshard.extractors.neural import verdicts
from featshard.util.files import digest

_SETTING = "TRITON_CACHE_DIR"


@contextmanager
def kept_in(folder: Path | None) -> Iterator[None]:
    """Kernels that are first launched inside come from the archive, or are added to it."""
    if folder:
        _key_by_record()
    if folder is None or _SETTING in os.environ:
        yield
        return
    archive = folder / verdicts.KERNELS
    with TemporaryDirectory(
        prefix="featshard-kernels-", dir=_for_code(folder), ignore_cleanup_errors=True
    ) as name:
        cache = Path(name)
        _unpack(archive, cache)
        before = _files(cache)
        os.environ[_SETTING] = name
        try:
            yield
        finally:
            del os.environ[_SETTING]
        if _files(cache) != before:
            _unpack(archive, cache)  # another job may have added its own meanwhile
            _pack(cache, archive)


def _for_code(last: Path) -> Path:
    """Triton loads libraries from its cache, which a file system that is mounted `noexec` forbids."""
    for folder in map(Path, (gettempdir(), "/var/tmp", "/dev/shm")):
        if os.access(folder, os.W_OK | os.X_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    return last


def _key_by_record() -> None:
    """For its cache's keys, Triton hashes its library of 500 MB in each process. Its RECORD has that hash."""
    with suppress(ImportError):  # which also covers a Triton that came under another name
        from triton.runtime import cache

        if hasattr(cache, "triton_key") and (record := metadata.distribution("triton").read_text("RECORD")):
            key = digest([line for line in record.splitlines() if line.startswith("triton/")])
            cache.triton_key = lambda: key


def _files(cache: Path) -> list[Path]:
    return sorted(path for path in cache.glob("*/*") if path.is_file())


def _unpack(archive: Path, cache: Path) -> None:
    """An archive that is absent or damaged only costs the time to compile."""
    with suppress(OSError, zipfile.BadZipFile, zlib.error):
        if archive.stat().st_uid != os.getuid():  # it holds code, so only its maker runs it
            return
        with zipfile.ZipFile(archive) as packed:
            if packed.testzip() is None:
                packed.extractall(cache, [name for name in packed.namelist() if not (cache / name).exists()])
    for group in cache.glob("*/__grp__*"):  # these list a kernel's files by their absolute paths
        names = json.loads(group.read_bytes())["child_paths"]
        group.write_text(json.dumps({"child_paths": {name: str(group.with_name(name)) for name in names}}))


def _pack(cache: Path, archive: Path) -> None:
    data = BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for path in _files(cache):
            packed.write(path, path.relative_to(cache))
    verdicts.write(archive, data.getvalue())
