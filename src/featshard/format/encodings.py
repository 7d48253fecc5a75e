"""Arrays, text and time marks to bytes and back, for each dtype and encoding."""

import functools
import io
import math
import re
import reprlib
import struct
from typing import Any, Literal

import msgspec
import numpy as np

from featshard.errors import FeatshardError, ItemError
from featshard.format import marks, sums_kernel
from featshard.util.extras import optional

Dtype = Literal["float32", "float16", "uint16", "int16", "int32", "uint8"]
Kind = Literal["array", "text", "marks"]  # what a feature gives for an item
Pieces = list[bytes | memoryview]  # a member's bytes; pieces spare a copy of the array
Shape = tuple[int, ...]


def converted(array: np.ndarray, dtype: str) -> np.ndarray:
    """Return `array` in the stored type, whatever that does to its values."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    if dtype == "float16" and (halves := sums_kernel.to_halves(array)) is not None:
        return halves
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, dtype, order="C")


def cast(array: np.ndarray, dtype: str, allow_nan: bool = False) -> np.ndarray:
    """Return `array` in the stored type. A value that is not finite or does not fit is an error."""
    if allow_nan and array.dtype.kind == np.dtype(dtype).kind == "f" and (absent := np.isnan(array)).any():
        stored = cast(np.where(absent, 0, array), dtype)
        stored[absent] = np.nan
        return stored
    stored = converted(array, dtype)
    if stored.dtype.kind == "f":
        if all_finite(stored) and (array.dtype.kind == "f" or np.array_equal(stored, array)):
            return stored
    elif stored is array or np.array_equal(stored, array):
        return stored
    if not all_finite(array):
        if array.dtype == np.float16 and not np.isnan(array).any():  # cast on the extractor's device
            raise ItemError("a value over 65,504 does not fit in float16; choose a wider `dtype`")
        raise ItemError("the extractor gave NaN or infinite values; look at this item's input")
    lost = ~np.isfinite(stored) if array.dtype.kind == stored.dtype.kind == "f" else stored != array
    raise ItemError(f"the value {array[lost][0]:,} does not fit in {dtype}; choose a wider `dtype`")


def all_finite(array: np.ndarray) -> bool:
    if array.dtype == np.float16:  # NumPy's own test on float16 is not vectorised
        if array.size == 0 or sums_kernel.halves_are_finite(array):
            return True
        return int((array.view(np.uint16) & 0x7FFF).max()) < 0x7C00
    if (found := sums_kernel.levels(array, math.inf)) and math.isfinite(found[0]):
        return True  # in one pass, outside the GIL; only huge values need the test below
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Encoding:
    suffix: str
    kind: Kind = "array"
    size_ratio = 1.0  # of the member to the array, for estimates

    def encode(self, array: np.ndarray) -> Pieces:
        raise NotImplementedError

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        """Decode a member by its own header, as another program would."""
        raise NotImplementedError

    def frame_size(self, size: int, dtype: np.dtype, shape: Shape) -> int | None:
        """Return the bytes per frame, if the frames lie uncompressed at the member's end."""
        return None

    def decode_frames(self, data: np.ndarray, dtype: np.dtype, shape: Shape) -> np.ndarray:
        """Decode some frames of a member that has a `frame_size`."""
        raise NotImplementedError

    def decode(self, data: np.ndarray, dtype: np.dtype, shape: Shape) -> np.ndarray:
        """Decode a whole member, given as uint8, whose type and shape are known."""
        if shape and (frame_size := self.frame_size(len(data), dtype, shape)):
            return self.decode_frames(data[len(data) - shape[0] * frame_size :], dtype, shape)
        return self.parse(data.data, dtype)


_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '(.[fiu]\d)', 'fortran_order': False, 'shape': \(([\d, ]*)\), \} *\n",
    re.S,
)


@functools.lru_cache(4096)
def _npy_header(dtype: np.dtype, shape: Shape) -> bytes:
    """It is written here, so that the bytes do not depend on NumPy's version."""
    header = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    header += " " * (-(len(header) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode()


@functools.lru_cache(4096)
def _read_npy_header(header: bytes) -> tuple[np.dtype, Shape]:
    if not (found := _NPY_HEADER.fullmatch(header)):
        raise ValueError("it has no .npy header of featshard's")
    return np.dtype(found[1].decode()), tuple(int(size) for size in found[2].split(b",") if size.strip())


class Npy(Encoding):
    suffix = "npy"

    def encode(self, array: np.ndarray) -> Pieces:
        return [_npy_header(array.dtype, array.shape), _bytes_of(array)]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        end = 10 + int.from_bytes(data[8:10], "little")
        stated, shape = _read_npy_header(bytes(data[:end]))
        return np.frombuffer(data, stated, offset=end).reshape(shape)

    def frame_size(self, size: int, dtype: np.dtype, shape: Shape) -> int:
        return math.prod(shape[1:]) * dtype.itemsize

    def decode_frames(self, data: np.ndarray, dtype: np.dtype, shape: Shape) -> np.ndarray:
        return data.view(dtype).reshape(shape)


class Lilcom(Encoding):
    suffix = "llc"
    size_ratio = 0.3

    def __init__(self, tick_power: int) -> None:
        self._tick_power = tick_power

    def encode(self, array: np.ndarray) -> Pieces:
        # lilcom counts ticks in 32 bits, and clamps the rest in silence.
        if array.size and (peak := float(np.abs(array).max())) >= 2.0 ** (28 + self._tick_power):
            raise ItemError(f"the value {peak:g} is too large for lilcom; raise `tick_power`, or use npy")
        return [
            optional("lilcom", "lilcom", "this encoding").compress(array.copy(), tick_power=self._tick_power)
        ]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        return np.asarray(optional("lilcom", "lilcom", "this encoding").decompress(bytes(data)), dtype)


class Torch(Encoding):
    suffix = "pth"

    def encode(self, array: np.ndarray) -> Pieces:
        torch, file = optional("torch", "torch", "this encoding"), io.BytesIO()
        torch.save(torch.tensor(array), file)  # a copy: a view would save its whole batch
        return [file.getvalue()]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        return np.asarray(
            optional("torch", "torch", "this encoding").load(io.BytesIO(data), weights_only=True).numpy()
        )


def _to_pcm(samples: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the samples in the narrowest of 16 bits, 24 bits (in int32) and float that holds them."""
    with np.errstate(over="ignore", invalid="ignore"):  # what does not fit fails the comparison
        scaled = samples * np.float32(2**15)
        if np.array_equal(pcm := scaled.astype(np.int16), scaled):
            return pcm, 16
        scaled *= 2**8
        if np.array_equal(wide := scaled.clip(-(2**23), 2**23 - 1).astype(np.int32), scaled):
            return wide, 24
    return samples, 32


class _AudioFile(Encoding):
    def __init__(self, rate: int, channels: Shape = ()) -> None:
        """`channels` is the shape of one sample: () for mono, or that of `channel: all`."""
        self._rate, self._channels = rate, channels


class Wav(_AudioFile):
    suffix = "wav"
    size_ratio = 0.5
    _HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")

    def encode(self, array: np.ndarray) -> Pieces:
        pcm, bits = _to_pcm(array)
        data = _bytes_of(pcm.view(np.uint8).reshape(-1, 4)[:, :3].copy() if bits == 24 else pcm)
        if len(data) >= 2**32 - self._HEADER.size:
            raise ItemError("the audio is over WAV's limit of 4 GB; cut it into segments")
        channels, tag = math.prod(array.shape[1:]), 3 if bits == 32 else 1
        width = channels * bits // 8
        form = (b"fmt ", 16, tag, channels, self._rate, self._rate * width, width, bits)
        return [self._HEADER.pack(b"RIFF", 36 + len(data), b"WAVE", *form, b"data", len(data)), data]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        *_, channels, rate, _, width, _, _, size = self._HEADER.unpack_from(data)
        if (rate, size) != (self._rate, len(data) - self._HEADER.size):
            raise ValueError("its WAV header states another rate or length")
        shape = (size // width, *((channels,) if channels > 1 else self._channels))
        return self.decode_frames(np.frombuffer(data, np.uint8, offset=self._HEADER.size), dtype, shape)

    def frame_size(self, size: int, dtype: np.dtype, shape: Shape) -> int:
        return (size - self._HEADER.size) // shape[0]

    def decode_frames(self, data: np.ndarray, dtype: np.dtype, shape: Shape) -> np.ndarray:
        width = len(data) // math.prod(shape) if shape[0] else dtype.itemsize
        if width == dtype.itemsize:
            return data.view(dtype).reshape(shape)
        if width == 2:
            return data.view("<i2").reshape(shape) * np.float32(2**-15)
        wide = np.pad(data.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4")
        return wide.reshape(shape).astype(np.float32) * 2**-31


class Flac(_AudioFile):
    suffix = "flac"
    size_ratio = 0.3

    def encode(self, array: np.ndarray) -> Pieces:
        import soundfile

        if math.prod(array.shape[1:]) > 8:
            raise ItemError("FLAC holds at most 8 channels; use `format: wav`")
        pcm, bits = _to_pcm(array)
        file = io.BytesIO()
        soundfile.write(file, pcm << 8 if bits == 24 else pcm, self._rate, f"PCM_{bits}", format="FLAC")
        return [file.getvalue()]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        import soundfile

        return np.asarray(
            soundfile.read(io.BytesIO(data), dtype=dtype.name, always_2d=bool(self._channels))[0]
        )


class TextEncoding(Encoding):
    """Like marks, text travels as a uint8 array of its member's bytes: see `pack` and `unpack`."""

    suffix = "txt"
    kind: Kind = "text"

    def encode(self, array: np.ndarray) -> Pieces:
        return [array.tobytes()]

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        str(data, "utf-8")
        return np.frombuffer(data, np.uint8)

    def decode(self, data: np.ndarray, dtype: np.dtype, shape: Shape) -> np.ndarray:
        return data


class MarksEncoding(TextEncoding):
    suffix = "marks.json"  # WebDataset decodes by the last part, and KEY.json is the item's metadata
    kind: Kind = "marks"

    def parse(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        try:
            marks.checked(msgspec.json.decode(data))
        except (ItemError, msgspec.DecodeError) as error:
            raise ValueError(str(error)) from None
        return np.frombuffer(data, np.uint8)


def pack(value: object, kind: Kind, duration: float = math.inf) -> np.ndarray:
    """Return a str or a list of marks as the uint8 array of its member's bytes, or raise ItemError."""
    try:
        if kind == "marks":
            data = msgspec.json.encode(marks.checked(value, duration))
        elif isinstance(value, str):
            data = value.encode()
        else:
            raise ItemError(f"the text is {reprlib.repr(value)}. Give a str for each item")
    except UnicodeEncodeError as error:
        raise ItemError(
            f"{reprlib.repr(error.object)} is no valid Unicode: it has a lone surrogate"
        ) from None
    return np.frombuffer(data, np.uint8)


def unpack(array: np.ndarray, kind: Kind) -> Any:
    """Return the value that users see: a str, a list of marks, or for the kind "array" the array itself."""
    if kind == "array":
        return array
    return array.tobytes().decode() if kind == "text" else msgspec.json.decode(array.tobytes())


_WITHOUT_SETTINGS = {"npy": Npy, "torch": Torch, "text": TextEncoding, "marks": MarksEncoding}


def encoding_for(entry: Any) -> Encoding:
    """Return the encoding of a feature, from its entry in `dataset.yaml`."""
    name = entry["encoding"]
    if name in ("wav", "flac"):
        return (Wav if name == "wav" else Flac)(entry["sample_rate"], tuple(entry.get("shape") or ())[1:])
    if name == "lilcom":
        return Lilcom(entry["tick_power"])
    if name not in _WITHOUT_SETTINGS:
        raise FeatshardError(f"the encoding {name!r} is unknown here. Upgrade featshard to read it.")
    return _WITHOUT_SETTINGS[name]()
