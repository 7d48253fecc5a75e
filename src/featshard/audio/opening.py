"""Opens an item's encoded audio: a file, a member of a tar, or a command's output."""

import io
import subprocess
import tempfile
from typing import BinaryIO

from featshard.errors import ItemError
from featshard.items import Item, audio_path


def is_command(item: Item) -> bool:
    return item.origin is not None and item.origin.command_files is not None


def open_audio(item: Item, root: str) -> BinaryIO:
    if is_command(item):
        return _run(item.audio, root)
    try:
        file = open(audio_path(item, root), "rb", buffering=0)  # noqa: PTH123, SIM115
    except (FileNotFoundError, NotADirectoryError):
        raise ItemError("the audio file does not exist") from None
    except IsADirectoryError:
        raise ItemError("the audio path is a folder") from None
    if not (item.origin and item.origin.member):
        return file
    with file:
        offset, size = item.origin.member
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        raise ItemError("the tar is truncated")
    return io.BytesIO(data)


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
