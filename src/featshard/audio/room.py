"""Convolution with a room's impulse response, by overlap-save, with the direct sound's delay taken out."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_LEAST_FFT_SIZE = 4096
_INVERTED = 1.1  # a response is upside down where its lowest sample outdoes its highest by this much
_NOISE_CREST = 6.0  # the peak of noise stays within this many times its RMS
_SHORT = 1000  # samples, under which that says nothing


class Room:
    def __init__(self, response: np.ndarray) -> None:
        """`response` has the shape (samples, channels). Its first channel sets the delay of all."""
        if -response[:, 0].min() > _INVERTED * response[:, 0].max():
            response = -response
        self._delay = int(response[:, 0].argmax())
        response = response / np.abs(response).max()
        self.has_direct_sound = len(response) < _SHORT or np.square(response).mean() < _NOISE_CREST**-2
        self._overlap = len(response) - 1
        self._size = max(_LEAST_FFT_SIZE, 1 << (2 * self._overlap).bit_length())
        self._spectrum = np.fft.rfft(response.T, self._size, norm="forward") * self._size
        self.nbytes = self._spectrum.nbytes

    def convolved(self, blocks: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
        """Yield the `count` samples of `blocks` as they are heard. What rings on after them is cut off."""
        blocks, step = iter(blocks), self._size - self._overlap
        first = next(blocks)
        waiting = np.zeros((first.shape[1], self._overlap), np.float32)
        position, left = -self._delay, count
        for block in itertools.chain([first], blocks):
            left -= len(block)
            padding = 0 if left else self._delay + -(count + self._delay) % step
            waiting = np.concatenate(
                [waiting, block.T, np.zeros((len(waiting), padding), np.float32)], axis=1
            )
            if waiting.shape[1] >= self._size:
                heard = self._filtered(sliding_window_view(waiting, self._size, axis=1)[:, ::step])
                yield heard[max(0, -position) : count - position]
                position, waiting = position + len(heard), waiting[:, len(heard) :]

    def _filtered(self, frames: np.ndarray) -> np.ndarray:
        # With its default `norm`, NumPy's forward transform widens float32 and takes twice as long.
        spectra = np.fft.rfft(frames, norm="forward")
        spectra *= self._spectrum[:, None]
        heard = np.fft.irfft(spectra, self._size, norm="forward")[:, :, self._overlap :]
        return heard.reshape(len(heard), -1).T
