"""Stretches of speech, by Silero VAD."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, structs
from numpy.lib.stride_tricks import sliding_window_view

from featshard.extractors.base import Context
from featshard.extractors.raw import streaming
from featshard.extractors.raw.packaged import PackagedWeights
from featshard.extractors.raw.parts import WithParts
from featshard.extractors.raw.streaming import Wave
from featshard.extractors.records import MARKS, Clock, Input, Output, Resources
from featshard.format.marks import Mark
from featshard.util.extras import optional
from featshard.util.settings import Settings

WEIGHTS = PackagedWeights(
    "silero-vad==6.3", "silero_vad", "data/silero_vad_16k_sequence.onnx", "4a384dbaf19c4ea7", "vad"
)
RATE, FRAME = 16_000, 512
_CONTEXT = 64  # samples of the frame before
_BLOCK = 256 * FRAME
_HYSTERESIS = 0.15  # speech ends this far under the threshold
_ONSET_FRAMES = 6  # for which the start of a tone can pass for speech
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


class Silero:
    """Threads may share one."""

    def __init__(self) -> None:
        runtime = optional("onnxruntime", "vad", "`vad`")
        options = runtime.SessionOptions()
        options.inter_op_num_threads = options.intra_op_num_threads = 1
        self._session = runtime.InferenceSession(WEIGHTS.path(), options, ["CPUExecutionProvider"])

    def __call__(self, wave: Wave) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability of speech in each frame, and the frame's power."""
        blocks = [(found, frames[:, _CONTEXT:].var(1)) for found, frames in self._blocks(wave, _BLOCK)]
        probabilities, powers = zip(*blocks, strict=True)
        return np.concatenate(probabilities), np.concatenate(powers)

    def hears_speech(self, samples: np.ndarray) -> bool:
        """Say whether there is any. Silero misses faint speech, so that is tried again, louder."""
        peak = float(np.abs(samples - samples.mean()).max())
        forms = [samples, (samples - samples.mean()) * (0.5 / peak)] if 0 < peak < 0.25 else [samples]
        least = max(1, min(_ONSET_FRAMES + 1, len(samples) // FRAME // 2))
        for form in forms:
            counts = ((found >= 0.5).sum() for found, _ in self._blocks(form, 32 * FRAME))
            if any(total >= least for total in itertools.accumulate(counts)):
                return True
        return False

    def _blocks(self, wave: Wave, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the probabilities of some frames, and their samples."""
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        before = np.zeros(_CONTEXT, np.float32)
        for block in streaming.read_spans(wave, ((n, n + size) for n in range(0, len(wave), size))):
            samples = np.concatenate([before, block, np.zeros(-len(block) % FRAME)], dtype=np.float32)
            frames = np.ascontiguousarray(sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME])
            found, hidden, cell = self._session.run(
                ["speech_probs", "hn", "cn"], {"input": frames, "h": hidden, "c": cell}
            )
            yield found.reshape(-1), frames
            before = samples[-_CONTEXT:]


class Vad(WithParts):
    Settings = VadSettings
    input = Input(sample_rate=RATE)
    resources = Resources(gpu="never", extras=True, itemwise=True, start_seconds=1.0, cpu_speed=400.0)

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
