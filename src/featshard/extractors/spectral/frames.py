"""Frames and their spectra, as Kaldi defines them. On CPU this needs only NumPy."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from msgspec import Meta, structs
from numpy.lib.stride_tricks import sliding_window_view

from featshard.extractors.base import Example, Extractor, Wait
from featshard.extractors.records import ITEMWISE, Clock, Input, Output
from featshard.util.files import checksum
from featshard.util.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.packing import Packing

_CPU_BLOCK = 1 << 17  # samples of frames at a time: the block and its spectrum stay in the cache
_GPU_BLOCK = 1 << 26
_NEIGHBOURS = 8  # frames on each side that a subclass may mix in, as deltas do

Seconds = Annotated[float, Meta(gt=0)]
Samples = Annotated[int, Meta(ge=1, le=1 << 16)]
Array = Any  # of NumPy or of torch
log = logging.getLogger("featshard")


class FrameSettings(Settings, frozen=True, kw_only=True):
    sample_rate: Annotated[int, Meta(ge=1000, le=768_000)] = 16_000
    frame_length: Seconds = 0.025
    frame_shift: Seconds = 0.01
    win_length: Samples | None = None  # in samples, in place of the two above
    hop_length: Samples | None = None
    window_type: Literal["povey", "hanning", "hamming", "blackman", "rectangular"] = "povey"
    snip_edges: bool = False
    round_to_power_of_two: bool = True
    remove_dc_offset: bool = True
    preemphasis_coefficient: Annotated[float, Meta(ge=0, le=1)] = 0.97
    dither: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    scale: Annotated[float, Meta(gt=0, le=2**31)] = 1.0
    use_power: bool = True
    use_energy: bool = False
    raw_energy: bool = True
    energy_floor: Annotated[float, Meta(ge=0, le=1e30)] = 1e-10

    def __post_init__(self) -> None:
        if max(self.frame_length, self.frame_shift) > 1:
            raise ValueError("`frame_length` and `frame_shift` are in seconds, such as 0.025 and 0.01")
        if not 1 <= self.hop <= self.window or self.window < 2:
            raise ValueError(f"frames of {self.window} samples cannot be shifted by {self.hop}")

    # Kaldi rounds down. The small term keeps 256 / 22050 seconds from becoming 255 samples.
    @property
    def window(self) -> int:
        return self.win_length or int(self.frame_length * self.sample_rate + 1e-3)

    @property
    def hop(self) -> int:
        return self.hop_length or int(self.frame_shift * self.sample_rate + 1e-3)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window - 1).bit_length() if self.round_to_power_of_two else self.window


def _window_function(name: str, size: int) -> np.ndarray:
    windows: dict[str, Any] = {"hanning": np.hanning, "hamming": np.hamming, "blackman": np.blackman}
    if name == "povey":
        return np.hanning(size).clip(0) ** 0.85
    return np.ones(size) if name == "rectangular" else windows[name](size)


@dataclass
class _Padded:
    """Exactly the samples that an item's frames cover."""

    samples: np.ndarray

    def __len__(self) -> int:
        return len(self.samples)


class Spectral(Extractor):
    """Frames and their spectra. The same steps run in NumPy on CPU and in torch on a GPU."""

    resources = structs.replace(ITEMWISE, gpu_batch_seconds=1000.0)
    _checked_frames = 0  # of the largest batch that passed a spot check
    _on_cpu: "Spectral | None" = None  # takes over after one that failed

    def __init__(self, settings: FrameSettings, width: int, pad_value: float = 0.0) -> None:
        self._settings, self._width, self._hop = settings, width, settings.hop
        self.input = Input(sample_rate=settings.sample_rate, min_samples=settings.window)
        self._offset = settings.hop - settings.window if settings.snip_edges else settings.hop // 2
        clock = Clock(settings.sample_rate, settings.hop, self._offset)
        self.output = Output(frame_shape=(width,), clock=clock, pad_value=pad_value)
        self.reach = None if settings.dither else settings.window + _NEIGHBOURS * settings.hop
        self._window_values = _window_function(settings.window_type, settings.window)
        self._tables: dict[str, np.ndarray] = {}  # `load` copies them to `_on_device`

    def load(self, device: str, threads: int) -> None:
        if device == "cpu":
            self._use(np, "cpu")
        else:
            self.use_torch(device)

    def use_torch(self, device: str) -> None:
        from featshard.extractors.neural import runtime

        self._use(runtime.torch, runtime.device_of(device))

    def _use(self, library: Any, device: Any) -> None:
        self._xp, self._device = library, device
        # NumPy's FFT stays in float32 only where it scales its result, so the window undoes that scale.
        self._window = self._array(self._window_values * self._settings.fft_size)
        self._on_device = {name: self._array(table) for name, table in self._tables.items()}

    def _array(self, values: np.ndarray) -> Array:
        return self._xp.asarray(np.ascontiguousarray(values, np.float32), device=self._device)

    def num_frames(self, num_samples: int) -> int:
        return max(0, (num_samples + self._offset) // self._hop)

    def prepare(self, example: Example) -> Any:
        """For a device, the many threads that decode do the padding, and not the one that feeds it."""
        wave = super().prepare(example)
        return wave if self._xp is np else _Padded(self._padded(wave))

    def __call__(self, waves: Sequence[Any]) -> list[np.ndarray]:
        if self._xp is np:  # alone, so that the bytes do not depend on where a block starts
            return [self._compute(self._padded(wave)) for wave in waves]
        return self._start_on_device(waves, "float32")()[0]

    def start(self, waves: Sequence[Any]) -> Wait:
        if self._xp is np or self.output.frame_shape != (self._width,):  # `__call__` adds columns
            return super().start(waves)
        return self._start_on_device(waves, self.stored_dtype)

    def _start_on_device(self, waves: Sequence[Any], dtype: str) -> Wait:
        from featshard.extractors.neural import runtime, spot_check, transfer

        if self._on_cpu:
            arrays = [self._on_cpu._compute(self._samples_of(wave)) for wave in waves]
            return lambda: [arrays]
        with runtime.computing(self._device):
            rows, packing = self.packed(waves)
            wait = transfer.download_items(rows.to(runtime.dtype_of(dtype)), packing)
        if not spot_check.is_due(len(rows), self._checked_frames):
            return lambda: [wait()]
        computed = [wait()]
        with transfer.blocking(), np.errstate(over="ignore"):
            alone = runtime.to_numpy(self.packed(waves[-1:])[0]).astype(dtype)
        if problem := spot_check.problem(computed, -1, [alone], [], "float32"):
            log.warning("spectral features run on the CPU, because in a batch on the GPU, %s.", problem)
            (on_cpu := copy.copy(self)).load("cpu", 0)
            self._on_cpu = on_cpu
            return self._start_on_device(waves, dtype)
        self._checked_frames = len(rows)
        return lambda: computed

    def _samples_of(self, wave: Any) -> np.ndarray:
        return wave.samples if isinstance(wave, _Padded) else self._padded(wave)

    def packed(self, waves: Sequence[Any]) -> tuple["Tensor", "Packing"]:
        """Return the frames of all items on the device, without waiting for it.

        Whole hops apart, the items share one grid of frames. The frames between them are dropped.
        """
        from featshard.extractors.neural import runtime, transfer
        from featshard.extractors.neural.packing import Packing, few_sizes

        padded = [self._samples_of(wave) for wave in waves]
        hop, window, lengths = self._hop, self._settings.window, np.array([len(wave) for wave in padded])
        slots, frames = (
            Packing(n, self._device) for n in (-(-lengths // hop), (lengths - window) // hop + 1)
        )
        size = few_sizes(int(slots.starts[-1])) * hop + window - hop
        with runtime.computing(self._device):
            rows = self._compute(transfer.tape(padded, slots.starts[:-1] * hop, size, self._device))
        return rows[frames.rows_from(slots.starts[:-1])], frames

    def _padded(self, wave: np.ndarray) -> np.ndarray:
        """Return exactly the samples that the item's frames cover."""
        settings = self._settings
        if settings.scale != 1:
            wave = wave * np.float32(settings.scale)
        if settings.dither:  # seeded by the audio, so that a rerun gives the same values
            noise = np.random.default_rng(checksum(wave.tobytes())).standard_normal(len(wave), np.float32)
            wave = wave + np.float32(settings.dither) * noise
        size = (self.num_frames(len(wave)) - 1) * self._hop + settings.window
        if settings.snip_edges:
            return wave[:size]
        left = (settings.window - self._hop) // 2
        return np.concatenate([wave[:left][::-1], wave, wave[: -settings.window - 1 : -1]])[:size]

    def _frames(self, signal: Array) -> Array:
        if self._xp is np:
            return sliding_window_view(signal, self._settings.window)[:: self._hop]
        return signal.unfold(0, self._settings.window, self._hop)

    def _compute(self, signal: Array) -> Array:
        xp, settings, size = self._xp, self._settings, self._settings.window
        preemphasis = settings.preemphasis_coefficient
        # Pre-emphasis is linear: apply it once to the signal, not to each of the overlapping frames.
        emphasised = signal * 1
        emphasised[1:] -= preemphasis * signal[:-1]
        raw_frames, frames = self._frames(signal), self._frames(emphasised)
        step = max(1, (_CPU_BLOCK if xp is np else _GPU_BLOCK) // settings.fft_size)
        like = {"dtype": xp.float32, "device": self._device}
        result = xp.empty((len(frames), self._width), **like)
        buffer = xp.zeros((min(step, len(frames)), settings.fft_size), **like)

        for first in range(0, len(frames), step):
            rows = slice(first, first + step)
            raw = raw_frames[rows]
            block = buffer[: len(raw)]
            mean = xp.einsum("fs->f", raw)[:, None] * (1 / size if settings.remove_dc_offset else 0)
            windowed = frames[rows] - (1 - preemphasis) * mean
            windowed[:, :1] = (1 - preemphasis) * (raw[:, :1] - mean)
            xp.multiply(windowed, self._window, out=block[:, :size])
            parts = xp.fft.rfft(block, norm="forward").view(xp.float32)  # real and imaginary, in turn
            parts *= parts
            self._from_spectrum(parts, result[rows])
            if settings.use_energy:
                samples = raw - mean if settings.raw_energy else block / settings.fft_size
                result[rows, 0] = xp.log(((samples * samples).sum(1) + 1e-15).clip(min=settings.energy_floor))
        return result

    def _spectrum(self, squares: Array) -> Array:
        power = squares[:, 0::2] + squares[:, 1::2]
        return power if self._settings.use_power else self._xp.sqrt(power)

    def _from_spectrum(self, squares: Array, out: Array) -> None:
        """Fill `out` from the squared parts of the spectrum. With `use_energy`, column 0 is set later."""
        raise NotImplementedError
