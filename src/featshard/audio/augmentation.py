"""Makes the waveform of a copy that `augment` drew: first the room, and then the noise."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import msgspec
import numpy as np
from msgspec import structs

from featshard.audio import decode, long
from featshard.audio.recent import Recent
from featshard.audio.room import Room
from featshard.audio.sound import Audio
from featshard.errors import ItemError, plural
from featshard.items import Augmentation, Item, Origin, audio_files, audio_spec, files_stamp

Load = Callable[[Item], Audio]
Samples = np.ndarray | long.LongSamples  # here always of shape (samples, channels)

_FULL_SCALE = 1 - 2**-15  # the most that 16 bits hold
_SNR_TOLERANCE = 0.01  # decibels
_GAIN_STEPS = 20
_WHOLE_NOISE_SECONDS = 30  # of a longer file, only the stretch that is needed is read
_MAX_RESPONSE_SECONDS = 60
_KEPT_BYTES = 64 << 20
_rooms: Recent[Room] = Recent(4, _KEPT_BYTES, lambda room: room.nbytes)
_noises: Recent[np.ndarray] = Recent(2, _KEPT_BYTES, lambda samples: samples.nbytes)


def augmented(original: Audio, drawn: Augmentation, load: Load) -> Audio:
    """Return the copy. It has the original's rate and length, and is in step with it."""
    rate, warnings = original.rate, original.warnings
    speech = _stored(original.blocks_at(rate) if original.is_long else [original.samples], original.is_long)
    peak = _peak(speech)
    limit = np.float32(max(peak, _FULL_SCALE))  # a mixture or a float file may pass full scale by itself
    if drawn.response:
        with _blaming("room response", drawn.response):
            room = _rooms.get(_key(drawn.response, rate), partial(_room, drawn.response, rate, load))
        if not room.has_direct_sound:
            warnings.append(f"its room response {drawn.response.id!r} has no clear peak, and may be noise")
        speech = _reverberated(speech, room)
    clean = speech
    if drawn.noise and not peak:
        warnings.append("it is all silence, which has no SNR, so no noise was added")
    elif drawn.noise:
        with _blaming("noise", drawn.noise):
            noise = _audible_noise(drawn.noise, drawn.noise_start, speech, rate, load, warnings)
        speech = _with_noise(clean, noise, drawn.snr, limit, warnings)
    if _peak(speech) > limit:
        clipped = sum(int(np.count_nonzero(np.abs(block) > limit)) for block in _blocks(speech))
        warnings.append(f"{plural(clipped, 'sample')} passed full scale at `augment` and were clipped")
        speech = _each(lambda block: block.clip(-limit, limit), speech)
    if original.recorded.ndim == 1:
        speech = _each(np.ravel, speech, shape=(len(speech),))
    return structs.replace(original.with_samples(speech), speed=1.0)


@contextmanager
def _blaming(role: str, item: Item) -> Iterator[None]:
    try:
        yield
    except ItemError as error:
        raise ItemError(f"its {role} {item.id!r} ({item.audio}): {error}") from None


def _key(item: Item, rate: int) -> tuple[object, ...]:
    return msgspec.json.encode(audio_spec(item)), files_stamp(audio_files(item), "/"), rate


def _room(item: Item, rate: int, load: Load) -> Room:
    response = load(item)
    if response.duration > _MAX_RESPONSE_SECONDS:
        raise ItemError(
            f"it lasts {response.duration:.0f} s, and a room response at most {_MAX_RESPONSE_SECONDS} s; "
            "leave it out with `max_duration`"
        )
    samples = response.at(rate)
    if not samples.any():
        raise ItemError("it is all silence; remove it")
    return Room(samples.reshape(len(samples), -1))


def _reverberated(speech: Samples, room: Room) -> Samples:
    """The result has the energy that the speech had."""
    heard = _stored(room.convolved(_blocks(speech), len(speech)), isinstance(speech, long.LongSamples))
    gain = np.float32(math.sqrt(_energy(speech) / (_energy(heard) or 1.0)))
    return _each(partial(np.multiply, gain), heard)


def _audible_noise(
    item: Item, start: float, speech: Samples, rate: int, load: Load, warnings: list[str]
) -> Samples:
    """Return as much noise as there is speech. No gain could lift a stretch of digital silence."""
    seconds, stretch = _open_noise(item, rate, load)
    step = len(speech) / rate
    for tried in range(math.ceil(seconds / step)):
        at = (start + tried * step) % seconds
        noise = _stored(stretch(at, len(speech)), isinstance(speech, long.LongSamples))
        if _energy(noise):
            if tried:
                warnings.append(f"its noise {item.id!r} is silent at {start:g} s, so it starts at {at:.3f} s")
            return noise
    raise ItemError("it is all silence; remove it")


def _open_noise(
    item: Item, rate: int, load: Load
) -> tuple[float, Callable[[float, int], Iterator[np.ndarray]]]:
    """Return its seconds, and a function from a start and a count to blocks. At its end it starts over."""
    key, origin = _key(item, rate), item.origin or Origin()
    changes = (
        origin.effects or origin.averaged or origin.samples or origin.trim or origin.loudness is not None
    )
    is_plain = not (changes or item.sources or item.speed != 1)
    exact = decode.exact_length(item, "/") if is_plain and key not in _noises else None
    if exact and exact[0] > _WHOLE_NOISE_SECONDS * exact[1]:
        return exact[0] / exact[1], partial(_read_stretch, item, exact[0] / exact[1], rate, load)
    samples = _noises.get(key, lambda: load(item).at(rate))
    if not len(samples):
        raise ItemError(f"it has no samples at {rate} Hz; remove it")
    return len(samples) / rate, lambda start, count: _looped(samples, round(start * rate), count)


def _read_stretch(
    item: Item, seconds: float, rate: int, load: Load, start: float, count: int
) -> Iterator[np.ndarray]:
    while count:
        if seconds - start >= 0.001:
            duration = min(seconds - start, count / rate + 0.01)
            for block in load(structs.replace(item, start=item.start + start, duration=duration)).blocks_at(
                rate
            ):
                if len(part := block[:count]):
                    count -= len(part)
                    yield part
        start = 0.0


def _looped(samples: np.ndarray, first: int, count: int) -> Iterator[np.ndarray]:
    for start, size in long.spans(first, count, 1):
        head = samples[start % len(samples) :][:size]
        yield head
        if size > len(head):
            yield np.resize(samples[: size - len(head)], (size - len(head), *samples.shape[1:]))


def _with_noise(
    speech: Samples, noise: Samples, snr: float, limit: np.float32, warnings: list[str]
) -> Samples:
    """Clipping takes away some of the noise. The gain makes up for that, so that the copy has `snr`."""

    def mixed(gain: float) -> Samples:
        return _each(lambda clean, added: clean + np.float32(gain) * added, speech, noise)

    wanted = _energy(speech) * 10 ** (-snr / 10)
    first_gain = gain = math.sqrt(wanted / (_energy(noise) * speech.shape[1] / noise.shape[1]))
    if _peak(mix := mixed(gain)) <= limit:
        return mix
    misses = []
    for _ in range(_GAIN_STEPS):
        added = _energy(_each(lambda noisy, clean: noisy.clip(-limit, limit) - clean, mix, speech))
        misses.append(10 * math.log10((wanted + 1e-30) / (added + 1e-30)))
        if abs(misses[-1]) <= _SNR_TOLERANCE:
            return mix
        mix = mixed(gain := gain * 10 ** (min(misses[-1], 3) / 20))
    warnings.append(
        f"clipping puts its SNR at {snr + misses[0]:.1f} dB, not {snr:g}; lower the source's `loudness`"
    )
    return mixed(first_gain)


def _blocks(samples: Samples) -> Iterator[np.ndarray]:
    return samples.blocks() if isinstance(samples, long.LongSamples) else iter([samples])


def _stored(blocks: Iterable[np.ndarray], is_long: bool) -> Samples:
    """Join blocks. Those of a long item go to a temporary file, and are all cut alike on the way back."""
    frames = (block.reshape(len(block), -1) for block in blocks if len(block))
    if not is_long:
        return parts[0] if len(parts := list(frames)) == 1 else np.concatenate(parts)
    buffer = long.SampleBuffer()
    for block in frames:
        buffer.add(block)
    kept = buffer.finish()
    return long.LongSamples(
        kept.shape, lambda: (kept[first : first + size] for first, size in long.spans(0, len(kept), 1))
    )


def _each(change: Callable[..., np.ndarray], *inputs: Samples, shape: tuple[int, ...] = ()) -> Samples:
    """Apply a function to the blocks of several inputs, side by side."""
    if isinstance(inputs[0], np.ndarray):
        return change(*inputs)
    return long.LongSamples(shape or inputs[0].shape, lambda: map(change, *map(_blocks, inputs)))


def _energy(samples: Samples) -> float:
    # Not by BLAS, whose sums differ between machines and numbers of threads.
    return sum(float(np.square(block).sum()) for block in _blocks(samples))


def _peak(samples: Samples) -> float:
    return max(max(float(block.max()), -float(block.min())) for block in _blocks(samples))
