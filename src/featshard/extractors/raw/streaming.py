"""Reads a waveform span by span, so that hours of audio never lie in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from featshard import audio
from featshard.audio.long import LongSamples
from featshard.extractors.base import Example, Extractor

Wave = np.ndarray | LongSamples


def checked_wave(extractor: Extractor, example: Example) -> Wave:
    """Return an item's samples at the extractor's rate, or raise ItemError."""
    sound, rate = example.audio, extractor.input.sample_rate or 0
    if sound and sound.is_long:
        return LongSamples((audio.num_samples(sound.duration, rate),), lambda: sound.blocks_at(rate))
    extractor.check(wave := example.wave(rate))
    return wave


class Reader:
    """Reads spans that may overlap, each starting no earlier than the one before."""

    def __init__(self, wave: Wave) -> None:
        self._blocks = wave.blocks() if isinstance(wave, LongSamples) else iter([wave])
        self._held, self._first = np.empty(0, np.float32), 0

    def read(self, start: int, end: int) -> np.ndarray:
        """Return the samples of the span that the waveform has."""
        while self._first + len(self._held) < end and (block := next(self._blocks, None)) is not None:
            passed = min(start - self._first, len(self._held))
            rest, self._first = self._held[passed:], self._first + passed
            self._held = np.concatenate([rest, block]) if len(rest) else block
        return self._held[start - self._first : end - self._first]


def read_spans(wave: Wave, spans: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
    reader = Reader(wave)
    return (reader.read(start, end) for start, end in spans)


def quiet_pieces(wave: Wave, most: int, rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start and the samples of pieces of at most `most` samples, cut at the quietest points."""
    reader, start = Reader(wave), 0
    while len(wave) - start > most:
        samples, first = reader.read(start, start + most), most // 2
        last = min(most, len(wave) - start - most // 6)  # a scrap at the end would give a model too little
        cut = first + quietest_sample(samples[first:last], rate)
        yield start, samples[:cut]
        start += cut
    yield start, reader.read(start, len(wave))


def quietest_sample(samples: np.ndarray, rate: int) -> int:
    """Return the middle of the quietest fifth of a second, which is longer than any stop's closure."""
    frame = rate // 50
    return frame * quietest(samples[: len(samples) // frame * frame].reshape(-1, frame).var(1), 10)


def quietest(power: np.ndarray, width: int) -> int:
    """Return the middle of the `width` frames with the least power; the last of equals."""
    width = min(width, len(power))
    sums = np.convolve(power, np.ones(width), "valid")
    return len(sums) - 1 - int(sums[::-1].argmin()) + width // 2
