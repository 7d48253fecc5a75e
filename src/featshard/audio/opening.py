"""Opens an item's encoded audio: a file, a part of an archive or table, or a command's output."""

import errno
import io
import os
import stat
import subprocess
import tempfile
from typing import BinaryIO

from featshard.audio import archives
from featshard.errors import ItemError
from featshard.items import NO_SUCH_FILE, Item, audio_path, respelled

_NO_FILE = "the audio path is a pipe or a device, not a file; save the audio as a file"


def open_audio(item: Item, root: str, for_header: bool = False) -> BinaryIO:
    if item.is_command:
        return _run(item.audio, root)
    file, origin = _open(audio_path(item, root)), item.origin
    if origin is None or not any(origin.place):
        return file
    if origin.cell is None:
        return archives.open_inside(file, origin, for_header)
    from featshard.audio import tables  # pyarrow takes 0.2 s to import

    found = tables.read_cell(file, origin, origin.cell)
    if isinstance(found, str):  # a row that names a file, among rows that hold theirs
        return _open(os.path.join(os.path.dirname(audio_path(item, root)), found))  # noqa: PTH118, PTH120
    return io.BytesIO(found)


def _open(path: str) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would otherwise wait for a writer
    except OSError as error:
        if error.errno == errno.ENXIO:  # a socket
            raise ItemError(_NO_FILE) from None
        if error.errno not in NO_SUCH_FILE:
            raise
        if other := respelled(path):
            return _open(other)
        raise ItemError("the audio file does not exist") from None
    try:
        if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
            raise ItemError("the audio path is a folder" if stat.S_ISDIR(mode) else _NO_FILE)
        file = io.FileIO(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    file.name = path
    return file


def _run(command: str, root: str) -> BinaryIO:
    """Only a source with `allow_commands: true` yields items that get here."""
    output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=root,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        output.close()
        said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
        raise ItemError(f"its command ended with status {done.returncode}: {said or 'no message'}")
    return output
