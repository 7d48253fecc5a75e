"""`source_feats`: a feature of each source of a mixture, alone and unscaled, joined along time."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from featshard.audio import Audio
from featshard.errors import FeatshardError
from featshard.extractors.base import Extractor

FEATS, OFFSETS = "source_feats", "source_feat_offsets"


class _PerSource(Extractor):
    per_source = True

    def __init__(self, inner: Extractor) -> None:
        if inner.reads != "audio" or inner.encoding or inner.num_frames(inner.sample_rate or 0) is None:
            raise FeatshardError("`source_feats` needs a feature with frames that is computed from audio.")
        self._inner, self.sample_rate = inner, inner.sample_rate
        self.fingerprint = f"{type(self).__name__} {inner.version} {inner.fingerprint}"

    def prepare(self, sounds: Any) -> Any:
        return [self._inner.prepare(sound) for sound in ([sounds] if isinstance(sounds, Audio) else sounds)]

    def check(self, waves: Any) -> None:
        for wave in waves:
            self._inner.check(wave)

    def seconds(self, waves: Any) -> float:
        return len(waves) * max(map(self._inner.seconds, waves))


class SourceFeats(_PerSource):
    def __init__(self, inner: Extractor) -> None:
        super().__init__(inner)
        self.shape, self.dtypes, self.pad_value = inner.shape, inner.dtypes, inner.pad_value
        self.prefers_gpu, self.single_threaded = inner.prefers_gpu, inner.single_threaded

    def load(self, device: str, threads: int) -> None:
        self._inner.load(device, threads)

    def expected_frames(self, text: str, duration: float) -> float:
        return self._inner.expected_frames(text, duration)

    def __call__(self, mixtures: Sequence[Any]) -> list[np.ndarray]:
        arrays = iter(self._inner([wave for waves in mixtures for wave in waves]))
        return [np.concatenate(list(itertools.islice(arrays, len(waves)))) for waves in mixtures]


class SourceOffsets(_PerSource):
    """The first row of each source. Frame counts follow from lengths, so no model runs."""

    single_threaded = True
    dtypes = ("int32",)
    shape = (None,)

    def __call__(self, mixtures: Sequence[Any]) -> list[np.ndarray]:
        counts = ([self._inner.num_frames(len(wave)) or 0 for wave in waves] for waves in mixtures)
        return [np.cumsum([0, *frames[:-1]]) for frames in counts]
