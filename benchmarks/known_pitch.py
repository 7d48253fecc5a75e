"""Speech whose pitch is known: recordings that are spoken again on a drawn contour, in two ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import parselmouth
from parselmouth.praat import call
from scipy import linalg, ndimage, signal

RATE = 16_000
VOICES = (75, 115, 200, 340)  # hertz, in the middle of a contour
_STEP, _WINDOW, _ORDER = 80, 400, 18  # of linear prediction, in samples
_MARGIN = 320  # samples on each side of a change of voicing, where neither answer is wrong
Wave = np.ndarray


def _contour(count: int, voice: float, random: np.random.Generator) -> np.ndarray:
    """Intonation of some three semitones, with a slight tremor. It has a value for each sample."""

    def wander(seconds: float) -> np.ndarray:
        knots = ndimage.gaussian_filter1d(random.normal(size=count // _STEP + 2), seconds * RATE / _STEP)
        return np.interp(np.arange(count) / _STEP, np.arange(len(knots)), knots / knots.std())

    return voice * 2 ** (0.5 * np.tanh(wander(0.08) / 2) + 0.005 * wander(0.005))


def by_source_and_filter(
    wave: Wave, hertz: np.ndarray, random: np.random.Generator
) -> tuple[Wave, np.ndarray]:
    """Drive the recording's formants with pulses, or with noise. No pitch tracker has a part in it."""
    low = signal.sosfiltfilt(signal.butter(4, [80, 1000], "bandpass", fs=RATE, output="sos"), wave)
    power, low_power = (ndimage.uniform_filter1d(x**2, _WINDOW) for x in (wave, low))
    is_voiced = (low_power > 0.4 * power) & (low_power > np.percentile(low_power, 95) / 300)
    is_voiced = ndimage.uniform_filter1d(is_voiced.astype(float), 2 * _MARGIN) > 0.5
    phase = 2 * np.pi * np.cumsum(hertz) / RATE
    harmonics = range(1, int(RATE / 2 / hertz.min()))
    pulses = sum(np.cos(n * phase) * (n * hertz < RATE / 2) for n in harmonics) * np.sqrt(4 * hertz / RATE)
    cycles = (phase / 2 / np.pi + 0.5).astype(int)
    pulses *= random.normal(1, 0.05, cycles[-1] + 1)[cycles]  # shimmer
    noise = random.normal(size=len(wave))
    source, padded = np.where(is_voiced, pulses + 0.15 * noise, noise), np.pad(wave, _WINDOW)
    spoken = np.zeros(len(wave) + 2 * _WINDOW)
    for first in range(0, len(wave) - 2 * _STEP, _STEP):
        frame = padded[first + _STEP + _WINDOW // 2 :][:_WINDOW] * np.hanning(_WINDOW)
        products = np.correlate(np.pad(frame, (0, _ORDER)), frame) / (0.375 * _WINDOW)
        products *= np.exp(-0.5 * (2 * np.pi * 50 * np.arange(_ORDER + 1) / RATE) ** 2)  # no sharp peaks
        products[0] += 1e-12
        taps = linalg.solve_toeplitz(products[:-1], products[1:])
        gain = np.sqrt(max(0, products[0] - taps @ products[1:]))
        piece = source[first : first + 2 * _STEP] * signal.get_window("hann", 2 * _STEP)
        ringing = signal.lfilter([gain], [1, *-taps], np.pad(piece, (0, _WINDOW)))
        spoken[first : first + len(ringing)] += ringing
    return spoken[: len(wave)], is_voiced


def by_psola(wave: Wave, hertz: np.ndarray, random: np.random.Generator) -> tuple[Wave, np.ndarray]:
    """Have Praat move the recording's own periods. Praat decides what is voiced."""
    sound = parselmouth.Sound(wave, RATE)
    manipulation = call(sound, "To Manipulation", 0.01, 60, 400)
    tier = call("Create PitchTier", "contour", 0, sound.duration)
    for sample in range(0, len(wave), _STEP):
        call(tier, "Add point", sample / RATE, hertz[sample])
    call([tier, manipulation], "Replace pitch tier")
    pulses = call(call(manipulation, "Extract pulses"), "To Matrix").values[0] * RATE
    gaps = np.diff(pulses, prepend=-np.inf, append=np.inf)
    is_voiced = gaps[pulses.searchsorted(np.arange(len(wave)))] < 0.02 * RATE
    return call(manipulation, "Get resynthesis (overlap-add)").values[0], is_voiced


def _in_room(wave: Wave, random: np.random.Generator) -> Wave:
    tail = random.normal(size=4800) * np.exp(-6.9 * np.arange(4800) / 4800)  # 60 dB in 0.3 s
    return signal.fftconvolve(wave, [1, *(tail / np.linalg.norm(tail) / 2)])[: len(wave)]


CONDITIONS: dict[str, Callable[[Wave, np.random.Generator], Wave]] = {
    "clean": lambda wave, _: wave,
    "noise at 10 dB": lambda wave, random: wave + random.normal(0, wave.std() * 10**-0.5, len(wave)),
    "telephone": lambda wave, _: signal.sosfiltfilt(
        signal.butter(3, [300, 3400], "bandpass", fs=RATE, output="sos"), wave
    ),
    "room": _in_room,
}


def spoken_again(waves: list[Wave], seed: int) -> Iterator[tuple[Wave, np.ndarray]]:
    """Yield waves, each with its hertz at each sample: 0 with no voice, and NaN near a change."""
    random = np.random.default_rng(seed)
    for number, wave in enumerate(waves):
        for place, way in enumerate((by_source_and_filter, by_psola)):
            hertz = _contour(len(wave), VOICES[(seed + number + 2 * place) % len(VOICES)], random)
            spoken, is_voiced = way(wave.astype(np.float64), hertz, random)
            share = ndimage.uniform_filter1d(is_voiced.astype(float), 2 * _MARGIN)
            yield spoken, np.select([share > 0.999, share < 0.001], [hertz, 0], np.nan)


@dataclass
class Errors:
    """Shares of frames."""

    gross: float  # of the voiced, over 20 % off
    missed: float  # of the voiced, given as 0
    invented: float  # of the unvoiced, given a pitch
    cents: float  # the median error of the rest

    @classmethod
    def of(cls, found: np.ndarray, truth: np.ndarray) -> "Errors":
        ratios = found[truth > 0] / truth[truth > 0]
        is_near = np.abs(ratios - 1) <= 0.2
        cents = float(np.median(np.abs(1200 * np.log2(ratios[is_near]))))
        return cls(
            np.mean(~is_near & (ratios > 0)), np.mean(ratios == 0), np.mean(found[truth == 0] > 0), cents
        )
