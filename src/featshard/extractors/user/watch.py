"""Sees what a user's code does while it runs: which own files it imports, and which files it writes.

Python's audit events show both, however the code goes about it.
"""

import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from featshard.extractors.user import syntax
from featshard.util.files import file_digest

_WRITING = os.O_APPEND | os.O_TRUNC | os.O_CREAT
_running: list["Watch"] = []
# The own files that have run in this process, each with a digest of its bytes then, by the class's file.
imported: dict[Path, dict[Path, str]] = {}


class Watch:
    """Enter it round each call of a class's code."""

    def __init__(self, main: Path) -> None:
        self.home, self.imported = syntax.home_of(main), imported.setdefault(main, {})
        self.written: set[str] = set()  # real paths
        self.appended: set[str] = set()
        self.threads: list[int] = []
        _install()

    def __enter__(self) -> None:
        self.threads.append(threading.get_ident())
        _running.append(self)

    def __exit__(self, *error: object) -> None:
        _running.remove(self)
        self.threads.remove(threading.get_ident())

    def is_own(self, path: Path) -> bool:
        """Libraries generate and download modules into `~/.cache`."""
        if path.is_relative_to(self.home):
            return self.home.is_relative_to(syntax.import_root(path)) or not syntax.is_library(path)
        return not (syntax.is_library(path) or ".cache" in path.parts)


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _running or event not in ("exec", "open", "os.rename"):
        return
    target = getattr(arguments[0], "co_filename", None) if event == "exec" else arguments[event != "open"]
    if not isinstance(target, str | bytes | os.PathLike):
        return
    path = Path(os.path.abspath(os.fsdecode(target)))  # noqa: PTH100 - it also folds `..`
    # A thread that no call was made on may be one that the class has started.
    calling = [watch for watch in _running if threading.get_ident() in watch.threads]
    watches = calling or list(_running)
    if event == "exec":
        _note_import(path, [watch for watch in watches if watch.is_own(path)])
    elif path.parent.name == "__pycache__" and ".pyc" in path.suffixes:
        # Bytecode is trusted by size and whole seconds, so it can differ from the source. Python goes on
        # without it after this error.
        if event == "open" and any(watch.is_own(path) for watch in watches):
            raise PermissionError(f"{path} is not used")
    elif event == "os.rename" or arguments[2] & _WRITING:
        for watch in watches:
            watch.written.add(real := os.path.realpath(path))
            if event == "open" and arguments[2] & os.O_APPEND:
                watch.appended.add(real)
    elif path.suffix == ".py":  # for `exec`, which names no file
        _note_import(
            path,
            [w for w in calling if path.is_relative_to(w.home) and path not in w.imported and w.is_own(path)],
        )


def _note_import(path: Path, watches: list[Watch]) -> None:
    for watch in watches:
        if os.path.realpath(path) not in watch.written and os.path.isfile(path):  # noqa: PTH113
            watch.imported[path] = ""  # or reading it here would be noted in turn
            watch.imported[path] = file_digest(path)
