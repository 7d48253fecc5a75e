"""A batch for a codec's encoder: items end to end, with a few frames between them.

Alone, each convolution pads an item's ends: with zeros, a mirror image or its last value. Here that padding
is written into the gaps before each convolution, which then runs once over the whole tape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural import transfer
from featshard.extractors.neural.checkpoint import Unsupported
from featshard.extractors.neural.ops.parts import Convolution
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing


class Tape(NamedTuple):
    values: Tensor  # (steps, channels); those in the gaps mean nothing
    starts: np.ndarray
    lengths: np.ndarray

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tape":
        return self._replace(values=function(self.values))

    def rows(self) -> tuple[Tensor, Packing]:
        """Return the places of the items' own steps."""
        packing = Packing(self.lengths, self.values.device)
        return packing.rows_from(self.starts), packing

    def causal(self, function: Callable[[Tensor], Tensor]) -> "Tape":
        """Apply a function of (items, steps, channels) that never looks ahead, and so ignores padding."""
        rows, packing = self.rows()
        values, packed = torch.zeros_like(self.values), self.values[rows]
        values[rows] = packing.by_group(lambda own, group: group.unpad(function(group.pad(packed[own]))))
        return self._replace(values=values)


class TapeConvolution:
    def __init__(self, conv: Any, left: int, mode: str, ops: Plain) -> None:
        """Stand for a Conv1d after `left` steps of padding, and on the right what its last output needs."""
        if mode not in ("constant", "reflect", "replicate") or conv.groups != 1:
            raise Unsupported(f"a convolution has {conv.groups} groups and pads with {mode}")
        weight, self.stride = conv.weight.detach().to(ops.device), conv.stride[0]
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias
        self._conv = Convolution(weight, bias.to(ops.device, ops.dtype), self.stride)
        self._left, self._mode, self._dilation = left, mode, conv.dilation[0]
        self.span = (self._conv.taps - 1) * self._dilation + 1

    def __call__(self, tape: Tape) -> Tape:
        lengths = -(-tape.lengths // self.stride)
        if self.span > 1:
            self._pad(tape, (lengths - 1) * self.stride + self.span - self._left - tape.lengths)
        return Tape(self._convolve(tape.values), tape.starts // self.stride, lengths)

    def _pad(self, tape: Tape, rights: np.ndarray) -> None:
        values, lengths, rights = tape.values, tape.lengths[:, None], rights[:, None]
        after = np.arange(rights.max())
        places = np.hstack([np.arange(-self._left, 0) + 0 * lengths, lengths + after])
        needed = places < lengths + rights
        targets = transfer.table((tape.starts[:, None] + places)[needed], values.device)
        if self._mode == "constant":
            values.index_fill_(0, targets, 0)
            return
        if self._mode == "replicate":
            sources = places.clip(0, lengths - 1)
        else:  # an item that is too short to mirror is first lengthened with zeros
            last = np.maximum(lengths - 1, np.maximum(self._left, rights))
            sources = last - np.abs(last - np.abs(places))
        values[-1].zero_()  # the tape's last step is no item's, and no item's padding
        sources = np.where(sources < lengths, tape.starts[:, None] + sources, len(values) - 1)
        values[targets] = values[transfer.table(sources[needed], values.device)]

    def _convolve(self, x: Tensor) -> Tensor:
        conv = self._conv
        if self.span == self.stride == 1:
            return functional.linear(x, conv.matrix, conv.bias)
        if x.shape[1] == self.stride == self._dilation == 1:  # conv2d would put the channels first
            windows = functional.pad(x[:, 0], (self._left, self.span - 1 - self._left)).unfold(
                0, self.span, 1
            )
            more = (0, -self.span % 8)  # matrix units want rows of 16 bytes
            return functional.linear(
                functional.pad(windows, more), functional.pad(conv.matrix, more), conv.bias
            )
        output = functional.conv2d(
            x[None, None].permute(0, 3, 1, 2),
            *(conv.image, conv.bias, (1, self.stride), (0, self._left), (1, self._dilation)),
        )
        return output[0, :, 0].T[: len(x) // self.stride].contiguous()
