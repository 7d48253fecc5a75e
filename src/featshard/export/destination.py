"""Where `push` writes: a folder on a disk, or behind a URL. A file appears there only when it is whole."""

import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from featshard.errors import FeatshardError
from featshard.format.address import Address, is_url
from featshard.format.fetch import File, LocalFile, LocalFolder
from featshard.format.remote import RemoteFile, RemoteFolder
from featshard.util.files import atomic, unique_name


class LocalDestination:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise FeatshardError(f"{path} is a file. Give a folder or a URL to push to.")
        self._folder = LocalFolder(path)
        self.path = self._folder.path

    def sizes(self) -> dict[str, int]:
        """Return the size of each file in the folder, and in the folders directly inside it."""
        paths = [*self.path.glob("*"), *self.path.glob("*/*")]
        return {str(path.relative_to(self.path)): path.stat().st_size for path in paths if path.is_file()}

    def open(self, name: str, size: int) -> File:
        return self._folder.open(name)

    def put(self, name: str, file: LocalFile) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with file.stable_path.open("rb") as source, atomic(self.path / name) as copy:
            shutil.copyfileobj(source, copy, 1 << 20)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):
                (self.path / name).parent.rmdir()


class RemoteDestination:
    def __init__(self, url: str) -> None:
        self._folder = RemoteFolder(Address(url, None))
        self.path = self._folder.path
        if url.startswith(("http://", "https://")):
            raise FeatshardError(
                f"{self.path} is plain HTTP, which cannot be written to. Push to the server's folder, or to "
                "s3://BUCKET/PATH with the server's address in AWS_ENDPOINT_URL."
            )

    def sizes(self) -> dict[str, int]:
        top = self._listed("")
        inner = {
            f"{folder}/{name}": about
            for folder in top
            if top[folder]["type"] == "directory"
            for name, about in self._listed(folder).items()
        }
        return {name: about["size"] for name, about in (top | inner).items() if about["type"] == "file"}

    def _listed(self, folder: str) -> dict[str, Any]:
        """fsspec's `find` would take a listing that fails for an empty folder."""

        def listed(client: Any, path: str) -> dict[str, Any]:
            client.invalidate_cache(path)
            entries = [
                each for each in client.ls(path, detail=True) if each["name"].strip("/") != path.strip("/")
            ]
            return {PurePosixPath(each["name"]).name: each for each in entries}

        try:
            return self._folder.request(folder, listed, "listed")
        except FileNotFoundError:
            return {}

    def open(self, name: str, size: int) -> File:
        return RemoteFile(self._folder, name, size)

    def put(self, name: str, file: LocalFile) -> None:
        def send(client: Any, path: str) -> None:
            if client.async_impl or client.protocol == "hf":  # an object appears only when it is whole
                client.put_file(str(file.stable_path), path)
                return
            folder = PurePosixPath(path).parent
            client.makedirs(str(folder), exist_ok=True)
            partial = str(unique_name(Path(folder), PurePosixPath(path).name))
            client.put_file(str(file.stable_path), partial)
            client.mv(partial, path)

        try:
            self._folder.request(name, send, "written")
        except FileNotFoundError:
            raise FeatshardError(
                f"{self.path} cannot be written: its bucket or repository does not exist. Create that first."
            ) from None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._folder.request(name, lambda client, path: client.rm(path), "deleted")


Destination = LocalDestination | RemoteDestination


def destination_at(url: str) -> Destination:
    url = url.removeprefix("file://")
    return RemoteDestination(url) if is_url(url) else LocalDestination(Path(url))
