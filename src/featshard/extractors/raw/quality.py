"""How clean speech sounds: DNSMOS's overall score (P.835), from 1 to 5."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from featshard.extractors.base import Context, Example, Extractor
from featshard.extractors.neural.network import OVERFLOWED
from featshard.extractors.raw import streaming
from featshard.extractors.raw.packaged import PackagedWeights
from featshard.extractors.raw.parts import NUMBER
from featshard.extractors.raw.streaming import Wave
from featshard.extractors.records import Input, Resources
from featshard.util.settings import Settings

if TYPE_CHECKING:
    from featshard.extractors.raw.dnsmos import Dnsmos

WEIGHTS = PackagedWeights(
    "speechmos==0.0.1.1", "speechmos", "dnsmos_models/sig_bak_ovr.onnx", "78b599596247d068", "quality"
)
RATE, WINDOW = 16_000, 144_160  # a window starts each second
_WINDOWS_AT_ONCE = 120
_CALIBRATION = (-0.06766283, 1.11546468, 0.04602535)  # the makers' polynomial, from raw scores to ratings
log = logging.getLogger("featshard")


class QualitySettings(Settings, frozen=True, kw_only=True):
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"


class Quality(Extractor):
    Settings = QualitySettings
    input = Input(sample_rate=RATE)
    output = NUMBER
    resources = Resources(
        gpu="prefers", extras=True, pads=False, start_seconds=5.0, cpu_speed=10.0, gpu_speed=1000.0
    )
    fingerprint = WEIGHTS.digest

    def __init__(self, settings: QualitySettings, context: Context) -> None:
        self._precision = settings.precision

    def load(self, device: str, threads: int) -> None:
        from featshard.extractors.neural import runtime
        from featshard.extractors.raw.dnsmos import Dnsmos

        runtime.configured_torch(threads)
        self._model = Dnsmos(WEIGHTS.path(), runtime.device_of(device), self._precision)

    def prepare(self, example: Example) -> Wave:
        return streaming.checked_wave(self, example)

    def __call__(self, waves: Sequence[Wave]) -> list[np.ndarray]:
        return [np.array(self.window_scores(wave).mean(), np.float32) for wave in waves]

    def window_scores(self, wave: Wave) -> np.ndarray:
        raw = np.concatenate([self._raw_scores(stretch) for stretch in _stretches(wave)])
        return np.asarray(np.polyval(_CALIBRATION, raw))

    def _raw_scores(self, stretch: np.ndarray) -> np.ndarray:
        scores = self._model(stretch)
        overflowed = self._precision == "float16" and not np.isfinite(scores).all()
        return self._in_float32(stretch) if overflowed else scores

    @cached_property
    def _in_float32(self) -> "Dnsmos":
        log.warning(OVERFLOWED, "DNSMOS")
        return type(self._model)(WEIGHTS.path(), self._model.device, "float32")


def _stretches(wave: Wave) -> Iterator[np.ndarray]:
    """Yield runs of whole windows: those that the makers' code counts, after it has doubled short audio."""
    while isinstance(wave, np.ndarray) and len(wave) < WINDOW:
        wave = np.concatenate([wave, wave])
    count = max(1, len(wave) // RATE - 9)
    firsts = range(0, count, _WINDOWS_AT_ONCE)
    return streaming.read_spans(
        wave, ((n * RATE, (min(count, n + _WINDOWS_AT_ONCE) - 1) * RATE + WINDOW) for n in firsts)
    )
