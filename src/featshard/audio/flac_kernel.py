"""Calls the compiled FLAC decoder. Where it does not serve, the caller uses libsndfile."""

import ctypes
import functools
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from featshard.util import compiled
from featshard.util.compiled import INT, POINTER, SIZE, address

LIBRARY = Path(__file__).with_name("libflac_kernel.so")
_PADDING = 8  # bytes that the kernel may read past the end
_MOST_BYTES_A_SAMPLE, _MOST_TAGS = 3, 16 << 20  # a larger file is not read into memory


class Stream(NamedTuple):
    rate: int
    channels: int
    samples: int  # of each channel
    block: int  # the most samples in a frame


@functools.cache
def _library() -> ctypes.CDLL | None:
    return compiled.load(LIBRARY, decode_flac=(POINTER, SIZE, SIZE, INT, INT, ctypes.c_int64, POINTER))


def stream_of(head: bytes) -> Stream | None:
    """Describe a file from its first bytes, if it is FLAC of 16 bits and of a stated length."""
    if len(head) < 26 or head[:4] != b"fLaC" or head[4] & 0x7F or not _library():
        return None
    packed = int.from_bytes(head[18:26], "big")
    stream = Stream(packed >> 44, (packed >> 41 & 7) + 1, packed % 2**36, int.from_bytes(head[10:12], "big"))
    return stream if packed >> 36 & 31 == 15 and all(stream) else None


def decode(file: BinaryIO, stream: Stream) -> np.ndarray | None:
    """Return all samples, as (samples, channels)."""
    size, library = file.seek(0, 2), _library()
    if not library or size > stream.samples * stream.channels * _MOST_BYTES_A_SAMPLE + _MOST_TAGS:
        return None
    file.seek(0)
    data = bytearray(size + _PADDING)
    size, first, is_last = file.readinto(memoryview(data)[:size]), 4, False  # type: ignore[attr-defined]
    while not is_last and first < size:  # the blocks of metadata
        is_last, first = data[first] > 127, first + 4 + int.from_bytes(data[first + 1 : first + 4], "big")
    frames = np.empty((stream.samples, stream.channels), np.float32)
    start = ctypes.byref(ctypes.c_char.from_buffer(data))
    arguments = (stream.channels, stream.block, stream.samples, address(frames))
    return frames if first < size and library.decode_flac(start, first, size, *arguments) else None
