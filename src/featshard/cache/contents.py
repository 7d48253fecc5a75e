"""Checksums of the audio behind tars of featshard 0.1, which hold none.

A job takes them when it confirms such a tar. They are kept beside the stores, so the tar stays as it is.
Losing them costs another sample.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from featshard.format.staging import STATE_FOLDER
from featshard.format.tar import Table, Tar
from featshard.util.files import write_json

_FILE, _SUFFIX = "contents.sqlite", ".contents"


def contents_of(tar: Tar, table: Table, output: Path) -> list[int]:
    """Return a checksum of each entry's input; 0 where none was taken."""
    if table.contents:
        return table.contents
    for (value,) in _query(output, "SELECT value FROM contents WHERE identity = ?", tar.summary.identity):
        with suppress(msgspec.DecodeError):
            if len(found := msgspec.json.decode(value, type=list[int])) == len(table.entries):
                return found
    return [0] * len(table.entries)


def identities(output: Path) -> set[str]:
    return {identity for (identity,) in _query(output, "SELECT identity FROM contents")}


def note(run_folder: Path, tar: Tar, contents: Sequence[int]) -> None:
    write_json(run_folder / "notes" / f"{tar.summary.identity}{_SUFFIX}", contents, sync=False)


def gather_notes(output: Path, run_folders: Sequence[Path]) -> None:
    """Call it while holding the output's lock."""
    if notes := [path for folder in run_folders for path in folder.glob(f"notes/*{_SUFFIX}")]:
        with suppress(sqlite3.Error), closing(_connect(output, "rwc")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS contents (identity TEXT PRIMARY KEY, value BLOB)")
            rows = ((path.stem, path.read_bytes()) for path in notes)
            database.executemany("INSERT OR REPLACE INTO contents VALUES (?, ?)", rows)


def _query(output: Path, query: str, *values: str) -> list[Any]:
    with suppress(sqlite3.Error), closing(_connect(output, "ro")) as database:
        return database.execute(query, values).fetchall()
    return []


def _connect(output: Path, mode: str) -> sqlite3.Connection:
    path = (output / STATE_FOLDER / _FILE).absolute()
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}&nolock=1", uri=True)
