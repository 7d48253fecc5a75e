"""Pitch and energy: one number for each frame of the feature that `like` names."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, structs
from numpy.lib.stride_tricks import sliding_window_view

from featshard.errors import FeatshardError
from featshard.extractors.autocorrelation import Tracker
from featshard.extractors.base import Context, Extractor
from featshard.extractors.librosa_import import import_pyin
from featshard.extractors.records import ITEMWISE, Input, Output, Resources
from featshard.extractors.spectral.mel import Mel, hann_window
from featshard.util.files import digest
from featshard.util.settings import Settings

_SHIFTS = (0.001, 1.0)  # seconds between frames that make sense
_ENERGY_BLOCK = 256  # frames
_PITCH_BLOCK = 2000  # frames; a tracker's memory grows with its input
_PERIODS = 3  # of the lowest pitch, in a frame
_OCTAVES_PER_SECOND = 35.92  # the fastest glide, as in pYIN
_BINS_PER_SEMITONE = 4  # tracking costs their square, so they are coarse and each value is refined
_NEARBY = 0.03  # the share by which refining may change a period
_THRESHOLDS = (2, 8)  # a beta distribution; librosa's own (2, 18) leaves a tenth of voiced speech unvoiced


class LikeSettings(Settings, frozen=True, kw_only=True):
    locators = ("like",)

    like: str


class EnergySettings(LikeSettings, frozen=True, kw_only=True):
    win_length: Annotated[int, Meta(ge=2, le=1 << 16)] | None = None  # None: the mel's, or else four hops


class PitchSettings(LikeSettings, frozen=True, kw_only=True):
    low_freq: Annotated[float, Meta(ge=20)] = 50.0
    high_freq: Annotated[float, Meta(le=8000)] = 1100.0
    method: Literal["pyin", "autocorrelation"] = "pyin"  # another default would make finished stores stale

    def __post_init__(self) -> None:
        if self.high_freq < 2 * self.low_freq:
            raise ValueError("`high_freq` must lie at least an octave over `low_freq`")


class FrameGrid:
    """The frames of the feature that `like` names."""

    def __init__(self, settings: LikeSettings, context: Context) -> None:
        like = context.like
        clock = like and like.output.clock
        if not (like and clock and like.num_frames(clock.sample_rate) is not None):
            raise FeatshardError(
                f"the number of frames of {settings.like!r} does not follow from the audio's length. "
                "Name a feature such as `mel` in `like`, or give your own class `num_frames`."
            )
        if not (isinstance(clock.hop, int) and _SHIFTS[0] <= clock.hop / clock.sample_rate <= _SHIFTS[1]):
            raise FeatshardError(
                f"the frames of {settings.like!r} are {clock.hop:g} samples apart. "
                "`like` needs a whole number of samples, from 1 ms to 1 s."
            )
        self._like, self.rate, self.hop, self.clock = like, clock.sample_rate, clock.hop, clock
        self.centre = clock.first_centre
        self.min_samples = (
            like.input.min_samples if like.input.sample_rate else self.hop - min(clock.offset or 0, 0)
        )
        counted_by = like.fingerprint if clock.offset is None else None
        self.fingerprint = digest(self.rate, self.hop, clock.offset, self.centre, counted_by)

    def count(self, num_samples: int) -> int:
        return self._like.num_frames(num_samples) or 0


class _OnFrames(Extractor):
    def __init__(self, settings: LikeSettings, context: Context) -> None:
        self._grid = grid = FrameGrid(settings, context)
        self._rate, self._hop, self._centre = grid.rate, grid.hop, grid.centre
        self.input = Input(sample_rate=grid.rate, min_samples=grid.min_samples)
        self.output = Output(frame_shape=(), clock=grid.clock)
        self.fingerprint = grid.fingerprint

    def num_frames(self, num_samples: int) -> int:
        return self._grid.count(num_samples)

    def _covered(self, wave: np.ndarray, size: int, left: int, mirror: bool) -> np.ndarray:
        """Return the samples that frames of `size` cover, when the first starts `left` before the audio."""
        needed = max(0, self.num_frames(len(wave)) - 1) * self._hop + size
        margins = (max(0, left), max(0, needed - left - len(wave)))
        padded = np.pad(wave, margins, "reflect") if mirror else np.pad(wave, margins)
        return padded[max(0, -left) :][:needed]


class Energy(_OnFrames):
    """The L2 norm of each frame's magnitude spectrum, as in FastSpeech 2."""

    Settings = EnergySettings
    resources = structs.replace(ITEMWISE, gpu="never")

    def __init__(self, settings: EnergySettings, context: Context) -> None:
        super().__init__(settings, context)
        length = size = settings.win_length or 4 * self._hop
        self._left = size // 2 - self._centre
        if isinstance(like := context.like, Mel) and not settings.win_length:
            length, size, self._left = like.mel.win_length, like.mel.n_fft, like.margin
        self.fingerprint = digest(self.fingerprint, length, size, self._left)
        # By Parseval, no FFT is needed: half a spectrum has half the energy, but for its real-valued ends.
        window = hann_window(length, size)
        alternating = window * (-1) ** np.arange(size) * (size % 2 == 0)
        self.reach = size + self._hop
        self._squared, self._ends = size * window**2, np.stack([window, alternating], axis=1)

    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._of(wave) for wave in waves]

    def _of(self, wave: np.ndarray) -> np.ndarray:
        size = len(self._squared)
        frames = sliding_window_view(self._covered(wave, size, self._left, mirror=True), size)[:: self._hop]
        energy = np.empty(len(frames), np.float32)
        for first in range(0, len(frames), _ENERGY_BLOCK):
            block = frames[first : first + _ENERGY_BLOCK].astype(np.float64)
            twice = np.square(block @ self._ends).sum(1) + np.square(block) @ self._squared
            energy[first : first + _ENERGY_BLOCK] = np.sqrt(twice / 2)
        return energy[: self.num_frames(len(wave))]


class Pitch(_OnFrames):
    """Hertz, and 0 where there is no voice."""

    Settings = PitchSettings

    def __init__(self, settings: PitchSettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.high_freq > self._rate / 4:
            raise FeatshardError(f"at {self._rate} Hz, `high_freq` can be at most {self._rate / 4:g}.")
        self._settings = settings
        self._size = 2 * math.ceil(_PERIODS / 2 * self._rate / settings.low_freq)
        kind = _Pyin if settings.method == "pyin" else Tracker
        self._tracker = kind(self._rate, self._hop, self._size, settings.low_freq, settings.high_freq)
        self.reach = self._size + self._tracker.context * self._hop
        if settings.method == "pyin":
            self.resources = Resources(
                gpu="never", extras=True, itemwise=True, start_seconds=5.0, cpu_speed=15.0
            )
        else:
            self.resources = structs.replace(ITEMWISE, gpu="never", cpu_speed=200.0)

    def load(self, device: str, threads: int) -> None:
        if isinstance(self._tracker, _Pyin):
            self._tracker.load()

    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._of(wave) for wave in waves]

    def _of(self, wave: np.ndarray) -> np.ndarray:
        signal = self._covered(wave, self._size, self._size // 2 - self._centre, mirror=False)
        pitch, context = np.empty(self.num_frames(len(wave)), np.float32), self._tracker.context
        for first in range(0, len(pitch), _PITCH_BLOCK):
            start, last = max(0, first - context), first + _PITCH_BLOCK + context - 1
            tracked = self._tracker(signal[start * self._hop : last * self._hop + self._size])
            pitch[first : first + _PITCH_BLOCK] = tracked[first - start :][:_PITCH_BLOCK]
        return np.where(pitch > 0, pitch.clip(*self._range()), pitch)

    def _range(self) -> np.ndarray:
        """Return the limits as values of the stored type, so that its rounding cannot pass them."""
        wanted = np.array([self._settings.low_freq, self._settings.high_freq])
        stored = wanted.astype(self.stored_dtype)
        is_outside = [stored[0] < wanted[0], stored[1] > wanted[1]]
        return np.where(is_outside, np.nextafter(stored, stored[::-1]), stored).astype(np.float32)


class _Pyin:
    """librosa's pYIN decides voicing and octave, and each value is then refined."""

    context = 100  # frames on each side of a block

    def __init__(self, rate: int, hop: int, size: int, low: float, high: float) -> None:
        self._rate, self._hop, self._size = rate, hop, size
        # librosa needs a frame's largest step to be at least a semitone, and within the range.
        shift, octaves = self._hop / self._rate, math.log2(high / low)
        glide = float(np.clip(_OCTAVES_PER_SECOND * shift, 1 / 12, octaves - 1 / 6)) / shift
        self._options = {
            "sr": self._rate,
            "fmin": low,
            "fmax": high,
            "frame_length": self._size,
            "hop_length": self._hop,
            "resolution": 1 / _BINS_PER_SEMITONE,
            "max_transition_rate": glide,
            "beta_parameters": _THRESHOLDS,
        }

    def load(self) -> None:
        self._pyin = import_pyin()

    def __call__(self, signal: np.ndarray) -> np.ndarray:
        signal = signal.astype(np.float64)
        pitch, voiced, _ = self._pyin(signal, center=False, fill_na=0.0, **self._options)
        frames = sliding_window_view(signal, self._size)[:: self._hop][voiced]
        pitch[voiced] = self._rate / _refined(frames, self._rate / pitch[voiced])
        return np.asarray(pitch)


def _refined(frames: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Move each period to the nearby peak of its frame's normalised autocorrelation, if there is one."""
    size = frames.shape[1]
    frames = frames - frames.mean(1, keepdims=True)
    products = np.fft.irfft(np.square(np.abs(np.fft.rfft(frames, 2 * size))))[:, : size // 2]
    heads, tails = (np.square(each).cumsum(1)[:, ::-1][:, : size // 2] for each in (frames, frames[:, ::-1]))
    likeness = products / np.sqrt(heads * tails).clip(min=1e-30)
    is_near = np.abs(np.arange(size // 2) - periods[:, None]) <= 0.5 + _NEARBY * periods[:, None]
    lags = np.where(is_near, likeness, -np.inf).argmax(1)
    before, at, after = (likeness[np.arange(len(lags)), lags + step] for step in (-1, 0, 1))
    offsets = (after - before) / (4 * at - 2 * before - 2 * after).clip(min=1e-30)
    return np.where(at >= np.maximum(before, after), lags + offsets, periods)
