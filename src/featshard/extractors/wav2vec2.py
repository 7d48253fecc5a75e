"""Batches for wav2vec 2.0, HuBERT and WavLM, in which every item gets the values that it gets alone.

The stock models cannot do that: their first group norm averages over the padding, mask or not. Here that
norm's statistics come from each item's own samples, and the frames of all items are packed into one
matrix. Only the positional convolution and attention, which look across frames, see items apart.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors import runtime
from featshard.extractors.layers import run_until

_CPU_BLOCK = 64  # frames that go through the convolutions at a time, so that they stay in the cache
_GPU_BLOCK = 1500
_QUERY_BLOCK = 1024  # WavLM's position bias is formed for this many frames at a time
Encoder = Callable[[Sequence[np.ndarray]], Tensor]  # waveforms in; (all frames, layers, dim) out


def encoder_for(model: Any, layers: list[int], precision: str, receptive_field: int) -> Encoder:
    """Return the batching encoder if it reproduces this model on a probe, and else the stock one."""
    runtime.fold_weight_norm(model)
    stock = StockEncoder(model, layers)
    noise = np.random.default_rng(0).standard_normal(12 * receptive_field).astype(np.float32)
    probe = [noise, noise[: 7 * receptive_field] + 0.5]
    encoder: Encoder = stock
    try:
        packed = PackedEncoder(model, layers, receptive_field)
        if runtime.agrees(packed(probe), stock(probe)):
            encoder = packed
    except (AttributeError, TypeError):  # transformers has rearranged the modules
        pass
    if encoder is stock:
        logging.getLogger("featshard").warning(runtime.UNBATCHED)
    model.to(getattr(torch, precision))
    return encoder


class StockEncoder:
    def __init__(self, model: Any, layers: list[int]) -> None:
        self._model, self._layers = model, layers

    @torch.inference_mode()
    def __call__(self, waves: Sequence[np.ndarray]) -> Tensor:
        return torch.cat([self._alone(wave) for wave in waves])

    def _alone(self, wave: np.ndarray) -> Tensor:
        samples = torch.tensor(wave[None], device=self._model.device, dtype=self._model.dtype)
        states = run_until(partial(self._model, samples), self._model.encoder.layers, self._layers)
        return torch.stack(states, dim=2)[0]


class _Apart:
    """Gives a function one item at a time. No padding is computed, which suits a CPU."""

    def __init__(self, frames: list[int]) -> None:
        self._frames = frames

    def apply(self, function: Callable[..., Tensor], *packed: Tensor) -> Tensor:
        items = zip(*(tensor.split(self._frames) for tensor in packed), strict=True)
        return torch.cat([function(None, *(tensor[None] for tensor in item))[0] for item in items])


class _Padded:
    """Gives a function all items at once, with a mask. Few kernels are launched, which suits a GPU."""

    def __init__(self, frames: list[int], device: torch.device) -> None:
        steps = np.arange(max(frames))
        mask = steps < np.array(frames)[:, None]
        starts = np.cumsum([0, *frames[:-1]])[:, None]
        self.mask, self._sources, self._valid = (
            runtime.to_device(array, device)
            for array in (mask, np.where(mask, starts + steps, starts), np.flatnonzero(mask))
        )

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self._valid]

    def apply(self, function: Callable[..., Tensor], *packed: Tensor) -> Tensor:
        return self.pack(function(self.mask, *(tensor[self._sources] for tensor in packed)))


class _FrontEnd:
    """The convolutions over the waveform, as matrix products with the channels last."""

    def __init__(self, model: Any, receptive_field: int) -> None:
        self._model = model
        self._first, *self._rest = model.feature_extractor.conv_layers
        self._field, self._hop = receptive_field, math.prod(model.config.conv_stride)
        # This layer is small and sees raw samples, so it stays in float32 at any precision.
        self._first_weight = self._first.conv.weight[:, 0].T.clone()  # (kernel, channels)
        self._weights = [layer.conv.weight.transpose(1, 2).flatten(1).contiguous() for layer in self._rest]

    def num_frames(self, num_samples: int) -> int:
        return (num_samples - self._field) // self._hop + 1

    def __call__(self, waves: Sequence[np.ndarray], block: int) -> Tensor:
        """Return (items, frames, channels). Past an item's own frames, the values mean nothing."""
        device, conv = self._model.device, self._first.conv
        batch = torch.zeros(len(waves), max(map(len, waves)), pin_memory=device.type == "cuda")
        for row, wave in zip(batch.numpy(), waves, strict=True):
            row[: len(wave)] = wave
        batch = batch.to(device, non_blocking=True)
        self._weights = [weight.to(self._model.dtype) for weight in self._weights]

        weight, bias = self._first_weight, 0 if conv.bias is None else conv.bias.float()
        if isinstance(self._first.layer_norm, torch.nn.GroupNorm):
            weight, bias = self._with_group_norm(self._windows(batch), [len(wave) for wave in waves])
        blocks = []
        for first in range(0, self.num_frames(batch.shape[1]), block):
            samples = batch[:, first * self._hop :][:, : (block - 1) * self._hop + self._field]
            hidden = (self._windows(samples).contiguous() @ weight).add_(bias).to(self._model.dtype)
            hidden = self._activate(self._first, hidden)
            for layer, matrix in zip(self._rest, self._weights, strict=True):
                windows = hidden.unfold(1, layer.conv.kernel_size[0], layer.conv.stride[0]).transpose(2, 3)
                hidden = self._activate(
                    layer, functional.linear(windows.flatten(2).contiguous(), matrix, layer.conv.bias)
                )
            blocks.append(hidden)
        return torch.cat(blocks, dim=1)

    def _windows(self, samples: Tensor) -> Tensor:
        return samples.unfold(1, self._first.conv.kernel_size[0], self._first.conv.stride[0])

    def _with_group_norm(self, windows: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """Fold each item's norm into weights of its own.

        A channel is linear in the window, so its mean and variance follow from the windows' mean and
        covariance. The wide, unnormalised activations are never formed.
        """
        conv, norm, weight = self._first.conv, self._first.layer_norm, self._first_weight.double()
        counts = (runtime.to_device(lengths, windows.device) - conv.kernel_size[0]) // conv.stride[0] + 1
        counts = counts[:, None, None]
        own = torch.arange(windows.shape[1], device=windows.device)[:, None] < counts
        windows = windows.double() * own
        mean = windows.sum(1, keepdim=True) / counts
        covariance = windows.mT @ windows / counts - mean.mT @ mean
        variance = ((covariance @ weight) * weight).sum(1, keepdim=True).clamp(min=0)
        scale = norm.weight.double() * torch.rsqrt(variance + norm.eps)
        return (weight * scale).float(), (norm.bias.double() - mean @ weight * scale).float()

    @staticmethod
    def _activate(layer: Any, hidden: Tensor) -> Tensor:
        norm = getattr(layer, "layer_norm", None)
        return layer.activation(norm(hidden) if isinstance(norm, torch.nn.LayerNorm) else hidden)


class PackedEncoder:
    def __init__(self, model: Any, layers: list[int], receptive_field: int) -> None:
        self._model, self._layers = model, layers
        self._front_end = _FrontEnd(model, receptive_field)
        self.padded = model.device.type != "cpu"

    @torch.inference_mode()
    def __call__(self, waves: Sequence[np.ndarray]) -> Tensor:
        frames = [self._front_end.num_frames(len(wave)) for wave in waves]
        layout: _Apart | _Padded
        if self.padded:
            layout = _Padded(frames, self._model.device)
            hidden = layout.pack(self._front_end(waves, _GPU_BLOCK))
        else:
            layout = _Apart(frames)
            hidden = torch.cat([self._front_end([wave], _CPU_BLOCK)[0] for wave in waves])
        hidden = self._model.feature_projection(hidden)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden

        encoder, norm_first = self._model.encoder, self._model.config.do_stable_layer_norm
        hidden = hidden + layout.apply(self._positions, hidden)
        if not norm_first:
            hidden = encoder.layer_norm(hidden)
        bias = _bias_by_distance(encoder.layers[0].attention, max(frames))

        kept = {0: hidden}
        for number, layer in enumerate(itertools.islice(encoder.layers, max(self._layers)), 1):
            if norm_first:
                hidden = hidden + self._attend(layer.attention, layer.layer_norm(hidden), layout, bias)
                hidden = hidden + layer.feed_forward(layer.final_layer_norm(hidden))
                if adapter := getattr(layer, "adapter_layer", None):
                    hidden = hidden + adapter(hidden)
            else:
                hidden = layer.layer_norm(hidden + self._attend(layer.attention, hidden, layout, bias))
                hidden = layer.final_layer_norm(hidden + layer.feed_forward(hidden))
            if number in self._layers:
                kept[number] = hidden
        if max(self._layers) > len(encoder.layers):
            kept[max(self._layers)] = encoder.layer_norm(hidden) if norm_first else hidden
        return torch.stack([kept[number] for number in self._layers], dim=1)

    def _positions(self, mask: Tensor | None, hidden: Tensor) -> Tensor:
        return self._model.encoder.pos_conv_embed(hidden if mask is None else hidden * mask[:, :, None])

    @staticmethod
    def _attend(attention: Any, hidden: Tensor, layout: _Apart | _Padded, bias: Tensor | None) -> Tensor:
        def by_head(tensor: Tensor) -> Tensor:
            return tensor.unflatten(1, (attention.num_heads, -1))

        def attend(mask: Tensor | None, *inputs: Tensor) -> Tensor:
            query, key, value, *gate = (tensor.transpose(1, 2) for tensor in inputs)
            scores = None if mask is None else mask[:, None, None]
            if bias is None:
                return functional.scaled_dot_product_attention(query, key, value, scores).transpose(1, 2)
            length, centre, blocks = key.shape[2], bias.shape[1] // 2, []
            # Row r of this view belongs to query `length - 1 - r`.
            rows = bias[:, centre - length + 1 : centre + length].unfold(1, length, 1)
            for first in range(0, length, _QUERY_BLOCK):
                last = min(length, first + _QUERY_BLOCK)
                gated = gate[0][:, :, first:last] * rows[:, length - last : length - first].flip(1)
                if scores is not None:
                    gated.masked_fill_(~scores, -math.inf)
                blocks.append(
                    functional.scaled_dot_product_attention(query[:, :, first:last], key, value, gated)
                )
            return torch.cat(blocks, dim=2).transpose(1, 2)

        inputs = [
            by_head(linear(hidden)) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        if bias is not None:  # WavLM gates its relative positions by each query frame
            gates = attention.gru_rel_pos_linear(by_head(hidden)).unflatten(2, (2, -1)).sum(3).sigmoid()
            inputs.append(gates[..., :1] * (gates[..., 1:] * attention.gru_rel_pos_const[0, :, 0] - 1) + 2)
        return attention.out_proj(layout.apply(attend, *inputs).flatten(1))


def _bias_by_distance(attention: Any, frames: int) -> Tensor | None:
    """Return WavLM's position bias as (heads, distances from 1 - frames to frames - 1); None for others."""
    if not hasattr(attention, "rel_attn_embed"):
        return None
    behind, ahead = (
        attention.compute_bias(frames, 1)[:, 1:, 0].flip(1),
        attention.compute_bias(1, frames)[:, 0],
    )
    return torch.cat([behind, ahead], dim=1)
