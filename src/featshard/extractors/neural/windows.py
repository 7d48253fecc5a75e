"""Long audio through a model: overlapping windows, each of which gives its middle frames."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from featshard.extractors.base import Computed, ModelSettings, Wait
from featshard.extractors.records import Input

MAX_WHOLE_SECONDS = 600.0
MEMORY_BUDGET = 12e9  # bytes that one item's activations may take
Start = Callable[[Sequence[np.ndarray]], Wait]


class WindowSettings(ModelSettings, frozen=True, kw_only=True):
    window_seconds: Annotated[float, Meta(ge=1, le=1e5)] | None = None
    overlap_seconds: Annotated[float, Meta(ge=0)] | None = None  # None: a fifth of the window
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.overlap_seconds is not None and self.overlap_seconds > (self.window_seconds or -1) / 2:
            raise ValueError("`overlap_seconds` needs `window_seconds` of at least twice as much")


def spans(frames: int, window: int, overlap: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's first frame, and the frames that it gives. The last one ends with the audio."""
    starts = [*range(0, frames - window, window - overlap), frames - window]
    cuts = [
        0,
        *((start + window + following) // 2 for start, following in itertools.pairwise(starts)),
        frames,
    ]
    return zip(starts, cuts, cuts[1:], strict=False)


@dataclass
class Windows:
    settings: WindowSettings
    rate: int
    hop: int
    field: int  # the samples of one frame
    num_frames: Callable[[int], int]
    seconds_at_once: float = 240.0  # of one item's windows, on a GPU

    def input(self, min_samples: int, max_seconds: float) -> Input:
        """`max_seconds` fit in memory whole."""
        if self.settings.window_seconds or math.isinf(max_seconds):
            return Input(sample_rate=self.rate, min_samples=min_samples)
        return Input(
            sample_rate=self.rate,
            min_samples=min_samples,
            max_seconds=min(max_seconds, MAX_WHOLE_SECONDS),
            too_long="set `window_seconds` on the feature, or cut the item into segments",
        )

    def start(self, start: Start, waves: Sequence[np.ndarray], on_gpu: bool) -> Wait:
        if self.settings.window_seconds is None:
            return start(waves)
        window = round(self.settings.window_seconds * self.rate / self.hop)
        fits = [self.num_frames(len(wave)) <= window for wave in waves]
        short = [wave for wave, whole in zip(waves, fits, strict=True) if whole]
        if len(short) == len(waves):
            return start(waves)
        wait_for_short = start(short) if short else list
        long = [self._start_long(start, w, window, on_gpu) for w, f in zip(waves, fits, strict=True) if not f]

        def wait() -> list[Computed]:
            alone, joined = zip(*wait_for_short(), strict=True), (wait_for_one() for wait_for_one in long)
            by_item = [next(alone if whole else joined) for whole in fits]
            return [list(arrays) for arrays in zip(*by_item, strict=True)]

        return wait

    def _start_long(
        self, start: Start, wave: np.ndarray, window: int, on_gpu: bool
    ) -> Callable[[], Sequence[np.ndarray]]:
        """Start on an item's windows. What is returned waits, and gives its array for each feature."""
        seconds, frames = self.settings.overlap_seconds, self.num_frames(len(wave))
        overlap = window // 5 if seconds is None else round(seconds * self.rate / self.hop)
        pieces, kept = [], []
        for origin, first, last in spans(frames, window, overlap):
            end = len(wave) if last == frames else (origin + window - 1) * self.hop + self.field
            pieces.append(wave[origin * self.hop : end])
            kept.append(slice(first - origin, last - origin))
        parts: list[list[np.ndarray]] = []

        def collect(wait_for_some: Wait) -> None:
            """Copy the frames, so that an item's windows never lie in pinned memory all at once."""
            for arrays in zip(*wait_for_some(), strict=True):
                parts.append([array[kept[len(parts)]].copy() for array in arrays])

        waits = self._start_pieces(start, pieces, on_gpu)
        pending = next(waits)
        for following in waits:
            collect(pending)
            pending = following

        def wait() -> list[np.ndarray]:
            collect(pending)
            return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

        return wait

    def _start_pieces(self, start: Start, pieces: list[np.ndarray], on_gpu: bool) -> Iterator[Wait]:
        while pieces:
            count = max(1, int(self.seconds_at_once * self.rate / len(pieces[0])) if on_gpu else 1)
            some = pieces[:count]
            try:
                yield start(some)
                pieces = pieces[count:]
            except sys.modules["torch"].OutOfMemoryError:
                if len(some) == 1:
                    raise
                self.seconds_at_once = len(some) / 2 * len(some[0]) / self.rate
