"""Pitch from the peaks of each frame's autocorrelation, and the best path through them.

It follows Boersma (1993), "Accurate short-term analysis of the fundamental frequency and the
harmonics-to-noise ratio of a sampled sound". Nothing in it depends on audio that is seconds away, so long
items can be tracked in blocks.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_CANDIDATES = 8
_FRAMES_AT_ONCE = 128  # their spectra stay in the cache
_VOICING = 0.36  # the correlation at which a frame is as likely voiced as not
_SILENCE = 0.03  # of the loudest frame nearby; quieter ones need a higher correlation
_NEARBY = 1.5  # seconds on each side
_SETTLING = 60  # frames, after which the best path no longer depends on where it began
_CLEAR = 0.7  # the correlation of the frames that show where the voice lies
_USUAL_OCTAVES = 0.5  # around that pitch
_DOUBT = 0.2  # the further correlation that each octave beyond them needs
_BINS = 12  # in an octave, for the median
_OCTAVE_BONUS = 0.04  # for the higher pitch, as twice a period correlates as well as the period
_OCTAVE_JUMP, _VOICING_CHANGE = 0.8, 0.4  # their costs, for frames that are 10 ms apart
_RINGING = 0.008  # seconds in which a formant dies away, and a voice does not
_LOW_PASS = 3000.0  # hertz; the harmonics above are the first that noise and glides blur


class Tracker:
    def __init__(self, rate: int, hop: int, size: int, low: float, high: float) -> None:
        """A frame of `size` samples must hold three periods of the `low` pitch."""
        self._rate, self._hop = rate, hop
        self._nearby = math.ceil(_NEARBY * rate / hop)
        self.context = 2 * self._nearby + _SETTLING  # frames on each side of a block
        self._window = np.hanning(size + 2)[1:-1].astype(np.float32)
        self._fft_size = min(n << (math.ceil(1.4 * size / n) - 1).bit_length() for n in (2, 3, 5))
        # A peak must be several lags wide, for a parabola to find its top.
        self._lags_per_sample = math.ceil(6 * max(_LOW_PASS, high) / rate)
        self._lag_rate = rate * self._lags_per_sample
        self._shortest, self._longest = int(self._lag_rate / high), math.ceil(self._lag_rate / low)
        self._gains = 1 / (1 + (np.fft.rfftfreq(self._fft_size, 1 / rate) / max(_LOW_PASS, high)) ** 4)
        self._gains = self._gains.astype(np.float32)
        of_window = self._products(self._window[None])[0]
        self._taper = of_window / of_window[0]

    def __call__(self, signal: np.ndarray) -> np.ndarray:
        """Return hertz or 0 for each frame that lies wholly in `signal`."""
        frames = sliding_window_view(signal, len(self._window))[:: self._hop]
        blocks = (frames[first : first + _FRAMES_AT_ONCE] for first in range(0, len(frames), _FRAMES_AT_ONCE))
        hertz, strengths, levels = map(np.concatenate, zip(*map(self._candidates, blocks), strict=True))
        loudest = sliding_window_view(np.pad(levels, self._nearby), 2 * self._nearby + 1).max(1)
        unvoiced = _VOICING + np.maximum(0, 1 - levels / (_SILENCE * loudest + 1e-30))
        # Doubt counts against voicing and never for an octave, so a second voice is not bent to the first.
        octaves = self._octaves_from_voice(hertz[:, 0], strengths[:, 0] > np.maximum(unvoiced, _CLEAR))
        unvoiced += _DOUBT * np.maximum(0, octaves - _USUAL_OCTAVES)
        return self._best_path(np.c_[np.zeros(len(hertz)), hertz], np.c_[unvoiced, strengths])

    def _octaves_from_voice(self, hertz: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
        """Return each pitch's distance from the median of the clear ones nearby. A whistle's is large."""
        bins = np.rint(_BINS * np.log2(hertz)).astype(int)
        is_counted = is_clear[:, None] & (bins[:, None] <= np.arange(bins.max() + 1))
        so_far = np.pad(is_counted, [(self._nearby + 1, self._nearby), (0, 0)]).cumsum(0, np.int32)
        counts = so_far[-len(bins) :] - so_far[: len(bins)]  # of the frames nearby, up to each bin
        medians = (2 * counts >= counts[:, -1:]).argmax(1)
        return np.where(counts[:, -1] > 0, np.abs(bins - medians) / _BINS, 0)

    def _products(self, frames: np.ndarray) -> np.ndarray:
        # With its default `norm`, NumPy's forward transform widens float32 and takes twice as long.
        spectra = np.fft.rfft(frames, self._fft_size, norm="forward")
        powers = (np.square(spectra.real) + np.square(spectra.imag)) * self._gains
        products = np.fft.irfft(powers, self._fft_size * self._lags_per_sample, norm="forward")
        return products[:, : self._longest + 2]

    def _candidates(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each frame's best pitches, their strengths, and its level."""
        means = (frames * self._window).sum(1, keepdims=True) / self._window.sum()
        products = self._products((frames - means) * self._window)
        likeness = products / (products[:, :1] * self._taper + np.float32(1e-30))
        before, at, after = (likeness[:, self._shortest + n : self._longest + 1 + n] for n in (-1, 0, 1))
        rows, places = np.nonzero((at > before) & (at >= after) & (at > _VOICING / 3))
        before, at, after = (values[rows, places].astype(np.float64) for values in (before, at, after))
        offsets = (after - before) / (4 * at - 2 * before - 2 * after)
        lags, heights = self._shortest + places + offsets, at + (after - before) * offsets / 4
        heights = np.minimum(heights, 1 / heights)  # a frame that swells or fades may pass 1
        # A short period must still hold after several of them.
        periods = np.minimum(np.ceil(_RINGING * self._lag_rate / lags), self._longest // lags).clip(min=1)
        later = likeness[rows, np.rint(periods * lags).astype(int)]
        heights = np.where(periods > 1, np.minimum(heights, (heights + later) / 2), heights)
        found = self._lag_rate / lags
        heights += _OCTAVE_BONUS * np.log2(found / 100)

        order = np.lexsort((-heights, rows))
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        order, ranks = order[ranks < _CANDIDATES], ranks[ranks < _CANDIDATES]
        hertz, strengths = np.ones((len(frames), _CANDIDATES)), np.full((len(frames), _CANDIDATES), -np.inf)
        hertz[rows[order], ranks], strengths[rows[order], ranks] = found[order], heights[order]
        return hertz, strengths, np.sqrt(products[:, 0].clip(min=0))

    def _best_path(self, hertz: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Viterbi's search. Each frame's first candidate stands for no voice."""
        octaves = np.log2(hertz.clip(min=1))
        costs = _OCTAVE_JUMP * np.abs(octaves[1:, :, None] - octaves[:-1, None, :])
        costs[:, 0, 1:] = costs[:, 1:, 0] = _VOICING_CHANGE
        gains = strengths[1:, :, None] - costs * (0.01 * self._rate / self._hop)
        scores = strengths[0]
        for totals in gains:  # by the candidate of this frame, and of the one before
            totals += scores
            scores = totals.max(1)
        path = [int(scores.argmax())]
        for best_before in gains.argmax(2)[::-1].tolist():
            path.append(best_before[path[-1]])
        return hertz[np.arange(len(hertz)), path[::-1]]
