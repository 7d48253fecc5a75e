"""The steps as Triton kernels, for 16-bit types on cards from Ampere on. Plain products stay with cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from featshard.extractors.neural.ops import kernels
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
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import QUERY_TILE, Packing

_FIRST_ROWS, _DEPTH_TILE = 16, 64


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


class Fused(Plain):
    block_frames = 16_384

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        # There, two tiles fit on a multiprocessor at 128 registers: one multiplies during the other's GELU.
        self.on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self._tiled: dict[Tensor, tuple[Tensor, int]] = {}

    def linear(self, x: Tensor, layer: Linear, activation: Activation = None) -> Tensor:
        if activation is None or layer.bias is None:
            return super().linear(x, layer, activation)
        return self._product(x, layer.weight, layer.bias, 1, activation)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None, activation: Activation = None) -> Tensor:
        return _norm(x, add, norm, None, activation)

    def add_and_norm(self, x: Tensor, add: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape)
        return total, _norm(x, add, norm, total, None)

    def snake(self, x: Tensor, alpha: Tensor) -> Tensor:
        out, (count, width) = x.new_empty(x.shape), x.shape
        grid = (_blocks(count, 32), _blocks(width, 64))
        kernels.snake[grid](x.contiguous(), alpha, out, count, width, 64, 32, num_warps=4)
        return out

    def first_layer(self, samples: Tensor, layer: FirstLayer, owners: Tensor) -> Tensor:
        if layer.steps_per_frame % _FIRST_ROWS:
            return super().first_layer(samples, layer, owners)
        (taps, width), steps = layer.weight.shape, len(owners) * layer.steps_per_frame
        out = samples.new_empty(steps, width, dtype=self.dtype)
        kernels.first_layer[(steps // _FIRST_ROWS,)](
            *(samples, layer.weight, layer.bias, layer.scale, layer.shift, owners, out),
            *(taps, layer.stride, layer.steps_per_frame, layer.scale.ndim == 2),
            *(width, _power_of_two(width), _FIRST_ROWS),
            num_warps=8,
        )
        return out

    def convolve(self, x: Tensor, conv: Convolution, activation: Activation = None) -> Tensor:
        return self._product(x, conv.matrix, conv.bias, conv.stride, activation)

    def convolve_items(
        self, x: Tensor, conv: Convolution, packing: Packing, activation: Activation = None
    ) -> Tensor:
        count, width = x.shape
        if conv.groups == width and conv.left == conv.taps - 1 and not activation:
            out = x.new_empty(x.shape)
            kernels.causal_depthwise[(_blocks(count, 32), _blocks(width, 128))](
                *(x.contiguous(), conv.by_tap, conv.bias, packing.device_places, out, count),
                *(conv.taps, width, 128, 32),
                num_warps=4,
            )
            return out
        rows, size = self._apart(conv, packing)
        spread = x.new_zeros(conv.groups, size, width // conv.groups)
        spread[:, conv.left :][:, rows] = x.unflatten(1, (conv.groups, -1)).transpose(0, 1)
        return self._product(spread, conv.matrix, conv.bias, 1, activation)[rows]

    def attend(self, qkv: Tensor, x: Tensor, heads: int, packing: Packing, bias: PositionBias) -> Tensor:
        if packing.counts.max() * qkv.shape[1] >= 2**31:  # within an item, the kernel counts in 32 bits
            return super().attend(qkv, x, heads, packing, bias)
        out, width = x.new_empty(x.shape), x.shape[1] // heads
        gates: Any = (qkv, qkv, qkv)  # a kernel needs some pointer for what it does not read
        kind, values, left, right = "none", qkv, 0, 0
        if isinstance(bias, GatedBias):
            kind, (by_distance, *gates) = "gated", bias
            values, left = self._bias_tiles(by_distance)
        elif isinstance(bias, RelativeKeys):
            kind, left, right = "own", bias.left, bias.right
            values = qkv[:, : x.shape[1]].reshape(-1, width) @ bias.vectors.T
        kernels.attend[(len(packing.tiles[0]), heads)](
            *(qkv, x.contiguous(), *gates, values),
            *(packing.device_starts, packing.device_key_counts, *packing.tiles, out),
            *(kind, left, right, values.shape[-1] if bias else 0),
            *(heads, width, max(16, _power_of_two(width)), QUERY_TILE, QUERY_TILE),
            num_warps=4,
            num_stages=2,
        )
        return out

    def _bias_tiles(self, by_distance: Tensor) -> tuple[Tensor, int]:
        """Lay WavLM's bias out as (heads, queries of a tile, keys), so that tiles load in aligned rows.

        Also return how far the first key lies before the first query.
        """
        if by_distance not in self._tiled:
            reach = by_distance.shape[1] // 2
            left = (_blocks(reach, QUERY_TILE) + 1) * QUERY_TILE
            keys = torch.arange(-left, left + QUERY_TILE, device=self.device)
            distances = keys - torch.arange(QUERY_TILE, device=self.device)[:, None]
            values = by_distance[:, distances.clamp(-reach, reach) + reach]
            self._tiled[by_distance] = values.to(self.dtype).contiguous(), left
        return self._tiled[by_distance]

    def _product(
        self, x: Tensor, matrix: Tensor, bias: Tensor, stride: int, activation: Activation
    ) -> Tensor:
        """Convolve ([groups,] steps, channels) with (outputs, taps * channels) into (steps, outputs)."""
        (groups, steps, channels), (outputs, inner) = (1, *x.shape)[-3:], matrix.shape
        count, each = (steps - inner // channels) // stride + 1, outputs // groups
        out = x.new_empty(count, outputs)
        rows, columns = (128, 128) if each >= 128 else (256, 64)
        kernels.convolve[(_blocks(count, rows) * _blocks(each, columns), groups)](
            *(
                x.contiguous(),
                matrix,
                bias,
                out,
                count,
                steps,
                channels,
                stride * channels,
                inner,
                each,
                outputs,
            ),
            *(inner % _DEPTH_TILE == 0, activation or "none", rows, columns, _DEPTH_TILE),
            num_warps=8,  # with four, compiling takes several times as long
            num_stages=3,
            maxnreg=128 if self.on_hopper and rows == 128 else None,
        )
        return out


def _norm(x: Tensor, add: Tensor | None, norm: Norm, total: Tensor | None, activation: Activation) -> Tensor:
    x, out, width = x.contiguous(), x.new_empty(x.shape), x.shape[1]
    kernels.norm[(len(x),)](
        *(x, x if add is None else add.contiguous(), norm.weight, norm.bias),
        *(out if total is None else total, out),
        *(norm.eps, add is not None, total is not None, activation or "none", width, _power_of_two(width)),
        num_warps=1 if width <= 512 else 2,
    )
    return out
