"""A decoded waveform, and its samples at any rate."""

import functools
import math
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import soxr
import xxhash
from msgspec.structs import replace

from featshard.audio.long import LongSamples
from featshard.format import sums_kernel

RESAMPLER = "soxr-hq"
_FULL_SCALE = 0.999


class Audio(msgspec.Struct):
    # float32 before any change of speed; full scale is 1. Mono, or (samples, channels).
    recorded: np.ndarray | LongSamples
    rate: int
    warnings: list[str] = msgspec.field(default_factory=list)
    bits: int = 16  # the source's depth: 16 (also for less, and for lossy formats), 24 or 32
    speed: float = 1.0  # applied by `at`, so that a new speed and a new rate take one resampling
    known_levels: tuple[float, float] | None = None  # where several speeds share one decoding
    known_checksum: int | None = None
    trimmed: float | None = None  # seconds that a source's `trim` took from the start; None without one
    known_duration: float | None = None  # of the original, where this is a stored copy at another rate

    @property
    def duration(self) -> float:
        return self.known_duration or count_at_speed(len(self.recorded), self.speed) / self.rate

    @property
    def samples(self) -> np.ndarray:
        return self.at(self.rate)

    @property
    def is_long(self) -> bool:
        return isinstance(self.recorded, LongSamples)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield `recorded` in pieces. A long item is never in memory as a whole."""
        return self.recorded.blocks() if isinstance(self.recorded, LongSamples) else iter([self.recorded])

    def with_samples(self, recorded: np.ndarray | LongSamples) -> "Audio":
        return replace(self, recorded=recorded, known_levels=None, known_checksum=None)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] = ()) -> "Audio":
        """Return the audio with each sample changed by itself. The two share one list of warnings."""
        if not isinstance(self.recorded, LongSamples):
            return self.with_samples(change(self.recorded))
        return self.with_samples(
            LongSamples(shape or self.recorded.shape, lambda: map(change, self.blocks()))
        )

    def split(self) -> "list[Audio]":
        """Return each of the channels that `channel: all` kept apart."""
        count, channels = self.recorded.shape
        return [
            self.mapped(functools.partial(np.take, indices=channel, axis=1), (count,))
            for channel in range(channels)
        ]

    def levels(self) -> tuple[float, float]:
        """Return the loudness in decibels of full scale, and the share of samples at full scale."""
        return self.known_levels or self._levels_of(self.blocks())

    def checksum(self) -> int:
        """Return a checksum of all that an extractor can read of this audio."""
        if self.known_checksum is None:
            hasher = self._hasher()
            for block in self.blocks():
                hasher.update(np.ascontiguousarray(block).data)
            return hasher.intdigest()
        return self.known_checksum

    def with_levels_and_checksum(self) -> "Audio":
        """Take the levels and the checksum in one pass, which also finds any fault of the file."""
        hasher = self._hasher()

        def hashed(block: np.ndarray) -> np.ndarray:
            hasher.update(np.ascontiguousarray(block).data)
            return block

        levels = self._levels_of(map(hashed, self.blocks()))
        return replace(self, known_levels=levels, known_checksum=hasher.intdigest())

    def _hasher(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{self.rate} {self.speed} {self.bits} {self.recorded.shape}".encode())

    def _levels_of(self, blocks: Iterator[np.ndarray]) -> tuple[float, float]:
        energy, clipped, count = 0.0, 0, math.prod(self.recorded.shape)
        for block in blocks:
            squares, reached = sums_kernel.levels(block, _FULL_SCALE) or _plain_levels(block.reshape(-1))
            energy, clipped = energy + squares, clipped + reached
        decibels = 10 * math.log10(min(energy / count, 1e30) + 1e-12)
        return round(decibels, 1), round(clipped / count, 6) if clipped else 0.0

    def at(self, rate: int) -> np.ndarray:
        """Return the samples at `rate`: always `num_samples(duration, rate)` of them."""
        recorded = self.recorded
        if isinstance(recorded, np.ndarray) and rate == self.rate and self.speed == 1:
            return recorded
        count = num_samples(self.duration, rate)
        if isinstance(recorded, np.ndarray):
            return _fitted(soxr.resample(recorded, self.rate * self.speed, rate, quality="HQ"), count)
        samples, done = np.empty((count, *recorded.shape[1:]), np.float32), 0
        for block in self.blocks_at(rate):
            samples[done : (done := done + len(block))] = block
        return samples

    def blocks_at(self, rate: int) -> Iterator[np.ndarray]:
        """Yield the same in pieces."""
        if rate == self.rate and self.speed == 1:
            yield from self.blocks()
            return
        others, left = self.recorded.shape[1:], num_samples(self.duration, rate)
        stream = soxr.ResampleStream(self.rate * self.speed, rate, math.prod(others), quality="HQ")
        for block in self.blocks():
            yield (samples := stream.resample_chunk(block)[:left])
            left -= len(samples)
        yield _fitted(stream.resample_chunk(np.empty((0, *others), np.float32), last=True), left)


def _plain_levels(samples: np.ndarray) -> tuple[float, int]:
    is_clipped = max(samples.max(), -samples.min()) >= _FULL_SCALE
    clipped = int(np.count_nonzero(np.abs(samples) >= _FULL_SCALE)) if is_clipped else 0
    with np.errstate(over="ignore"):
        return float(np.dot(samples, samples)), clipped


def _fitted(samples: np.ndarray, count: int) -> np.ndarray:
    if len(samples) >= count:
        return samples[:count]
    return np.concatenate([samples, np.zeros((count - len(samples), *samples.shape[1:]), np.float32)])


def num_samples(duration: float, rate: int) -> int:
    return round(duration * rate)


def count_at_speed(count: int, speed: float) -> int:
    return int(count / speed + 0.5)  # as sox rounds
