"""Each step in PyTorch alone. It runs on any device, and defines what the other forms must give."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural.ops.parts import (
    Activation,
    Convolution,
    FirstLayer,
    GatedBias,
    Linear,
    Norm,
    PositionBias,
    RelativeKeys,
)
from featshard.extractors.neural.packing import Packing, few_sizes

_QUERY_BLOCK = 1024  # a position bias is formed for this many frames at a time


def activated(x: Tensor, activation: Activation) -> Tensor:
    return getattr(functional, activation)(x) if activation else x


class Plain:
    itemwise = False  # whether a model should take items one at a time where that costs nothing
    block_frames = 4096  # of a waveform, through its convolutions at a time: 2**27 values at the widest

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def rounded(self, size: int) -> int:
        """Return the length to give a convolution that needs `size`."""
        return few_sizes(size)

    def linear(self, x: Tensor, layer: Linear, activation: Activation = None) -> Tensor:
        return activated(functional.linear(x, *layer), activation)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None, activation: Activation = None) -> Tensor:
        return activated(functional.layer_norm(x if add is None else x + add, x.shape[1:], *norm), activation)

    def add_and_norm(self, x: Tensor, add: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return the sum, and its norm."""
        total = x + add
        return total, self.norm(total, norm)

    def snake(self, x: Tensor, alpha: Tensor) -> Tensor:
        return torch.addcmul(x, (x * alpha.to(x.dtype)).sin_().square_(), (1 / (alpha + 1e-9)).to(x.dtype))

    def first_layer(self, samples: Tensor, layer: FirstLayer, owners: Tensor) -> Tensor:
        """Convolve, normalise and apply GELU. `samples` give whole frames, and `owners` has their items."""
        x = samples.unfold(0, len(layer.weight), layer.stride).contiguous() @ layer.weight
        if layer.scale.ndim == 1:
            x = functional.layer_norm(x.add_(layer.bias), x.shape[1:], layer.scale, layer.shift)
        else:
            frames = x.unflatten(0, (len(owners), -1))
            torch.addcmul(layer.shift[owners, None], frames, layer.scale[owners, None], out=frames)
        return functional.gelu(x.to(self.dtype))

    def convolve(self, x: Tensor, conv: Convolution, activation: Activation = None) -> Tensor:
        """With no padding. A stride's steps are one row in memory, so nothing is unfolded or planned."""
        count, width = (len(x) - conv.taps) // conv.stride + 1, x.shape[1]
        output = None
        for tap in range(0, conv.taps, conv.stride):
            weight = conv.matrix[:, tap * width : (tap + conv.stride) * width]
            rows = x[tap:].as_strided((count, weight.shape[1]), (conv.stride * width, 1))
            output = (
                torch.addmm(conv.bias, rows, weight.T) if output is None else output.addmm_(rows, weight.T)
            )
        return activated(output, activation)

    def convolve_items(
        self, x: Tensor, conv: Convolution, packing: Packing, activation: Activation = None
    ) -> Tensor:
        """Keep each item's length. They lie far enough apart that each sees zeros around it, as alone."""
        rows, size = self._apart(conv, packing)
        spread = x.new_zeros(self.rounded(size), x.shape[1])
        spread[conv.left :][rows] = x
        image = spread[None, None].permute(0, 3, 1, 2)
        output = functional.conv2d(image, conv.image, conv.bias, groups=conv.groups)
        return activated(output[0, :, 0].T[rows].contiguous(), activation)

    @staticmethod
    def _apart(conv: Convolution, packing: Packing) -> tuple[Tensor, int]:
        gap = max(conv.left, conv.taps - 1 - conv.left)
        firsts = packing.starts[:-1] + gap * np.arange(len(packing))
        return packing.rows_from(firsts), int(firsts[-1] + packing.counts[-1]) + conv.taps - 1

    def attend(self, qkv: Tensor, x: Tensor, heads: int, packing: Packing, bias: PositionBias) -> Tensor:
        """Attention within each item. `qkv` has the three projections of `x` side by side."""
        gate, qkv = gate_of(x, heads, bias), qkv.unflatten(1, (3, heads, -1))

        def padded(rows: slice, group: Packing) -> Tensor:
            gates = None if gate is None else group.pad(gate[rows])
            return group.unpad(attention(group.pad(qkv[rows]), group.key_mask, bias, gates))

        return packing.by_group(padded).flatten(1)


def gate_of(x: Tensor, heads: int, bias: PositionBias) -> Tensor | None:
    if not isinstance(bias, GatedBias):
        return None
    by_head = x.unflatten(1, (heads, -1)).to(bias.gate_weight.dtype)
    gates = functional.linear(by_head, bias.gate_weight, bias.gate_bias).sigmoid()
    return (gates[..., 0] * (gates[..., 1] * bias.gate_scale - 1) + 2).to(x.dtype)


def attention(qkv: Tensor, mask: Tensor | None, bias: PositionBias, gate: Tensor | None) -> Tensor:
    """Take (items, frames, 3, heads, width), and return (items, frames, heads, width)."""
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    if bias is None:
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    length, blocks = key.shape[2], []
    for first in range(0, length, _QUERY_BLOCK):
        queries = query[:, :, first : first + _QUERY_BLOCK]
        # From the last query to the first key, up to from the first query to the last key.
        distances = torch.arange(1 - first - queries.shape[2], length - first, device=qkv.device)
        if isinstance(bias, RelativeKeys):
            places = (distances.clamp(-bias.left, bias.right) + bias.left).unfold(0, length, 1).flip(0)
            scores = (queries @ bias.vectors.T.to(qkv.dtype)).gather(
                3, places.expand(*queries.shape[:3], length)
            )
        else:
            assert gate is not None
            reach = bias.by_distance.shape[1] // 2
            values = bias.by_distance[:, distances.clamp(-reach, reach) + reach].to(qkv.dtype)
            gates = gate[:, first : first + _QUERY_BLOCK].mT.contiguous()
            scores = gates[..., None] * values.unfold(1, length, 1).flip(1)
        scores = scores.contiguous() if mask is None else scores.contiguous().masked_fill_(~mask, -math.inf)
        blocks.append(functional.scaled_dot_product_attention(queries, key, value, scores))
    return torch.cat(blocks, dim=2).transpose(1, 2)
