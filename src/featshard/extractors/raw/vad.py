"""Stretches of speech, by Silero VAD."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, structs

from featshard.extractors.base import Context
from featshard.extractors.raw import streaming
from featshard.extractors.raw.parts import WithParts
from featshard.extractors.raw.silero import FRAME, RATE, WEIGHTS, Silero
from featshard.extractors.raw.streaming import Wave
from featshard.extractors.records import MARKS, Clock, Input, Output, Resources
from featshard.format.marks import Mark
from featshard.util.settings import Settings

_HYSTERESIS = 0.15  # speech ends this far under the threshold
_QUIET_FRAMES = 3  # a pause is longer than the closure of a stop
_Seconds = Annotated[float, Meta(ge=0, le=3600)]
Span = tuple[int, int]  # in samples


class VadSettings(Settings, frozen=True, kw_only=True):
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    min_speech: _Seconds = 0.25
    min_silence: _Seconds = 0.1
    pad: _Seconds = 0.03
    max: Annotated[float, Meta(ge=0.25, le=1e6)] | None = None
    probabilities: bool = False


class Vad(WithParts):
    Settings = VadSettings
    input = Input(sample_rate=RATE)
    resources = Resources(gpu="never", extras=True, itemwise=True, start_seconds=1.0, cpu_speed=800.0)

    def __init__(self, settings: VadSettings, context: Context) -> None:
        outputs = {
            "": structs.replace(MARKS, frames_per_second=20.0),
            "probabilities": Output(frame_shape=(), clock=Clock(RATE, FRAME, FRAME - 1)),
        }
        super().__init__(settings, context, outputs, WEIGHTS.digest)
        self._settings = settings

    @classmethod
    def parts(cls, settings: VadSettings) -> tuple[str, ...]:
        return ("probabilities",) if settings.probabilities else ()

    def load(self, device: str, threads: int) -> None:
        self._silero = Silero()

    def compute(self, values: Sequence[Wave]) -> list[dict[str, Any]]:
        return [self._of(wave) for wave in values]

    def _of(self, wave: Wave) -> dict[str, Any]:
        probabilities, power = self._silero(wave)
        if not np.isfinite(probabilities).all():
            raise ValueError("the samples are so far over full scale that Silero gives no probability")
        spans = speech_spans(probabilities, len(wave), self._settings)
        if most := self._settings.max:
            spans = [piece for span in spans for piece in split(span, power, int(most * RATE))]
        marks = [
            Mark(
                start=start / RATE,
                end=end / RATE,
                label="speech",
                score=round(float(probabilities[start // FRAME : -(-end // FRAME)].mean()), 3),
            )
            for start, end in spans
        ]
        return {"": marks, "probabilities": probabilities}


def speech_spans(probabilities: np.ndarray, num_samples: int, settings: VadSettings) -> list[Span]:
    """Return the spans that Silero's `get_speech_timestamps` finds with these settings."""
    spans = [
        (start, end)
        for start, end in _runs(probabilities, num_samples, settings)
        if end - start > settings.min_speech * RATE
    ]
    pad = round(settings.pad * RATE)
    middles = [(end + start) // 2 for (_, end), (start, _) in itertools.pairwise(spans)]
    limits = itertools.pairwise([0, *middles, num_samples])
    return [
        (max(first, start - pad), min(last, end + pad))
        for (start, end), (first, last) in zip(spans, limits, strict=False)
    ]


def _runs(probabilities: np.ndarray, num_samples: int, settings: VadSettings) -> Iterator[Span]:
    low = max(settings.threshold - _HYSTERESIS, 0.01)
    start = pause = None
    for sample, probability in zip(itertools.count(0, FRAME), map(float, probabilities), strict=False):
        if probability >= settings.threshold:
            start, pause = sample if start is None else start, None
        elif probability < low and start is not None:
            pause = pause or sample
            if sample - pause >= settings.min_silence * RATE:
                yield start, pause
                start = pause = None
    if start is not None:
        yield start, num_samples


def split(span: Span, power: np.ndarray, most: int) -> Iterator[Span]:
    """Cut a span at its quietest points, into pieces of at most `most` samples."""
    start, end = span
    least = min(RATE, most // 4)  # its own ends are quiet too, and are no place for a cut
    while end - start > most:
        first, last = -(-(start + least) // FRAME), min(start + most, end - least) // FRAME
        cut = (first + streaming.quietest(power[first:last], _QUIET_FRAMES)) * FRAME + FRAME // 2
        yield start, cut
        start = cut
    yield start, end
