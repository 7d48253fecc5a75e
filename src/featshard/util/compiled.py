"""Loads a C kernel. They are built on installation, where a C compiler is found."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np

POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int


def address(array: np.ndarray) -> int:
    """Return where a contiguous array's values lie. NumPy's own `ctypes.data` takes three times as long."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def load(path: Path, **arguments: Sequence[type]) -> ctypes.CDLL | None:
    """Return the library, with the types of its functions' arguments; None where it was not built."""
    try:
        library = ctypes.CDLL(str(path))
        for name, types in arguments.items():
            getattr(library, name).argtypes = types
    except (OSError, AttributeError):  # absent, or built from an older source
        return None
    return library
