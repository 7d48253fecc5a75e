"""Opens an item's encoded audio: a file, a member of a tar, or a command's output."""

import io
import subprocess
import tempfile
from typing import BinaryIO

from featshard.errors import ItemError
from featshard.items import NO_SUCH_FILE, Item, audio_path, respelled


def open_audio(item: Item, root: str) -> BinaryIO:
    if item.is_command:
        return _run(item.audio, root)
    file = _open(audio_path(item, root))
    if not (item.origin and item.origin.member):
        return file
    with file:
        offset, size = item.origin.member
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        raise ItemError("the tar is truncated")
    return io.BytesIO(data)


def _open(path: str) -> BinaryIO:
    try:
        return open(path, "rb", buffering=0)  # noqa: PTH123
    except IsADirectoryError:
        raise ItemError("the audio path is a folder") from None
    except OSError as error:
        if error.errno not in NO_SUCH_FILE:
            raise
    if other := respelled(path):
        return _open(other)
    raise ItemError("the audio file does not exist")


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
