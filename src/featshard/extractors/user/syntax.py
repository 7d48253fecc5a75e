"""Reads a user's Python files without running them: what each means, and which own files it imports."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from featshard.util.files import digest, file_digest

_INSTALLED = {"site-packages", "dist-packages"}
_BY_NAME = {"import_module", "__import__"}
_DYNAMIC = _BY_NAME | {"spec_from_file_location", "SourceFileLoader", "run_path", "run_module", "exec"}
_NEVER_TRUE = {"TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"}


class Source(NamedTuple):
    imports: list[tuple[int, str]]  # the number of leading dots, and the dotted name
    strings: list[str]
    is_dynamic: bool  # it may import files whose names it works out
    sets_path: bool  # it may add folders to `sys.path`


def import_root(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def home_of(main: Path) -> Path:
    """Return the folder of a class's own files. Of an installed class, that is its package alone."""
    root = import_root(main)
    return root / main.relative_to(root).parts[0] if root.name in _INSTALLED else root


def is_library(path: Path) -> bool:
    """Say whether a file is installed, or is part of Python or of featshard."""
    return not _INSTALLED.isdisjoint(path.parts) or str(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), Path(__file__).parents[2])
    return tuple(f"{form}/" for folder in folders for form in (folder, os.path.realpath(folder)))


def syntax_digest(path: Path) -> str:
    """Return a digest in which comments, docstrings and layout do not count. Other files count by bytes."""
    return (path.suffix == ".py" and _digest_of(path.read_bytes())) or file_digest(path)


@lru_cache(4096)
def _digest_of(source: bytes) -> str | None:
    try:
        return None if b"__doc__" in source else digest(_plain(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _plain(node: object) -> object:
    """Return a syntax tree as lists. Unlike `ast.dump`, it leaves out the empty fields of newer Pythons."""
    if isinstance(node, list):
        return [_plain(part) for part in node if not _is_docstring(part)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [(name, _plain(value)) for name, value in ast.iter_fields(node) if value is not None]
    return [type(node).__name__, [field for field in fields if field[1] != []]]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def source_of(path: Path) -> Source:
    return _parsed(path.read_bytes() if path.suffix == ".py" else b"")


@lru_cache(4096)
def _parsed(source: bytes) -> Source:
    imports: list[tuple[int, str]] = []
    strings, names = [], set()
    try:
        waiting: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):
        waiting = []
    for node in waiting:
        match node:
            case ast.If() if ast.unparse(node.test) in _NEVER_TRUE:
                waiting += node.orelse
                continue
            case ast.Import():
                imports += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom():
                imports += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [ast.Constant(str(name)), *_]):
                imports += [(len(name) - len(name.lstrip(".")), name)] if called in _BY_NAME else []
            case ast.Constant(str(text)):
                strings.append(text)
            case ast.Name(name) | ast.Attribute(attr=name):
                names.add(name)
        waiting += [child for child in ast.iter_child_nodes(node) if not _is_docstring(child)]
    return Source(imports, strings, bool(names & _DYNAMIC), {"sys", "path"} <= names)


def imported_files(starts: Iterable[Path], folders: Sequence[Path], home: Path) -> set[Path]:
    """Return `starts`, and each own file in `folders` that their imports lead to, within functions too."""
    found, waiting = set(), list(starts)
    for path in waiting:
        if path in found or (is_library(path) and not path.is_relative_to(home)):
            continue
        found.add(path)
        if (package := path.parents[path.name == "__init__.py"] / "__init__.py").exists():
            waiting.append(package)
        for level, name in source_of(path).imports:
            parts = [part for part in name.split(".") if part]
            if level:
                waiting += _files_along(parts, path.parents[min(level, len(path.parents)) - 1])
            elif parts and parts[0] not in sys.stdlib_module_names:
                waiting += next(filter(None, (list(_files_along(parts, one)) for one in folders)), [])
    return found


def guessed_files(code: Iterable[Path], strings: Iterable[str], root: Path) -> set[Path]:
    """Return the files that code with computed imports may mean, going by the words in its strings."""
    sources = {path: found for path in code if (found := source_of(path)).is_dynamic or found.sets_path}
    texts = [*strings, *(text for source in sources.values() for text in source.strings)]
    words = {word for text in texts if " " not in text for word in re.findall(r"\w+", text)}
    stems = {name.partition(".")[0] for one in sources.values() if one.sets_path for _, name in one.imports}
    stems |= words if any(source.is_dynamic for source in sources.values()) else set()
    files, folders = [], list({root, *(path.parent for path in sources)}) if sources else []
    for folder in folders:
        with suppress(OSError):
            for name in os.listdir(folder):  # noqa: PTH208 - it may hold a corpus
                if name.endswith(".py") and name[:-3] in stems:
                    files.append(folder / name)
                elif (name in words or name in stems) and not (folder / name).is_symlink():
                    folders.append(folder / name)
                    files += (folder / name).glob("__init__.py") if name in stems else ()
    return imported_files(files, [root, *{path.parent for path in files}], root)


def _files_along(parts: Sequence[str], folder: Path) -> Iterator[Path]:
    """Yield the files that importing a dotted name runs. Its last part may be no module."""
    for part in parts:
        files = [f"{part}/__init__.py", *(part + suffix for suffix in (*EXTENSION_SUFFIXES, ".py"))]
        yield from [folder / name for name in files if os.path.isfile(folder / name)][:1]  # noqa: PTH113
        folder /= part
