"""What compressed input may inflate to. Real corpora stay far below; a bomb or a runaway script does not."""

from pathlib import Path

from featshard.errors import FeatshardError
from featshard.util import units

MAX_RATIO = 200
FREE_TEXT = 1 << 20  # bytes that any manifest may have, whatever its ratio
FREE_ARCHIVE = 256 << 20  # and any archive: digital silence shrinks a thousandfold
MAX_MEMBERS = 20_000_000
MAX_TAR_HEADER = 16 << 20


def check_text(path: Path, size: int, packed_size: int) -> None:
    if size > FREE_TEXT + MAX_RATIO * packed_size:
        raise FeatshardError(
            f"{path} inflates to over {MAX_RATIO} times its size, as only blank or repeated lines do. "
            "If that is meant, decompress it first."
        )


def check_archive(path: Path, size: int, packed_size: int) -> None:
    if size > FREE_ARCHIVE + MAX_RATIO * packed_size:
        raise FeatshardError(
            f"{path} would inflate to {units.size(size)} or more, over the limit of {MAX_RATIO} times its "
            "size and 256 MiB. If that is meant, unpack it, and give its folder."
        )


def check_count(path: Path, count: int) -> None:
    if count > MAX_MEMBERS:
        raise FeatshardError(f"{path} holds over {MAX_MEMBERS:,} files, the limit. Split it into several.")
