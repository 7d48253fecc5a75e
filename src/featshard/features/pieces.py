"""Items that reach an extractor in pieces: channel by channel, or block by block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from featshard import audio
from featshard.errors import FeatshardError
from featshard.extractors.base import Example
from featshard.extractors.records import Clock
from featshard.features.feature import Feature
from featshard.format import encodings

Result = Any  # an array, a str, a list of marks, or the ItemError that refuses the item


class Channels(NamedTuple):
    """The extractor's input for each channel of an item."""

    inputs: list[Any]


class Blocks(NamedTuple):
    """A long item, which is prepared only as its blocks are read."""

    example: Example
    clock: Clock
    reach: int


def each_channel(example: Example, feature: Feature) -> list[Example]:
    count = example.channels or 1
    sounds: Sequence[audio.Audio | None] = example.audio.split() if example.audio else [None] * count

    def of_channel(array: np.ndarray, source: Feature, channel: int) -> np.ndarray:
        return (
            np.take(array, channel, int(source.output.framed and array.ndim > 1))
            if source.reads_audio
            else array
        )

    pairs = list(zip(example.arrays, feature.inputs, strict=True))
    return [
        replace(
            example,
            audio=sound,
            arrays=[of_channel(*pair, channel) for pair in pairs],
            channels=None,
            resampled={},
        )
        for channel, sound in enumerate(sounds)
    ]


def stacked(channels: Sequence[Sequence[Result]], features: Sequence[Feature], name: str) -> list[Result]:
    """Join each feature's arrays, with the channel after the frame."""
    results: list[Result] = []
    for place, feature in enumerate(features):
        arrays = [channel[place] for channel in channels]
        if feature.kind != "array" or len({array.shape for array in arrays}) > 1:
            cause = "has another length on" if feature.kind == "array" else f"gives {feature.kind} for"
            raise FeatshardError(
                f"item {name!r}: {feature.name!r} {cause} each channel, so `channel: all` "
                "cannot join them. Give each channel a source of its own, as in `channel: 0`."
            )
        results.append(np.stack(arrays, int(feature.output.framed and arrays[0].ndim > 0)))
    return results


def in_blocks(
    item: Blocks, features: Sequence[Feature], compute: Callable[[Example], list[Result]]
) -> list[Result]:
    """Compute overlapping blocks, and keep the frames that no block's edge has touched."""
    sound, rate, hop = item.example.audio, item.clock.sample_rate, int(item.clock.hop)
    assert sound is not None
    total, margin = audio.num_samples(sound.duration, rate), -(-item.reach // hop)
    frames, arrays = item.clock.frames(total) or 0, list[np.ndarray]()
    wave: np.ndarray | None = None
    first = done = 0  # the frame where `wave` starts, and the frames that are computed
    for block in sound.blocks_at(rate):
        wave = block if wave is None else np.concatenate([wave, block])
        end = frames if first * hop + len(wave) == total else first + len(wave) // hop - margin
        if end <= done:
            continue
        results = compute(replace(item.example, audio=audio.Audio(wave, rate, bits=sound.bits), resampled={}))
        for place, (feature, found) in enumerate(zip(features, results, strict=True)):
            kept = encodings.converted(found[done - first : end - first], feature.dtype)
            if not done:
                arrays.append(np.empty((frames, *kept.shape[1:]), kept.dtype))
            arrays[place][done:end] = kept
        passed = max(0, end - margin - first)
        wave, first, done = wave[passed * hop :], first + passed, end
    return arrays
