"""The convolutions that turn waveforms into frames, for wav2vec 2.0 and its kin.

Items lie on one tape of samples, each from a multiple of the hop. Frames that straddle two are dropped.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.neural import transfer
from featshard.extractors.neural.checkpoint import Checkpoint, Unsupported
from featshard.extractors.neural.ops.parts import FirstLayer
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing
from featshard.extractors.neural.weights import Weights

_LAYERS = "feature_extractor.conv_layers"


def standardised(rows: Tensor, slots: Packing, lengths: np.ndarray) -> Tensor:
    """Give each item zero mean and unit variance. Its samples fill `rows`, and end in zeros."""
    wide = rows.double()
    sums = slots.reduce(torch.stack([wide.sum(1), wide.square_().sum(1)], dim=1))
    mean, square = (sums / slots.send(lengths)[:, None]).unbind(1)
    scale = torch.rsqrt((square - mean * mean).clamp(min=0) + 1e-7)
    return rows.sub_(mean.float()[slots.owners, None]).mul_(scale.float()[slots.owners, None])


class WaveformEncoder:
    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, ops: Plain, field: int, normalize: bool
    ) -> None:
        if checkpoint["feat_extract_activation"] != "gelu":
            raise Unsupported(f"its convolutions end in {checkpoint['feat_extract_activation']}")
        strides = checkpoint["conv_stride"]
        self._ops, self._field, self._hop, self._normalize = ops, field, math.prod(strides), normalize
        self._grouped = checkpoint["feat_extract_norm"] == "group"
        weight = weights.exact(f"{_LAYERS}.0.conv.weight")[:, 0].T.contiguous()
        self._first = FirstLayer(
            *(
                weight,
                weights.bias(f"{_LAYERS}.0.conv", weight.shape[1]),
                strides[0],
                self._hop // strides[0],
            ),
            *(weights.exact(f"{_LAYERS}.0.layer_norm.{part}") for part in ("weight", "bias")),
        )
        self._rest = [
            (
                weights.convolution(f"{_LAYERS}.{number}.conv", stride),
                None if self._grouped else weights.norm(f"{_LAYERS}.{number}.layer_norm"),
            )
            for number, stride in enumerate(strides[1:], 1)
        ]

    def __call__(self, waves: Sequence[np.ndarray]) -> tuple[Tensor, Packing]:
        counts = [(len(wave) - self._field) // self._hop + 1 for wave in waves]
        frames = Packing(counts, self._ops.device)
        if self._ops.itemwise:
            return torch.cat([self._encode([wave])[0] for wave in waves]), frames
        on_tape, firsts = self._encode(waves)
        return on_tape[frames.rows_from(firsts)], frames

    def _encode(self, waves: Sequence[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        """Return the frames of the whole tape, and each item's first."""
        hop, lengths = self._hop, np.array([len(wave) for wave in waves])
        slots = Packing(-(-lengths // hop), self._ops.device)
        firsts, end = slots.starts[:-1], int(slots.starts[-1]) * hop
        tape = transfer.tape(waves, firsts * hop, end + self._field + hop, self._ops.device)
        if self._normalize:
            standardised(tape[:end].view(-1, hop), slots, lengths)
        first = self._with_group_norm(tape, slots, lengths) if self._grouped else self._first
        total, step = int(firsts[-1] + (lengths[-1] - self._field) // hop + 1), self._ops.block_frames
        blocks = [
            self._block(tape[start * hop :], first, slots.owners[start:], min(step, total - start))
            for start in range(0, total, step)
        ]
        return (torch.cat(blocks) if len(blocks) > 1 else blocks[0]), firsts

    def _block(self, samples: Tensor, first: FirstLayer, owners: Tensor, frames: int) -> Tensor:
        ops, taps = self._ops, len(first.weight)
        steps = ((frames - 1) * self._hop + self._field - taps) // first.stride + 1
        slots = -(-steps // first.steps_per_frame)
        x = ops.first_layer(samples[: slots * self._hop + taps - first.stride], first, owners[:slots])[:steps]
        for conv, norm in self._rest:
            x = ops.norm(ops.convolve(x, conv), norm, None, "gelu") if norm else ops.convolve(x, conv, "gelu")
        return x

    def _with_group_norm(self, tape: Tensor, slots: Packing, lengths: np.ndarray) -> FirstLayer:
        """Fold each item's norm into a scale and a shift. The stock one averages over a batch's padding.

        A channel is linear in the window, so its mean and variance follow from the windows' mean and
        covariance. The wide, unnormalised activations are never formed.
        """
        first = self._first
        weight, taps, per_frame = first.weight.double(), len(first.weight), first.steps_per_frame
        steps = slots.send((lengths - taps) // first.stride + 1)[:, None]
        place = slots.device_places[:, None] * per_frame + torch.arange(per_frame, device=tape.device)
        windows = tape.unfold(0, taps, first.stride)[: place.numel()].unflatten(0, place.shape)
        windows = windows.double().masked_fill_((place >= steps[slots.owners])[..., None], 0)
        mean = slots.reduce(windows.sum(1)) / steps
        second = (slots.reduce((windows.mT @ windows).flatten(1)) / steps).unflatten(1, (taps, taps))
        variance = (((second - mean[:, :, None] * mean[:, None]) @ weight) * weight).sum(1).clamp(min=0)
        scale = first.scale * torch.rsqrt(variance + 1e-5)
        shift = first.shift - mean @ weight * scale
        return first._replace(scale=scale.float().contiguous(), shift=shift.float().contiguous())
