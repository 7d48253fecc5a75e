"""`marks` reads an aligner's phones or words, and `durations` counts their frames."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, structs

from featshard import audio
from featshard.errors import FeatshardError, ItemError, plural
from featshard.extractors.base import Context, Example, Extractor
from featshard.extractors.prosody import FrameGrid, LikeSettings
from featshard.extractors.records import ITEMWISE, MARKS, Input, Output
from featshard.format import marks
from featshard.format.marks import Mark
from featshard.timemarks.files import is_textgrid, read_tier
from featshard.util.settings import Settings

_ON_CPU = structs.replace(ITEMWISE, gpu="never")
_TOLERANCE = 0.1  # seconds by which an aligner's idea of the item's end may be off


class MarksSettings(Settings, frozen=True, kw_only=True):
    locators = ("path",)

    path: Annotated[str, Meta(min_length=1)]
    tier: str | None = None


class Marks(Extractor):
    """It reads the audio too: that tells where `trim` cut, and whether the marks are of this audio."""

    Settings = MarksSettings
    output = MARKS
    resources = _ON_CPU

    def __init__(self, settings: MarksSettings, context: Context) -> None:
        self._settings = settings
        self.input = Input(sample_rate=16_000, marks_path=settings.path)

    def prepare(self, example: Example) -> list[Mark]:
        file, sound = example.mark_file, example.audio
        assert file is not None and sound is not None
        if not file.path:
            raise ItemError(
                f"{self._settings.path} has no TextGrid or CTM for its id or its audio's name{file.hint}; "
                "align it, or leave it out"
            )
        found = []
        for interval in read_tier(file, self._settings.tier, example.warnings):
            start, end = (round(time / file.speed, 9) for time in (interval.start, interval.end))
            found.append(Mark(start=start, end=end, label=interval.text))
            if interval.extra:
                found[-1]["score"] = interval.extra["score"]
        if file.start is not None or sound.trimmed is not None:
            start = (file.start or 0) / file.speed + (sound.trimmed or 0) / file.recorded_speed
            kept = marks.within(found, start, sound.duration)
            if file.start is None and (lost := _labelled(found) - _labelled(kept)):
                example.warnings.append(f"`trim` cut away {plural(lost, 'labelled mark')} of {file.path}")
            return kept
        end = max((mark["end"] for mark in found), default=sound.duration)
        mismatch = f"its marks in {file.path} end at {end:.3f} s, and its audio at {sound.duration:.3f} s"
        if end > sound.duration + marks.OVERHANG:
            raise ItemError(f"{mismatch}; align this audio again")
        is_early = is_textgrid(file.path) and end < sound.duration - _TOLERANCE  # a CTM may leave out silence
        if is_early or end > sound.duration + _TOLERANCE:
            example.warnings.append(mismatch)
        return found

    def seconds(self, value: object) -> float:
        return 0.0

    def __call__(self, values: Sequence[list[Mark]]) -> list[list[Mark]]:
        return list(values)


def _labelled(found: Sequence[Mark]) -> int:
    return sum(bool(mark["label"]) for mark in found)


class Durations(Extractor):
    """Each frame goes to the last mark that has started by its middle, so rounding cannot lose one."""

    Settings = LikeSettings
    output = Output(frame_shape=(), dtypes=("int32", "float32"), frames_per_second=12.0)
    resources = _ON_CPU

    def __init__(self, settings: LikeSettings, context: Context) -> None:
        if not context.inputs:
            raise FeatshardError(
                "`durations` needs `from`: a feature that gives time marks, such as `marks`."
            )
        self._grid = grid = FrameGrid(settings, context)
        self.input = Input(sample_rate=grid.rate, min_samples=grid.min_samples, arrays=1, kinds=("marks",))
        self.fingerprint = grid.fingerprint

    def prepare(self, example: Example) -> np.ndarray:
        assert example.audio is not None
        grid, found = self._grid, example.arrays[0]
        samples = audio.num_samples(example.audio.duration, grid.rate)  # the count needs no resampling
        self.check(np.broadcast_to(np.float32(0), samples))
        if not found:
            raise ItemError("it has no marks, so its frames belong to none; align it, or leave it out")
        starts = np.array([mark["start"] for mark in found])
        if len(early := np.flatnonzero(np.diff(starts) < 0)):
            raise ItemError(f"mark {early[0] + 1} starts before mark {early[0]}; give the marks in order")
        frames = grid.count(samples)
        firsts = np.ceil(np.round((starts[1:] * grid.rate - grid.centre) / grid.hop, 6)).clip(0, frames)
        return np.diff(firsts, prepend=0, append=frames).astype(np.int32)

    def seconds(self, value: object) -> float:
        return 0.0

    def __call__(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(values)
