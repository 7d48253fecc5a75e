"""Arrays to bytes and back."""

import io
import math
import struct
from typing import Literal

import numpy as np

from featshard.errors import ItemError

Dtype = Literal["float32", "float16"]
Encoding = Literal["npy"]
SUFFIXES = {"npy": "npy"}


def cast(array: np.ndarray, dtype: str) -> np.ndarray:
    """Return `array` in the stored type. A value that is not finite or does not fit is an error."""
    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.ascontiguousarray(array, dtype)
    if not all_finite(stored):
        if not all_finite(array):
            raise ItemError("the extractor gave NaN or infinite values; look at this item's input")
        raise ItemError(f"the value {np.abs(array).max():g} does not fit in {dtype}; choose a wider `dtype`")
    return stored


def all_finite(array: np.ndarray) -> bool:
    if array.dtype == np.float16:  # NumPy's own test on float16 is not vectorised
        return array.size == 0 or int((array.view(np.uint16) & 0x7FFF).max()) < 0x7C00
    return bool(np.isfinite(array).all())


def encode(array: np.ndarray) -> list[bytes | memoryview]:
    """Return the member's bytes in pieces, which spares a copy of the array."""
    # Written here, so that the bytes do not depend on NumPy's version.
    header = f"{{'descr': '{array.dtype.str}', 'fortran_order': False, 'shape': {array.shape}, }}"
    header += " " * (-(len(header) + 11) % 64) + "\n"
    prefix = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header))
    return [prefix + header.encode(), array.reshape(-1).view(np.uint8).data]


def parse(data: bytes) -> np.ndarray:
    """Decode a member by its own header, as another program would."""
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def decode(data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Decode a member whose type and shape are known, without a copy."""
    return data[len(data) - math.prod(shape) * dtype.itemsize :].view(dtype).reshape(shape)
