"""A source's `trim` and `loudness`."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from featshard.audio.sound import Audio
from featshard.errors import plural

_HOP = 0.01  # seconds
_HOPS_PER_WINDOW = 3
# From ITU-R BS.1770: the seconds of a block, and the levels under which one does not count.
_METER_BLOCK, _GATE, _RELATIVE_GATE = 0.4, -70.0, -10.0


def trimmed(sound: Audio, decibels: float) -> Audio:
    """Cut off both ends, up to the windows that are within `decibels` of the loudest."""
    hop = max(1, round(_HOP * sound.rate))
    hops = np.concatenate(list(_energies(sound, hop)))
    windows = np.convolve(hops, np.ones(_HOPS_PER_WINDOW))  # window n ends with hop n
    if not windows.any():
        return replace(sound, warnings=[*sound.warnings, "it is all silence, so `trim` left it whole"])
    loud = np.flatnonzero(windows >= windows.max() * 10 ** (-decibels / 10))
    first, end = max(0, int(loud[0]) + 1 - _HOPS_PER_WINDOW) * hop, (int(loud[-1]) + 1) * hop
    return replace(sound.with_samples(sound.recorded[first:end]), trimmed=first / sound.rate)


def _energies(sound: Audio, hop: int) -> Iterator[np.ndarray]:
    """Yield the energy of each hop, of all channels together."""
    rest = np.empty(0)
    for block in sound.blocks():
        power = np.square(block, dtype=np.float64)
        power = np.concatenate([rest, power if block.ndim == 1 else power.sum(axis=1)])
        whole, rest = np.split(power, [len(power) - len(power) % hop])
        yield whole.reshape(-1, hop).sum(axis=1)
    yield rest.sum(keepdims=True)


def at_loudness(sound: Audio, target: float) -> Audio:
    """Scale to `target` LUFS, as heard at the sound's speed. What passes full scale is clipped."""
    decibels = _gain(np.concatenate(list(_block_powers(sound))), target)
    if decibels is None:
        warning = f"it is quieter than {_GATE:g} LUFS throughout, so `loudness` left it as it is"
        return replace(sound, warnings=[*sound.warnings, warning])
    gain, warnings = np.float32(10 ** (decibels / 20)), list(sound.warnings)
    if clipped := sum(int(np.count_nonzero(np.abs(block * gain) > 1)) for block in sound.blocks()):
        warnings.append(f"{plural(clipped, 'sample')} passed full scale at `loudness` and were clipped")
    return replace(sound.mapped(lambda block: (block * gain).clip(-1, 1)), warnings=warnings)


def _block_powers(sound: Audio) -> Iterator[np.ndarray]:
    """Yield the loudness of each of the meter's blocks, as a power. All channels count alike."""
    import pyloudnorm  # with SciPy, it takes a second to import

    rate = sound.rate * sound.speed
    meter = pyloudnorm.Meter(rate, block_size=min(_METER_BLOCK, (len(sound.recorded) - 0.5) / rate))
    for block in sound.blocks():
        if len(block) >= meter.block_size * rate:  # else it is the tail of a long item
            levels = []
            for channel in block.reshape(len(block), -1).T:
                meter.integrated_loudness(channel.astype(np.float64))
                levels.append(meter.blockwise_loudness)
            yield (10 ** (np.array(levels) / 10)).sum(axis=0)


def _gain(powers: np.ndarray, target: float) -> float | None:
    """Return decibels. A gain can lift blocks over the gate, which changes what is measured."""
    decibels = None
    for _ in range(4):
        heard = powers[powers * 10 ** ((decibels or 0) / 10) > 10 ** (_GATE / 10)]
        if len(heard):
            counted = heard[heard > heard.mean() * 10 ** (_RELATIVE_GATE / 10)]
            decibels = target - 10 * float(np.log10(counted.mean()))
    return decibels
