"""One zip or tar: its folders, and where each of its files lies."""

import io
import unicodedata
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from featshard.audio.archives import open_inside
from featshard.errors import FeatshardError, ItemError
from featshard.items import Origin, ZipEntry
from featshard.sources.archives import tars, zips
from featshard.sources.archives.gzip_indexes import GzipIndexes
from featshard.sources.report import Report
from featshard.util.files import OpenFile

_ON_THE_DISK = Origin()


class Archive:
    def __init__(self, path: Path, report: Report, outer: "tuple[Archive, str] | None") -> None:
        """`outer` is the archive that holds this one, with its name there."""
        self.path = str(path)
        self.file: str = outer[0].file if outer else self.path  # on the disk
        self._origin = outer[0].origin(outer[1]) if outer else Origin()
        self._small_files: dict[str, bytes] = {}
        self.members: Mapping[str, tuple[int, int] | ZipEntry]
        with path.open("rb") as file:
            start = file.read(4)
        self.is_zip = start in (b"PK\3\4", b"PK\5\6") or path.suffix.lower() == ".zip"
        is_gzipped = start.startswith(tars.GZIP_MARK)
        if outer and (self.is_zip or is_gzipped):
            raise FeatshardError(
                f"{path} is compressed within an archive. Unpack {self.file}, and give its folder."
            )
        if self.is_zip:
            self.members, unreadable = zips.entries(path, report.encoding)
        else:
            listing = report.shared(GzipIndexes).listing(path) if is_gzipped else tars.listing(path)
            self.members, unreadable, self._small_files = (
                listing.members,
                listing.unreadable,
                listing.small_files,
            )
            self._origin = Origin(gzipped=True) if is_gzipped else self._origin
        for name in unreadable:
            report.left_out.add(f"{path}/{name}: it is a link or a device, and no file of the archive")

    @property
    def is_gzipped(self) -> bool:
        return self._origin.gzipped

    @cached_property
    def folders(self) -> dict[str, dict[str, bool]]:
        """For each folder, its entries, and whether each is a folder. The top is ""."""
        found: dict[str, dict[str, bool]] = {"": {}}
        for name in self._plain_names:
            is_folder = False
            while name:
                name, _, last = name.rpartition("/")
                is_known = name in found
                found.setdefault(name, {})[last] = is_folder
                name, is_folder = "" if is_known else name, True
        return found

    @cached_property
    def _plain_names(self) -> dict[str, str]:
        """Each member by the name that it would be unpacked to, which has no `..` and no leading `/`."""
        return {
            _plain(name) if name[:1] in "./" or "/." in name or "//" in name else name: name
            for name in self.members
        }

    def find(self, name: str) -> str | None:
        """Return the member that a path means, in either Unicode form, and with `/` for `\\`."""
        if name in self.members:
            return name
        forms = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
        return self._plain_names.get(name) or next(filter(None, map(self._plain_names.get, forms)), None)

    def origin(self, member: str) -> Origin:
        where = self.members[member]
        if isinstance(where, ZipEntry):
            return Origin(zipped=where)
        start = self._origin.member[0] if self._origin.member else 0
        return structs.replace(self._origin, member=(start + where[0], where[1]))

    def sizes(self, member: str) -> tuple[int, int]:
        """Return a member's size, and at most what it takes on the disk."""
        where = self.members[member]
        if isinstance(where, ZipEntry):
            return where.size, where.packed_size
        return where[1], self._file_size

    @cached_property
    def _file_size(self) -> int:
        return Path(self.file).stat().st_size

    @cached_property
    def _open_file(self) -> OpenFile:
        return OpenFile(Path(self.file))

    def read(self, member: str) -> bytes:
        """Return a small member, with none of the cost of opening a file."""
        where = self.members[member]
        if isinstance(where, tuple) and self._origin == _ON_THE_DISK:
            return self._open_file.read(*where)
        with self.open(member) as file:
            return file.read()

    def open(self, member: str) -> BinaryIO:
        if member in self._small_files:
            return io.BytesIO(self._small_files[member])
        try:
            return open_inside(open(self.file, "rb", buffering=0), self.origin(member))  # noqa: PTH123
        except ItemError as error:
            raise FeatshardError(f"{self.path}/{member}: {error}.") from None


def _plain(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
