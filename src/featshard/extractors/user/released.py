"""What featshard 0.1 and 0.2 made of a class's code. Their recipes hold these digests, so never edit this."""

import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from featshard.extractors.user import syntax
from featshard.util.files import digest, file_digest
from featshard.util.settings import Settings


class ReleasedSettings(Settings, frozen=True, kw_only=True):
    options: dict[str, Any]


def code_digests(files: set[Path]) -> list[str]:
    """Return that of 0.2, and that of 0.1, in which comments count."""
    return [digest(sorted(map(method, files))) for method in (syntax.syntax_digest, file_digest)]


def files_of(module: ModuleType) -> set[Path]:
    """Return the module's file, and the own files that define the modules, classes and functions in it."""
    if not getattr(module, "__file__", None):
        return set()
    start = Path(str(module.__file__))
    root, home = syntax.import_root(start), syntax.home_of(start)
    files, waiting = {start}, [module]
    while waiting:
        for value in list(vars(waiting.pop()).values()):
            if isinstance(value, ModuleType | type) or inspect.isfunction(value):
                owner = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
                path = Path(vars(owner).get("__file__") or "") if owner else Path()
                is_new = path not in files and path.is_relative_to(home)
                if owner and is_new and syntax.import_root(path) == root:
                    files.add(path)
                    waiting.append(owner)
    return files
