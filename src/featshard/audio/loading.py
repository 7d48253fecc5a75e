"""Puts an item's waveform together from its files, effects, mixed sources and speed."""

import math
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from featshard.audio import augmentation, conditioning, decode
from featshard.audio.channels import require_channels
from featshard.audio.recent import Recent
from featshard.audio.sound import Audio, count_at_speed, num_samples
from featshard.errors import ItemError
from featshard.items import Item, Origin, Part, audio_files, audio_spec, files_stamp

_KEPT_SECONDS = 120  # longer items are decoded again for each speed, to bound the memory
_for_other_speeds: Recent[Audio] = Recent(16)


def load(item: Item, root: str) -> Audio:
    """Decode an item. A fault of the file is an ItemError; one of the disk stays an OSError."""
    sound = _conditioned(item, root)
    return sound.with_levels_and_checksum() if sound.is_long else sound


def _conditioned(item: Item, root: str) -> Audio:
    sound = _at_speed(item, root)
    if item.origin and item.origin.loudness is not None:
        sound = conditioning.at_loudness(sound, item.origin.loudness)
    if item.origin and item.origin.augmentation:
        sound = augmentation.augmented(sound, item.origin.augmentation, partial(_conditioned, root="/"))
    return sound


def _at_speed(item: Item, root: str) -> Audio:
    if item.speed == 1 and not _for_other_speeds:
        return _unperturbed(item, root)
    original = _original(item)
    key = (root, msgspec.json.encode(audio_spec(original)), files_stamp(audio_files(item), root))
    if item.speed == 1 and key not in _for_other_speeds:
        return _unperturbed(item, root)
    kept = _for_other_speeds.get(key, lambda: _with_levels(_unperturbed(original, root)))
    if kept.duration > _KEPT_SECONDS:
        _for_other_speeds.drop(key)
    # Other speeds are resampled into new arrays. This one reaches an extractor, which may write to it.
    recorded = kept.recorded.copy() if kept.speed * item.speed == 1 else kept.recorded
    return _faster(replace(kept, recorded=recorded, warnings=list(kept.warnings)), item.speed)


def _with_levels(sound: Audio) -> Audio:
    return replace(sound, known_levels=sound.levels())


def measure(item: Item, root: str) -> float:
    """Return the duration that `load` would give, from the header where that is exact."""
    origin = item.origin
    plain = not item.sources and not (origin and (origin.effects or origin.averaged or origin.trim))
    if plain and (exact := decode.exact_length(item, root)):
        return count_at_speed(exact[0], item.speed) / exact[1]
    return _at_speed(item, root).duration


def trimmed_seconds(item: Item, root: str) -> float:
    """Return the seconds of the recording that `trim` takes from the item's start."""
    if not (item.origin and item.origin.trim):
        return 0.0
    return _unperturbed(_original(item), root).trimmed or 0.0


def estimate_duration(item: Item, root: str) -> float | None:
    """Return the duration that the manifest or the header states, if there is one."""
    if item.stored:
        return item.stored.duration
    if item.sources and item.duration is None:
        lengths = [estimate_duration(part.item, root) for part in item.sources]
        ends = [part.offset + length for part, length in zip(item.sources, lengths, strict=True) if length]
        return max(ends) if len(ends) == len(lengths) else None
    seconds = item.duration if item.duration is not None else decode.stated_duration(item, root)
    effects = item.origin.effects if item.origin else ()
    speed = item.speed * math.prod(value for name, value in effects if name == "speed")
    return None if seconds is None else seconds / speed


def _original(item: Item) -> Item:
    """Undo `items.at_speed` and `augment`: a mixture is mixed first and sped up then."""
    parts = item.sources and [
        replace(part, item=_original(part.item), offset=round(part.offset * item.speed, 9))
        for part in item.sources
    ]
    origin = item.origin and replace(item.origin, augmentation=None)
    return replace(item, speed=1.0, sources=parts, origin=None if origin == Origin() else origin)


def _unperturbed(item: Item, root: str) -> Audio:
    channels = item.origin.averaged if item.origin else ()
    parts = item.sources or [Part(channel, gain=1 / len(channels)) for channel in channels]
    if channels and item.origin and item.origin.channels:
        sound = _side_by_side(parts, root, item.origin.channels)
    else:
        sound = _mix(item, parts, root) if parts else decode.read(item, root)
    for name, value in item.origin.effects if item.origin else ():
        if name == "speed":
            sound = _faster(sound, value)
        elif name == "volume":
            sound = sound.mapped(partial(np.multiply, np.float32(value)))
        else:
            sound = replace(sound, recorded=sound.at(int(value)), rate=int(value), speed=1.0)
    return conditioning.trimmed(sound, item.origin.trim) if item.origin and item.origin.trim else sound


def _side_by_side(parts: list[Part], root: str, wanted: int) -> Audio:
    """Join channels that lie in several files."""
    require_channels(len(parts), wanted)
    sounds = [_load_part(part, root) for part in parts]
    rate = max(sound.rate for sound in sounds)
    waves = [sound.at(rate) for sound in sounds]
    frames = np.zeros((max(map(len, waves)), len(waves)), np.float32)
    for channel, wave in enumerate(waves):
        frames[: len(wave), channel] = wave
    warnings = [warning for sound in sounds for warning in sound.warnings]
    return Audio(frames, rate, warnings, max(sound.bits for sound in sounds))


def _faster(sound: Audio, speed: float) -> Audio:
    sound = replace(sound, speed=sound.speed * speed)
    if not sound.duration:
        raise ItemError("the audio has no samples")
    return sound


def _mix(item: Item, parts: list[Part], root: str) -> Audio:
    """Add the sources at the highest of their rates. Nothing is clipped or normalised."""
    sounds = [_load_part(part, root) for part in parts]
    rate = max(sound.rate for sound in sounds)
    waves = [sound.at(rate) for sound in sounds]
    firsts = [int(part.offset * rate + 0.5) for part in parts]
    ends = [first + len(wave) for first, wave in zip(firsts, waves, strict=True)]
    end = max(
        (end for end, part in zip(ends, parts, strict=True) if part.gain or not part.reference), default=0
    )
    count = end if item.duration is None else num_samples(item.duration, rate)
    if end > count + decode.END_TOLERANCE * rate:
        raise ItemError(
            f"its sources reach to {end / rate:.3f} s, past its `duration`; correct that, or leave it out"
        )
    decode.check_length(count, rate)
    reference = next((_energy(wave) for part, wave in zip(parts, waves, strict=True) if part.reference), 0.0)
    mixed = np.zeros(max(count, *ends), np.float32)
    for part, first, wave in zip(parts, firsts, waves, strict=True):
        gain = part.gain
        if part.snr is not None and reference and (energy := _energy(wave)):
            gain *= math.sqrt(reference / energy * 10 ** (-part.snr / 10))
        mixed[first : first + len(wave)] += np.float32(gain) * wave
    warnings = [
        f"source {part.item.id!r}: {warning}"
        for part, sound in zip(parts, sounds, strict=True)
        for warning in sound.warnings
    ]
    return Audio(mixed[:count], rate, warnings, max(sound.bits for sound in sounds))


def _load_part(part: Part, root: str) -> Audio:
    try:
        return _unperturbed(part.item, root)
    except ItemError as error:
        raise ItemError(f"its source {part.item.id!r} ({part.item.audio}): {error}") from None


def _energy(wave: np.ndarray) -> float:
    return float(np.mean(np.square(wave), dtype=np.float64))
