"""Finds out how to call a model, how many frames it gives, and how it may be batched."""

import bisect
import functools
import itertools
import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from featshard.errors import FeatshardError
from featshard.extractors.neural import loading, runtime
from featshard.extractors.neural.generic import driver
from featshard.extractors.neural.generic.driver import Driver
from featshard.extractors.neural.generic.model import Batched, Limits
from featshard.extractors.neural.generic.record import OWN_CLASS, Frames, Part, Probe, Request
from featshard.extractors.neural.network import speech_sample

Count = Callable[[int], int]  # from samples to frames
# Relative L2 of each frame, in a batch and alone. Rounding stays under it, and padding does not.
_SAME = 2e-4
_LONGEST_SECONDS = 60  # that a model with an output of one shape is tried on
log = logging.getLogger("featshard")


class _Undrivable(Exception):
    pass


def probe(folder: Path, name: str, request: Request) -> Probe:
    processor = driver.feature_extractor(folder, request)
    loaded = driver.load(folder, request)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            loading.quiet(),
            runtime.computing("cpu"),
            runtime.torch.random.fork_rng(devices=[]),
        ):
            part, call = _first_call_that_works(loaded, processor, request)
            return _measured(call, part, request)
    except _Undrivable as error:
        kind = "`codec`" if request.task == "tokens" else "`ssl`"
        raise FeatshardError(f"{kind} cannot run {name}: {error}. {OWN_CLASS}") from None


def _speech(samples: int, start: int = 0) -> np.ndarray:
    return np.resize(speech_sample()[9000 + start :], samples)


def _first_call_that_works(
    loaded: loading.Unchecked, processor: Any, request: Request
) -> tuple[Part, Driver]:
    model, problems = loaded.model, []
    if not getattr(processor, "sampling_rate", None):
        raise _Undrivable(f"its {type(processor).__name__} states no sample rate")
    if request.task == "tokens" and not hasattr(model, "encode"):
        raise _Undrivable(f"{type(model).__name__} has no method `encode`")
    parts: list[Part] = ["audio_encoder", "base_model", "encoder"] if request.task == "states" else ["whole"]
    # A mask of input frames does not suit an encoder whose parent would work out another from it.
    for part, masks in itertools.product(parts, (True, False)):
        if (path := driver.path_of(model, part)) is None:
            continue
        call = Driver(model.get_submodule(path), processor, request, masks)
        try:
            call([_speech(processor.sampling_rate)])
        except MemoryError:
            raise
        except Exception as error:  # the model's own
            log.debug("calling the %s failed", part, exc_info=True)
            problems.append(f"{type(call.module).__name__} failed on a second of audio ({_cause(error)})")
            continue
        driver.module_of(loaded, part)  # checks its weights
        return part, call
    raise _Undrivable(problems[0])


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


def _measured(call: Driver, part: Part, request: Request) -> Probe:
    rate, hidden = call.processor.sampling_rate, request.task == "states"
    short, long = rate + 7, 3 * rate + 11

    @functools.cache
    def shapes(samples: int) -> list[tuple[int, ...]]:
        try:
            return [tuple(getattr(one, "shape", ())) for one in call([_speech(samples)], hidden=hidden)]
        except MemoryError:
            raise
        except Exception as error:
            raise _Undrivable(f"it fails on {samples:,} samples ({_cause(error)})") from None

    try:
        shapes(short)
    except _Undrivable:  # it may take no `output_hidden_states`
        hidden = False
    window = longest = None
    if (shape := shapes(short)[-1]) == shapes(long)[-1]:
        if window := getattr(call.processor, "n_samples", None):
            found = [_in_window(call, shape, window) for shape in shapes(short)]
        elif request.task == "states" and len(shape) > 2:
            longest, axis = _most_samples(call), 2 if len(shape) == 3 else 1  # as images have their channels
            found = [Frames(shape[axis], axis, longest, longest - 1)]
        else:
            raise _Undrivable(f"its output has the shape {shape} for any length of audio")
    else:
        found = [_growing(shapes, place, short, long) for place in range(len(shapes(short)))]
    if (last := found[-1]) is None:
        raise _Undrivable(f"no one axis of its output {shapes(short)[-1]} is time")
    outputs = [one for one in found if one] if all(found) else [last]
    config = getattr(call.module, "config", None)
    record = Probe(
        sample_rate=rate,
        min_samples=1,
        part=part,
        masks=call.masks,
        window=window,
        outputs=[(len(list(alike)), frames) for frames, alike in itertools.groupby(outputs)],
        batching="alone",
        longest=longest,
        codebook_size=getattr(config, "codebook_size", None) if request.task == "tokens" else None,
    )
    record = structs.replace(record, min_samples=_fewest_samples(call, record, short))
    if longest:  # CLAP's processor treats one item of each batch, drawn at random, as a long one
        return record
    return _with_batching(call, record, request)


def _most_samples(call: Driver) -> int:
    """Return the length past which the processor drops the end of the audio, or crops it at random."""
    rate = call.processor.sampling_rate

    def loses_audio(samples: int) -> bool:
        other = _speech(samples).copy()
        other[-rate // 50 :] = 0.1 * np.sin(np.arange(rate // 50))
        first, *again, changed = (call.processed([wave]) for wave in (*[_speech(samples)] * 3, other))
        alike = [all(np.array_equal(first[key], one[key]) for key in first) for one in (changed, *again)]
        return alike[0] or not all(alike[1:])

    lengths = range(rate // 10, _LONGEST_SECONDS * rate, rate // 100)
    return lengths[bisect.bisect_left(lengths, True, lo=1, key=loses_audio) - 1]


def _growing(
    shapes: Callable[[int], list[tuple[int, ...]]], place: int, short: int, long: int
) -> Frames | None:
    before, after = shapes(short)[place], shapes(long)[place]
    axes = [axis for axis, (one, other) in enumerate(zip(before, after, strict=True)) if one != other]
    if len(axes) != 1 or axes == [0] or before[0] != 1 or after[axes[0]] < before[axes[0]]:
        return None
    rule = frame_rule(lambda samples: shapes(samples)[place][axes[0]], short, long)
    return Frames(math.prod(before) // before[axes[0]], axes[0], *rule)


def _in_window(call: Driver, shape: tuple[int, ...], window: int) -> Frames | None:
    """As Whisper does, the model sees a fixed length. Only the frames of real audio are kept."""
    if len(shape) != 3 or window % shape[1]:
        return None
    hop = window // shape[1]
    lengths, step = getattr(call.module, "_get_feat_extract_output_lengths", None), call.processor.hop_length

    def stated(samples: int) -> list[int]:
        return np.ravel(lengths(runtime.torch.tensor(-(-samples // step)))).tolist() if lengths else []

    if shape[1] not in stated(window):
        return Frames(shape[2], 1, hop, hop - 1)
    place = stated(window).index(shape[1])
    _, offset = frame_rule(lambda samples: stated(samples)[place], window // 8, window // 4)
    return Frames(shape[2], 1, hop, hop - 1 if offset is None else offset)


def frame_rule(count: Count, short: int, long: int) -> tuple[int | float, int | None]:
    """Return the hop, and the offset with which n samples give (n + offset) // hop frames, if one does."""

    def next_step(samples: int) -> int:
        """Return the fewest samples above these that give more frames."""
        before, reach = count(samples), math.ceil(1.2 * (long - short) / (count(long) - count(short)))
        while count(samples + reach) <= before:
            if (reach := 2 * reach) > 4 * long:
                raise _Undrivable(f"its output stops growing at {samples:,} samples")
        return samples + bisect.bisect_right(range(reach), before, key=lambda more: count(samples + more))

    first = next_step(short)
    hop = next_step(first) - first
    offset, far = count(first) * hop - first, first + (2 * long - first) // hop * hop
    tried = (short, long, first - 1, first + hop, first + 7 * hop - 1, first + 7 * hop, far - 1, far)
    if all(count(samples) == (samples + offset) // hop for samples in tried):
        return hop, offset
    far = next_step(2 * long)
    mean = (far - first) / (count(far) - count(first))
    return int(mean) if mean.is_integer() else mean, None


def _fewest_samples(call: Driver, record: Probe, most: int) -> int:
    layers = range(len(record.frames))
    model = Batched(call, record, layers)

    def works(samples: int) -> bool:
        if any(frames.clock(record.sample_rate).frames(samples) == 0 for frames in record.frames):
            return False
        if record.window:
            return True
        try:
            return all(len(rows) and rows.isfinite().all() for rows in model([_speech(samples)]))
        except Exception:  # the model's own
            return False

    return bisect.bisect_left(range(most), True, lo=1, key=works)


def _with_batching(call: Driver, record: Probe, request: Request) -> Probe:
    layers, last = range(len(record.frames)), record.frames[-1]
    alone, hop = Batched(call, record, layers), math.ceil(last.hop)
    step = (record.sample_rate // hop + 1) * hop - (last.offset or 0)  # where a frame is gained

    def item(place: int, size: int) -> np.ndarray:
        """Loud ones lie beside quiet ones with an offset, to show a norm over the batch or its padding."""
        return _speech(size, 900 * place) / 30 ** (place % 2) + 0.003 * place

    @functools.cache
    def by_itself(place: int, size: int) -> list[Any]:
        return alone([item(place, size)])

    def holds(trial: Probe, *sizes: int) -> bool:
        try:
            found = Batched(call, trial, layers, Limits(math.inf, 9))(
                [item(*one) for one in enumerate(sizes)]
            )
            by_layer = zip(*(by_itself(*one) for one in enumerate(sizes)), strict=True)
            return _same(found, list(map(runtime.torch.cat, by_layer)))
        except MemoryError:
            raise
        except Exception:  # the model's own
            log.debug("a batch of %s items failed", trial.batching, exc_info=True)
            return False

    # Tokens hide small changes, and cutting the padding's frames needs exact counts.
    if request.task != "tokens" and all(frames.offset is not None for frames in record.frames):
        padded, longest = structs.replace(record, batching="padded"), step + 9 * hop - 1
        if holds(padded, longest, step - 1):
            if record.window:
                return padded
            edges = range(0, hop // 2 + 1, math.ceil(hop / 8))
            if (edge := next((n for n in edges if holds(padded, longest, step + n)), None)) is not None:
                within = np.linspace(step + edge, step + hop - 1, 4, dtype=int).tolist()[1:]
                if holds(
                    padded := structs.replace(padded, unpadded=edge), longest, *within, record.min_samples
                ):
                    return padded
    if holds(equal := structs.replace(record, batching="equal"), step, step):
        return equal
    if not _same(by_itself(0, step), alone([item(0, step)])):
        raise _Undrivable("it gives other values each time for the same audio")
    return record


def _same(found: list[Any], expected: list[Any]) -> bool:
    def agree(one: Any, other: Any) -> bool:
        if one.shape != other.shape or not other.is_floating_point():
            return bool(runtime.torch.equal(one, other))
        return bool(((one - other).norm(dim=1) <= _SAME * other.norm(dim=1)).all())

    return all(map(agree, found, expected))
