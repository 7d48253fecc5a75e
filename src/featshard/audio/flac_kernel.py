"""Calls the compiled FLAC decoder. Where it does not serve, the caller uses libsndfile."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from featshard.util import compiled
from featshard.util.compiled import INT, POINTER, SIZE, address

LIBRARY = Path(__file__).with_name("libflac_kernel.so")
_HEAD = struct.Struct(">4sB5xH6xQ")  # marker, first block's type, largest frame, and the fields below
_PADDING = 8  # bytes that the kernel may read past the end
_MOST_BYTES_A_SAMPLE, _MOST_TAGS = 3, 16 << 20  # a larger file is not read into memory


class Stream(msgspec.Struct, gc=False):
    rate: int
    channels: int
    samples: int  # of each channel
    block: int  # the most samples in a frame


@functools.cache
def _library() -> ctypes.CDLL | None:
    return compiled.load(LIBRARY, decode_flac_file=(POINTER, SIZE, INT, INT, ctypes.c_int64, POINTER))


def stream_of(head: bytes) -> Stream | None:
    """Describe a file from its first bytes, if it is FLAC of 16 bits and of a stated length."""
    if len(head) < _HEAD.size or not _library():
        return None
    marker, kind, block, packed = _HEAD.unpack_from(head)
    rate, bits, samples = packed >> 44, (packed >> 36 & 31) + 1, packed % 2**36
    if marker != b"fLaC" or kind & 0x7F or bits != 16 or not (rate and samples and block):
        return None
    return Stream(rate, (packed >> 41 & 7) + 1, samples, block)


def decode(file: BinaryIO, stream: Stream) -> np.ndarray | None:
    """Return all samples, as (samples, channels)."""
    size, library = file.seek(0, 2), _library()
    if not library or size > stream.samples * stream.channels * _MOST_BYTES_A_SAMPLE + _MOST_TAGS:
        return None
    file.seek(0)
    data = bytearray(size + _PADDING)
    size = file.readinto(memoryview(data)[:size])  # type: ignore[attr-defined]
    frames = np.empty((stream.samples, stream.channels), np.float32)
    start = ctypes.byref(ctypes.c_char.from_buffer(data))
    served = library.decode_flac_file(
        start, size, stream.channels, stream.block, stream.samples, address(frames)
    )
    return frames if served else None
