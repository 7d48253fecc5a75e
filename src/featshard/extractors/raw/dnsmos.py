"""DNSMOS P.835 in PyTorch, from its makers' ONNX file.

Neighbouring windows share eight of their nine seconds, and the first four convolutions are 98 % of the work.
So those run once over all audio, and again only where a window's edge, with its zeros, changes the result.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural import backends, runtime
from featshard.util.extras import optional

_HOP, _SECOND, _WINDOW = 160, 100, 900  # samples of a frame; frames of a second and of a window
_SHARED = 4  # convolutions before the first pooling, and so the frames that an edge reaches
_DENSE = ("dense", "dense_1", "dense_3")


class Dnsmos:
    def __init__(self, file: Path, device: torch.device, precision: str) -> None:
        onnx = optional("onnx", "quality", "`quality`")
        weights = {
            one.name.removeprefix("mos_estimator_logpow/"): torch.tensor(onnx.numpy_helper.to_array(one))
            for one in onnx.load(file).graph.initializer
        }
        self.device, self._precision, self._dtype = device, precision, backends.fast_dtype(precision, device)
        self._at_once = 1 if device.type == "cpu" else 16  # seconds or windows; one stays in a CPU's cache
        bases = [weights[f"time2freq/stft-{part}/kernel:0"][..., 0] for part in ("real", "imag")]
        self._basis = torch.cat(bases).T.to(device)
        self._convolutions = [
            (
                weights[f"{name}/kernel:0"].to(device, self._dtype, memory_format=torch.channels_last),
                weights[f"{name}/bias:0"].to(device, self._dtype),
            )
            for name in ["conv2d", *(f"conv2d_{number}" for number in range(1, 7))]
        ]
        self._dense = [
            [weights[f"{name}/{part}/ReadVariableOp/resource:0"].to(device) for part in ("MatMul", "BiasAdd")]
            for name in _DENSE
        ]

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the raw overall score of each window. The samples end with the last one."""
        with runtime.computing(self.device):
            frames = torch.tensor(samples, device=self.device).unfold(0, 2 * _HOP, _HOP)
            real, imaginary = (frames @ self._basis).square_().chunk(2, 1)
            spectra = (real + imaginary).clamp_(min=1e-12).log10_().to(self._dtype)
        with runtime.computing(self.device, self._precision):
            x = torch.cat([self._peaks(windows) for windows in self._windows(spectra)]).float()
            for weight, bias in self._dense[:-1]:
                x = torch.addmm(bias, x, weight).relu_()
            weight, bias = self._dense[-1]
            return np.asarray(runtime.to_numpy(torch.addmm(bias, x, weight)[:, 2]))

    def _windows(self, spectra: Tensor) -> Iterator[Tensor]:
        """Yield what leaves the first pooling, for a few windows at a time."""
        seconds = functional.pad(spectra, (0, 0, _SHARED, _SHARED)).unfold(0, _SECOND + 2 * _SHARED, _SECOND)
        shared = torch.cat([self._first_layers(some.mT, 0) for some in seconds.split(self._at_once)])
        inner = shared.flatten(0, 1).unfold(0, _WINDOW // 2, _SECOND // 2).movedim(3, 1)
        windows, reach = spectra.unfold(0, _WINDOW, _SECOND).mT, _SHARED // 2
        for own, middle in zip(windows.split(self._at_once), inner.split(self._at_once), strict=True):
            # Both ends go as one image. Where they meet, the frames are not used.
            ends = self._first_layers(torch.cat([own[:, : 2 * _SHARED], own[:, -2 * _SHARED :]], 1), 1)
            yield torch.cat([ends[:, :reach], middle[:, reach:-reach], ends[:, -reach:]], 1)

    def _first_layers(self, spectra: Tensor, zeros: int) -> Tensor:
        """Take (images, frames, bins), and return (images, frames, bins, channels), pooled."""
        x = spectra.contiguous()[..., None].permute(0, 3, 1, 2)
        for weight, bias in self._convolutions[:_SHARED]:
            x = functional.conv2d(x, weight, bias, padding=(zeros, 1)).relu_()
        return functional.max_pool2d(x, 2).permute(0, 2, 3, 1)

    def _peaks(self, windows: Tensor) -> Tensor:
        x = windows.permute(0, 3, 1, 2)
        for weight, bias in self._convolutions[_SHARED:-1]:
            x = functional.max_pool2d(functional.conv2d(x, weight, bias, padding=1), 2).relu_()
        return functional.conv2d(x, *self._convolutions[-1], padding=1).amax((2, 3)).relu_()
