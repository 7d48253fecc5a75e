"""Where a tar lies before it is published and after it is replaced. No tar is ever overwritten.

OUTPUT/SOURCE/FEATURE/.next-RECIPE/000000.tar   validated, and waiting for the rest of the new store
OUTPUT/SOURCE/FEATURE/000000.tar                its public path
OUTPUT/.featshard/kept/RECIPE/IDENTITY.tar      replaced, and kept for its arrays
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from featshard.errors import ShardError
from featshard.format.tar import Summary, Tar, damage_mark, empty_path, shard_files, tar_path

STATE_FOLDER = ".featshard"
NEXT = ".next-"


def staged_folder(home: Path, recipe: str) -> Path:
    return home / f"{NEXT}{recipe}"


def kept_folder(output: Path) -> Path:
    return output / STATE_FOLDER / "kept"


def kept_path(output: Path, recipe: str, identity: str) -> Path:
    return kept_folder(output) / recipe / f"{identity}.tar"


def other_places(public: Path, recipe: str, identity: str) -> list[Path]:
    """Return where a tar may be if its public path has none or another.

    They are in the order in which a tar moves, so one that moves during the search is still met.
    """
    store = public.parents[1]
    outputs = dict.fromkeys([store.parent, store.resolve().parent])  # the store may be opened by a link
    staged = staged_folder(public.parent, recipe) / public.name
    return [staged, public, *(kept_path(output, recipe, identity) for output in outputs)]


def first_summary(folder: Path) -> Summary | None:
    """Return the summary of one of a folder's tars, which all have one recipe."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
        for entry in found:
            with suppress(ShardError):
                if entry.name.endswith((".tar", ".skipped")) and entry.is_file():
                    return Tar(Path(entry.path)).summary
    return None


def folder_to_write(home: Path, recipe: str, is_published: bool) -> Path:
    """Return the feature's own folder, unless readers or tars of another recipe use it."""
    staged = staged_folder(home, recipe)
    if is_published or staged.is_dir():
        return staged
    present = first_summary(home)
    return staged if present and present.digests.recipe != recipe else home


def put_in_place(new: Path, summary: Summary, folder: Path, shard: int, output: Path) -> None:
    """Rename a tar to its place. The one that was there is kept, and the path is never empty meanwhile."""
    final, other = tar_path(folder, shard), empty_path(folder, shard)
    if not summary.items:
        final, other = other, final
    new.stat()  # a job of a dead run stops here
    kept = _keep(final, output, unless=summary.identity)
    new.replace(final)
    if kept:
        os.utime(kept)  # its days count from now
    retire(other, output)
    damage_mark(folder, shard).unlink(missing_ok=True)


def retire(path: Path, output: Path) -> None:
    """Take a shard's file out of its folder. An intact tar is kept."""
    kept = _keep(path, output)
    path.unlink(missing_ok=True)
    if kept:
        os.utime(kept)


def retire_folder(folder: Path, output: Path) -> None:
    for _, path in reversed(shard_files(folder)):  # a tar before its mark
        retire(path, output)
    with suppress(OSError):
        folder.rmdir()


def _keep(path: Path, output: Path, unless: str = "") -> Path | None:
    if path.suffix != ".tar" or path.with_suffix(".damaged").exists():
        return None
    try:
        summary = Tar(path).summary
    except ShardError:
        return None
    if summary.identity == unless:
        return None
    kept = kept_path(output, summary.digests.recipe, summary.identity)
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.with_suffix(".damaged").unlink(missing_ok=True)
    kept.unlink(missing_ok=True)
    try:
        os.link(path, kept)
    except OSError:  # another disk, or one without hard links
        shutil.move(path, kept)
    return kept
