"""Files of centroids: a `.npy` array, followed by a line of JSON on its origin, and a checksum of both.

NumPy reads the array and ignores the rest. Each store keeps a copy of those that its units were made with.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from featshard.errors import FeatshardError
from featshard.util.files import atomic

PATTERN = "centroids-*.npy"
_CHECKSUM_SIZE = 16


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of centroids that were given as a file, only the id is set."""

    id: str  # stands for the values in recipes. A fit has it before it runs.
    key: str = ""  # a digest of the fit's settings and of its input's recipe
    source: str = ""
    generation: int = 0  # each refit has a higher one
    frames: int = 0  # with the next: the size of the sample
    seconds: float = 0.0


class Centroids(msgspec.Struct, frozen=True):
    """A set of centroids, which may be still to fit."""

    provenance: Provenance
    clusters: int
    dim: int | None = None  # where it may differ from the input's
    path: str = ""
    data: bytes | None = None  # the file's bytes, where it has no path

    @property
    def file_name(self) -> str:
        return PATTERN.replace("*", self.provenance.id)

    def read(self) -> np.ndarray:
        try:
            return decode(self.data or Path(self.path).read_bytes(), self.path)[0]
        except FileNotFoundError:
            raise FeatshardError(f"the centroids {self.path} are gone. Run again.") from None


def write(path: Path, values: np.ndarray, provenance: Provenance, scratch: Path | None = None) -> None:
    np.save(data := io.BytesIO(), values.astype("<f4", order="C"), allow_pickle=False)
    data.write(b"\n" + msgspec.json.encode(provenance) + b"\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path, scratch) as file:
        file.writelines([data.getvalue(), xxhash.xxh3_64_hexdigest(data.getvalue()).encode()])


def decode(data: bytes, where: object) -> tuple[np.ndarray, Provenance]:
    body = data[:-_CHECKSUM_SIZE]
    if xxhash.xxh3_64_hexdigest(body).encode() != data[-_CHECKSUM_SIZE:]:
        raise FeatshardError(f"{where} is damaged. Run the workflow again to restore it.")
    values = np.lib.format.read_array(file := io.BytesIO(body), allow_pickle=False)
    return values, msgspec.json.decode(file.read(), type=Provenance)


def from_store(read_file: Callable[[str], bytes], name: str) -> Centroids:
    try:
        values, provenance = decode(data := read_file(name), f"the store's {name}")
    except FileNotFoundError:
        raise FeatshardError(
            f"the store has no {name}. If it was updated, open it again; else run the workflow to restore it."
        ) from None
    return Centroids(provenance, len(values), data=data)


def intact_file(path: Path) -> tuple[np.ndarray, Provenance] | None:
    with suppress(FeatshardError, FileNotFoundError):
        return decode(path.read_bytes(), path)
    return None


def read_given(path: Path) -> np.ndarray:
    """Read a user's file."""
    try:
        values = np.lib.format.read_array(io.BytesIO(path.read_bytes()), allow_pickle=False)
    except (FileNotFoundError, IsADirectoryError):
        raise FeatshardError(f"the centroids {path} do not exist. Correct `centroids`.") from None
    except ValueError:
        raise FeatshardError(
            f"{path} is not a .npy array, and pickles are never loaded. "
            "Save the centroids with `numpy.save(FILE, kmeans.cluster_centers_)`."
        ) from None
    if values.ndim != 2 or not values.size or values.dtype.kind != "f":
        raise FeatshardError(
            f"{path} holds {values.dtype} {values.shape}; it must be floats (clusters, dim)."
        )
    if not np.isfinite(values).all():
        raise FeatshardError(f"{path} holds NaN or infinite values. Fit the centroids again.")
    return values.astype(np.float32)
