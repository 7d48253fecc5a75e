"""Where the files of a tar lie, so that they are read in place."""

import gzip
import posixpath
import re
import tarfile
import zlib
from pathlib import Path
from typing import IO, Any

import msgspec

from featshard.errors import FeatshardError
from featshard.sources.archives import limits
from featshard.sources.parsing.suffixes import media_stem

GZIP_MARK = b"\x1f\x8b"
_OTHER_COMPRESSION = {b"\xfd7zX": "xz", b"BZh": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
_SMALL_FILE = 1 << 20
_ALL_SMALL_FILES = 256 << 20
_LINK_HOPS = 8
_END = bytes(tarfile.BLOCKSIZE)
_PLAIN_HEADER = re.compile(
    rb"(?P<name>.{100}).{24}(?P<size>[0-7]{11})[ \0].{12}(?P<sum>[0-7]{6}).."
    rb"(?P<kind>[05x]).{100}ustar.{83}\0.{166}",
    re.DOTALL,
)
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n){1,3}")


class TarListing(msgspec.Struct):
    members: dict[str, tuple[int, int]] = {}  # the offset and size of each file, in the tar's order
    unreadable: list[str] = []  # links that lead out of the tar, and devices
    small_files: dict[str, bytes] = {}  # of a gzipped tar: transcripts, caught as they go by
    size: int = 0


def members(path: Path) -> dict[str, tuple[int, int]]:
    with path.open("rb") as file:
        if file.read(2) == GZIP_MARK:
            raise FeatshardError(f"{path} is compressed, so it cannot be read in place. Decompress it first.")
    return listing(path).members


def listing(path: Path, packed_size: int | None = None) -> TarListing:
    """List a tar. With `packed_size`, it is gzipped, and is inflated once."""
    with path.open("rb") as raw:
        start = raw.read(10)
        for mark, name in _OTHER_COMPRESSION.items():
            if start.startswith(mark) and (name != "bzip2" or start[4:] == b"1AY&SY"):
                raise FeatshardError(
                    f"{path} is compressed with {name}, so it cannot be read in place. Decompress it to one "
                    f".tar, as with `{name} -dk`; there is no need to unpack that."
                )
        if packed_size is None and (found := _of_plain_headers(raw)):
            limits.check_count(path, len(found.members))
            return found
        raw.seek(0)
        try:
            if packed_size is None:
                return _walk(path, _Watched(raw), keep_small=False)
            file = _Inflating(gzip.GzipFile(fileobj=raw), path, packed_size)
            found = _walk(path, file, keep_small=True)
            while file.read(1 << 20):  # gzip checks its CRC at the end
                pass
            return found
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError) as error:
            raise FeatshardError(f"{path} is truncated, or not a tar ({error}). Copy it again.") from None


def _of_plain_headers(file: IO[bytes]) -> TarListing | None:
    """List an intact tar of short names, several times faster than tarfile, which reads the rest."""
    found = TarListing()
    while len(found.members) <= limits.MAX_MEMBERS:
        file.seek(found.size)
        if (block := file.read(tarfile.BLOCKSIZE)) == _END:
            return found
        if not (header := _PLAIN_HEADER.fullmatch(block)):
            return None
        name, size, kind = header["name"].rstrip(b"\0"), int(header["size"], 8), header["kind"]
        total = sum(block.translate(None, b"\0")) - sum(block[148:156]) + 8 * ord(" ")
        if b"\0" in name or total != int(header["sum"], 8) or (kind == b"5" and size):
            return None
        start = found.size + tarfile.BLOCKSIZE
        found.size = start + size + -size % tarfile.BLOCKSIZE
        if kind == b"x" and not _ONLY_TIMES.fullmatch(file.read(min(size, 1000))):
            return None
        if kind == b"0":
            member = name.decode(errors="replace").removeprefix("./")
            if member in found.members:
                return None
            found.members[member] = (start, size)
    return None


def _walk(path: Path, file: Any, keep_small: bool) -> TarListing:
    found, links, room = TarListing(), {}, _ALL_SMALL_FILES if keep_small else -1
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            if name in found.members or member.issparse():
                cause = "is there twice" if name in found.members else "is a sparse file"
                raise FeatshardError(f"{path}: {name!r} {cause}. Unpack the tar, and give its folder.")
            found.members[name] = (member.offset_data, member.size)
            limits.check_count(path, len(found.members))
            if not member.isreg():
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(start, member.linkname))
            elif member.size <= min(room, _SMALL_FILE) and not media_stem(name):
                found.small_files[name] = file.read(member.size)
                room -= member.size
        found.size = tar.offset
    if file.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile takes a damaged header, or a cut, for the end
        raise tarfile.ReadError("its end is missing")
    for name, target in links.items():
        for _ in range(_LINK_HOPS):
            target = links.get(target, target)
        if target in found.members and target not in links:
            found.members[name] = found.members[target]
        else:
            del found.members[name]
            found.unreadable.append(name)
    return found


class _Watched:
    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.tell, self.last_read = file, file.tell, b""

    def read(self, size: int) -> bytes:
        if size > limits.MAX_TAR_HEADER:
            raise tarfile.ReadError(f"a header is longer than {limits.MAX_TAR_HEADER:,} bytes")
        self.last_read = self._file.read(size)
        return self.last_read

    def seek(self, offset: int) -> None:
        self._file.seek(offset)


class _Inflating(_Watched):
    def __init__(self, file: gzip.GzipFile, path: Path, packed_size: int) -> None:
        super().__init__(file)
        self._path, self._packed_size = path, packed_size

    def read(self, size: int) -> bytes:
        limits.check_archive(self._path, self.tell() + size, self._packed_size)
        return super().read(size)

    def seek(self, offset: int) -> None:
        limits.check_archive(self._path, offset, self._packed_size)
        while (left := offset - self.tell()) > 0 and self._file.read(min(left, 1 << 20)):
            pass  # gzip's own seek takes small steps
        super().seek(offset)
