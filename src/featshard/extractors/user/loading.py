"""Finds and imports the class that `module:Class` names, as its files are now."""

import importlib
import importlib.util
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from featshard.errors import FeatshardError
from featshard.extractors.user import syntax, watch
from featshard.util.files import file_digest

_added: list[str] = []  # to `sys.path`
_preferred: list[Path] = []  # the root of the class that ran last


class Loaded(NamedTuple):
    kind: type
    module: ModuleType
    file: Path


def locate(target: str, folder: Path) -> str:
    """Return `target` with its file's full path, if that is in the working folder or in `folder`."""
    module, _, name = target.rpartition(":")
    stem = module.replace(".", "/")
    for relative in [module] if module.endswith(".py") else [f"{stem}.py", f"{stem}/__init__.py"]:
        for base in (Path.cwd(), folder):
            if (base / relative).is_file():
                return f"{base / relative}:{name}"
    return target


def load_class(target: str) -> Loaded:
    where, _, name = target.rpartition(":")
    try:
        _forget_if_edited()
        is_file = where.endswith(".py")
        origin = where if is_file else getattr(importlib.util.find_spec(where), "origin", None)
        file = Path(os.path.abspath(origin or where))  # noqa: PTH100 - it also folds `..`
        with watch.Watch(file) if origin else nullcontext():
            module = _import_file(file) if is_file else importlib.import_module(where)
    except Exception as error:
        raise FeatshardError(
            f"{where} cannot be imported ({type(error).__name__}: {error}). "
            "Correct it, put it beside the config, or install it."
        ) from None
    found = getattr(module, name, None)
    if not isinstance(found, type) or not any("__call__" in vars(base) for base in found.__mro__):
        raise FeatshardError(f"{where} has no class {name!r} with a `__call__` method.")
    return Loaded(found, module, file)


def module_name(file: Path) -> str:
    parts = file.relative_to(syntax.import_root(file)).parts
    return ".".join([*parts[:-1], file.name.partition(".")[0]]).removesuffix(".__init__")


def prefer(root: Path) -> None:
    """Let imports find the files in `root` before those of other classes, which may have the same names."""
    if _preferred == [root] or syntax.is_library(root):
        return
    _preferred[:] = [root]
    if str(root) in _added or str(root) not in sys.path:
        _added[:] = [*(other for other in _added if other != str(root)), str(root)]
        sys.path[:] = [*(other for other in sys.path if other not in _added), *reversed(_added)]
    for name, path in _own_modules().items():
        top = name.partition(".")[0]
        is_here = path.is_relative_to(root / top) or path == root / f"{top}.py"
        if not is_here and ((root / f"{top}.py").exists() or (root / top / "__init__.py").exists()):
            _forget(name)


def foreign_folders() -> list[Path]:
    """Return the folders on `sys.path` that hold neither libraries nor a class."""
    folders = [Path(entry).absolute() for entry in sys.path if entry not in _added]
    return [folder for folder in folders if not syntax.is_library(folder / "__init__.py")]


def _own_modules() -> dict[str, Path]:
    files = {str(path) for by_class in watch.imported.values() for path in by_class}
    # By `vars`: to ask a lazy module for an attribute would import it.
    found = {name: vars(one).get("__file__") for name, one in sys.modules.copy().items() if _is_module(one)}
    return {name: Path(path) for name, file in found.items() if file and (path := _folded(file)) in files}


def _is_module(value: object) -> bool:
    return type(value) is ModuleType


def _folded(file: str) -> str:
    return os.path.abspath(file) if ".." in file or file[0] != "/" else file  # noqa: PTH100


def _forget_if_edited() -> None:
    """A notebook may load a class again after an edit. Its modules hold parts of each other, so all go."""
    importlib.invalidate_caches()
    known = {pair for by_class in watch.imported.values() for pair in by_class.items()}
    if any(not path.is_file() or file_digest(path) != before for path, before in known):
        for name in _own_modules():
            _forget(name)
        for by_class in watch.imported.values():
            by_class.clear()


def _forget(name: str) -> None:
    del sys.modules[name]
    package, _, last = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).pop(last, None)


def _import_file(path: Path) -> ModuleType:
    _preferred.clear()  # the caller may have changed `sys.path` since
    prefer(root := syntax.import_root(path))
    if root != path.parent:
        return importlib.import_module(module_name(path))
    # Under a name of its own, so that a file such as `text.py` or `utils.py` shadows nothing.
    module = sys.modules[f"featshard_user_{path.stem}"] = ModuleType(f"featshard_user_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
