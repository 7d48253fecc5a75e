"""The message for a machine that has only requirements-reading.txt, and is asked for more than reading."""

from collections.abc import Iterator
from contextlib import contextmanager

from featshard.errors import FeatshardError


@contextmanager
def missing_packages_explained(purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "featshard").partition(".")[0]) == "featshard":
            raise
        raise FeatshardError(
            f"{purpose} needs the package {package!r}, which is not installed. If featshard was installed "
            "only to read stores, run `pip install .` in its checkout to add all that it depends on."
        ) from None
