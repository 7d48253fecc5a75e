"""Removes what ended runs of one output have left: file quotas count everything.

Call these only while holding the output's lock.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from featshard.cache.history import run_folders
from featshard.format import commit, staging
from featshard.util.files import digest


def run_prefix(output: Path) -> str:
    """Return what the ids of this output's runs start with."""
    return f"r{digest(str(output.resolve()))[:8]}x"


def new_run_id(output: Path) -> str:
    return run_prefix(output) + os.urandom(3).hex()


def remove_partials(output: Path) -> None:
    """Remove unfinished files. Jobs of a dead run that still write there can then publish nothing."""
    for store in output.glob("[!.]*/"):
        homes = list(store.glob("[!.]*/"))
        for parent in (store, *homes):
            for scratch in parent.glob(".partial-r*/"):
                _remove_at_once(scratch)
        commit.roll_forward(store)
        for staged in store.glob(f"[!.]*/{staging.NEXT}*/"):
            with suppress(OSError):
                staged.rmdir()  # only if it is empty
    for partial in (output / staging.STATE_FOLDER).glob("*.partial"):
        partial.unlink()


def remove_runs(output: Path) -> None:
    for folder in run_folders(output):
        _remove_at_once(folder)


def _remove_at_once(folder: Path) -> None:
    doomed = folder.with_name(f"{folder.name}-{os.urandom(2).hex()}")
    with suppress(FileNotFoundError):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
