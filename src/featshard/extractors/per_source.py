"""`source_feats`: a feature of each source of a mixture, alone and unscaled, joined along time."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Example, Extractor
from featshard.extractors.records import ITEMWISE, Output

FEATS, OFFSETS = "source_feats", "source_feat_offsets"


class PerSource(Extractor):
    tag: ClassVar[str]  # part of stored recipes

    def __init__(self, inner: Extractor) -> None:
        rate, reads = inner.input.sample_rate, inner.input
        if not rate or reads.text or reads.columns or reads.arrays or inner.output.encoding:
            rate = None
        if rate is None or inner.num_frames(rate) is None:
            raise FeatshardError("`source_feats` needs a feature with frames that is computed from audio.")
        self.inner, self.input = inner, structs.replace(inner.input, per_source=True)
        self.fingerprint = self.fingerprint_with(inner.fingerprint)

    def fingerprint_with(self, inner: str | None) -> str:
        return f"{self.tag} {self.inner.version} {inner}"

    def prepare(self, example: Example) -> Any:
        parts = [Example(sound, warnings=example.warnings) for sound in example.sources] or [example]
        return [self.inner.prepare(part) for part in parts]

    def seconds(self, waves: Any) -> float:
        return len(waves) * max(map(self.inner.seconds, waves))


class SourceFeats(PerSource):
    tag = "SourceFeats"

    def __init__(self, inner: Extractor) -> None:
        super().__init__(inner)
        per_second = inner.output.expected_frames("", 1.0)
        self.output = structs.replace(inner.output, clock=None, frames_per_second=per_second)
        self.resources = inner.resources

    def load(self, device: str, threads: int) -> None:
        self.inner.state_folder = self.state_folder
        self.inner.load(device, threads)

    def __call__(self, mixtures: Sequence[Any]) -> list[np.ndarray]:
        arrays = iter(self.inner([wave for waves in mixtures for wave in waves]))
        return [np.concatenate(list(itertools.islice(arrays, len(waves)))) for waves in mixtures]


class SourceOffsets(PerSource):
    """The first row of each source. Frame counts follow from lengths, so no model runs."""

    tag = "SourceOffsets"
    resources = ITEMWISE
    output = Output(frame_shape=(), dtypes=("int32",))

    def prepare(self, example: Example) -> Any:
        rate = self.input.sample_rate or 0
        waves = [sound.at(rate) for sound in example.sources] or [example.wave(rate)]
        for wave in waves:
            self.inner.check(wave)
        return [len(wave) for wave in waves]

    def seconds(self, lengths: Any) -> float:
        return 0.0

    def __call__(self, mixtures: Sequence[Any]) -> list[np.ndarray]:
        counts = ([self.inner.num_frames(length) or 0 for length in lengths] for lengths in mixtures)
        return [np.cumsum([0, *frames[:-1]]) for frames in counts]


ROLES: dict[str, type[PerSource]] = {FEATS: SourceFeats, OFFSETS: SourceOffsets}
