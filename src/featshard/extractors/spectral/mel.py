"""Log mel spectrograms as vocoders take them."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import UNSET, Meta, UnsetType, structs

from featshard.extractors.base import Context
from featshard.extractors.records import Clock, Input
from featshard.extractors.spectral.frames import Array, FrameSettings, Samples, Spectral
from featshard.extractors.spectral.mel_kernel import kernel_for
from featshard.util.settings import Settings

_HIFIGAN = {
    "sample_rate": 22_050,
    "n_fft": 1024,
    "hop_length": 256,
    "bins": 80,
    "low_freq": 0.0,
    "high_freq": 8000.0,
    "center": False,
    "mel_scale": "slaney",
    "norm": "slaney",
    "power": 1,
    "epsilon": 1e-9,
    "floor": 1e-5,
    "log10": False,
}
_BIGVGAN = _HIFIGAN | {"sample_rate": 24_000, "bins": 100, "high_freq": 0.0}
_VOCOS = _BIGVGAN | {"center": True, "mel_scale": "htk", "norm": "none", "epsilon": 0.0, "floor": 1e-7}
_PRESETS = {"hifigan": _HIFIGAN, "bigvgan": _BIGVGAN, "vocos": _VOCOS}
_NULL_MEANS = {"high_freq": 0.0, "norm": "none"}  # half the rate, and filters of equal height
_SLANEY_STEP = math.log(6.4) / 27


class MelSettings(Settings, frozen=True, kw_only=True):
    """A value that is left out becomes the preset's. So does null, unless it has a meaning in librosa."""

    locators = ("preset",)

    preset: Literal["hifigan", "bigvgan", "vocos"] = "hifigan"
    sample_rate: Annotated[int, Meta(ge=1000, le=768_000)] | None = None
    n_fft: Annotated[int, Meta(ge=8, le=1 << 16)] | None = None
    hop_length: Samples | None = None
    win_length: Annotated[int, Meta(ge=2)] | None = None
    bins: Annotated[int, Meta(ge=1, le=1024)] | None = None
    low_freq: Annotated[float, Meta(ge=0)] | None = None
    high_freq: float | UnsetType | None = UNSET  # zero or less: counted down from half the sample rate
    center: bool | None = None
    mel_scale: Literal["slaney", "htk"] | None = None
    norm: Literal["slaney", "none"] | UnsetType | None = UNSET
    power: Annotated[int, Meta(ge=1, le=2)] | None = None
    epsilon: Annotated[float, Meta(ge=0, le=1)] | None = None  # added under a magnitude's root
    floor: Annotated[float, Meta(ge=1e-30, le=1e30)] | None = None
    log10: bool | None = None

    def __post_init__(self) -> None:
        preset = _PRESETS[self.preset]
        for key, value in (preset | {"win_length": self.n_fft or preset["n_fft"]}).items():
            if (given := getattr(self, key)) is UNSET:
                structs.force_setattr(self, key, value)
            elif given is None:
                structs.force_setattr(self, key, _NULL_MEANS.get(key, value))
        _check(self)


def _check(settings: Any) -> None:
    if max(settings.hop_length, settings.win_length) > settings.n_fft:
        raise ValueError(f"`hop_length` and `win_length` must be at most `n_fft`, which is {settings.n_fft}")
    if not settings.low_freq < _top_freq(settings) <= settings.sample_rate / 2:
        raise ValueError(
            f"the filters would span {settings.low_freq:g} to {_top_freq(settings):g} Hz; "
            f"set `low_freq` and `high_freq` between 0 and {settings.sample_rate / 2:g}"
        )


def _top_freq(settings: Any) -> float:
    return float(settings.high_freq + (0 if settings.high_freq > 0 else settings.sample_rate / 2))


def _edges(low: float, high: float, count: int, scale: str) -> np.ndarray:
    """Return frequencies that are evenly spaced in mels. Slaney's scale is linear up to 1 kHz."""
    if scale == "htk":
        return np.geomspace(low + 700, high + 700, count) - 700
    ends = [
        hertz * 0.015 if hertz < 1000 else 15 + math.log(hertz / 1000) / _SLANEY_STEP for hertz in (low, high)
    ]
    mels = np.linspace(ends[0], ends[1], count)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp(_SLANEY_STEP * (mels - 15)))


def _filters(settings: Any) -> np.ndarray:
    edges = _edges(settings.low_freq, _top_freq(settings), settings.bins + 2, settings.mel_scale)
    hertz = np.fft.rfftfreq(settings.n_fft, 1 / settings.sample_rate)
    triangles = np.stack(
        [np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(settings.bins)], axis=1
    )
    return triangles * 2 / (edges[2:] - edges[:-2]) if settings.norm == "slaney" else triangles


def hann_window(length: int, n_fft: int) -> np.ndarray:
    """Return the periodic window in the middle of a frame, as `torch.stft` has it."""
    left = (n_fft - length) // 2
    return np.pad(np.hanning(length + 1)[:-1], (left, n_fft - length - left))


class Mel(Spectral):
    Settings = MelSettings

    def __init__(self, settings: Any, context: Context) -> None:
        rate, size, hop = settings.sample_rate, settings.n_fft, settings.hop_length
        plain = FrameSettings(
            sample_rate=rate,
            win_length=size,
            hop_length=hop,
            round_to_power_of_two=False,
            remove_dc_offset=False,
            preemphasis_coefficient=0,
        )
        self._log_scale = 1 / math.log(10) if settings.log10 else 1.0
        super().__init__(plain, settings.bins, math.log(settings.floor) * self._log_scale)
        self.mel = settings
        self.margin = size // 2 if settings.center else (size - hop) // 2  # mirrored at each end
        self._offset = 2 * self.margin - size + hop
        self.input = Input(sample_rate=rate, min_samples=max(1, hop - self._offset))
        clock = Clock(rate, hop, self._offset, centred=settings.center)
        self.output = structs.replace(self.output, clock=clock)
        self._window_values = hann_window(settings.win_length, size)
        self._tables["filters"] = filters = _filters(settings)
        if empty := int((~filters.any(axis=0)).sum()):
            self.warnings = [f"{empty} of its mel filters cover no frequency; lower `bins`, or raise `n_fft`"]

    def load(self, device: str, threads: int) -> None:
        super().load(device, threads)
        mel, filters = self.mel, self._tables["filters"]
        under_root = mel.epsilon if mel.power == 1 else None
        self.kernel = None
        if device == "cpu":
            self.kernel = kernel_for(self._settings, self._window_values, filters, mel.floor, under_root)

    def _padded(self, wave: np.ndarray) -> np.ndarray:
        size = (self.num_frames(len(wave)) - 1) * self._hop + self.mel.n_fft
        return np.pad(wave, self.margin, "reflect")[:size]

    def _compute(self, signal: Array) -> Array:
        values = self.kernel(signal) if self._xp is np and self.kernel else super()._compute(signal)
        return values * self._log_scale if self.mel.log10 else values

    def _from_spectrum(self, squares: Array, out: Array) -> None:
        spectrum = self._spectrum(squares)
        if self.mel.power == 1:
            spectrum = self._xp.sqrt(spectrum + self.mel.epsilon)
        out[:] = self._xp.log((spectrum @ self._on_device["filters"]).clip(min=self.mel.floor))
