"""Weights that come in their makers' Python package, and not from the hub."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from featshard.errors import FeatshardError
from featshard.util.files import file_digest


class PackagedWeights(NamedTuple):
    """The digest is part of the recipe, so an upgrade of the package can neither mix values nor redo them."""

    requirement: str
    module: str
    file: str
    digest: str
    extra: str

    def path(self) -> Path:
        """Find the file without importing the package: Silero's imports torch, and changes its threads."""
        spec = find_spec(self.module)
        if not (spec and spec.submodule_search_locations):
            raise FeatshardError(
                f"this feature needs {self.requirement}. Install featshard's `{self.extra}` extra."
            )
        path = Path(spec.submodule_search_locations[0], self.file)
        if not path.is_file() or file_digest(path) != self.digest:
            raise FeatshardError(
                f"{path} is missing, or has other weights than `{self.extra}` is defined by. "
                f"Install {self.requirement}."
            )
        return path
