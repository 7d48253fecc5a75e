"""Whisper's encoder. It sees 30 seconds at a time, padded with silence; only frames of audio are kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural import transfer
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.models.waveform import standardised
from featshard.extractors.neural.ops.parts import Convolution
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing
from featshard.extractors.neural.weights import Weights
from featshard.extractors.spectral import whisper_mel

_HOP = 2 * whisper_mel.HOP
_CHUNKS_AT_ONCE = 32


class Whisper:
    def __init__(self, checkpoint: Checkpoint, ops: Plain, layers: Sequence[int], normalize: bool) -> None:
        depth = checkpoint["encoder_layers"]
        self._ops, self._normalize = ops, normalize
        self._layers = [depth + 1 if layer == depth else layer for layer in layers]  # both have the last norm
        weights = Weights(checkpoint.folder, "model", ops)
        self._window = torch.hann_window(whisper_mel.WINDOW, dtype=torch.float32, device=ops.device)
        filters = whisper_mel.slaney_filters(checkpoint["num_mel_bins"])
        self._filters = torch.from_numpy(filters).to(ops.device, torch.float32)
        self._convolutions = weights.convolution("encoder.conv1"), weights.convolution("encoder.conv2", 2)
        self._positions = weights.cast(weights.exact("encoder.embed_positions.weight"))
        self._norm = weights.norm("encoder.layer_norm")
        self._blocks = [
            _block(checkpoint, weights, ops, f"encoder.layers.{n}") for n in range(min(max(layers), depth))
        ]

    def __call__(self, waves: Sequence[np.ndarray]) -> list[Tensor]:
        chunk, lengths = len(self._positions) * _HOP, np.array([len(wave) for wave in waves])
        frames = Packing(-(-lengths // _HOP), self._ops.device)
        end = int(frames.starts[-1]) * _HOP
        tape = transfer.tape(waves, frames.starts[:-1] * _HOP, end + chunk, self._ops.device)
        if self._normalize:
            standardised(tape[:end].view(-1, _HOP), frames, lengths)
        chunks = [
            (start * _HOP + first, min(chunk, length - first))
            for start, length in zip(frames.starts.tolist(), lengths.tolist(), strict=False)
            for first in range(0, length, chunk)
        ]
        step = 1 if self._ops.itemwise else _CHUNKS_AT_ONCE
        parts = [self._encode(tape, *np.array(chunks[n : n + step]).T) for n in range(0, len(chunks), step)]
        return [torch.cat(layer) for layer in zip(*parts, strict=True)]

    def _encode(self, tape: Tensor, starts: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
        ops, size = self._ops, len(self._positions)
        whole = Packing([size] * len(starts), ops.device)
        samples = tape.unfold(0, size * _HOP, _HOP)[whole.send(starts // _HOP)]
        samples.masked_fill_(torch.arange(size * _HOP, device=ops.device) >= whole.send(lengths)[:, None], 0)
        x = self._log_mel(samples).to(ops.dtype)
        for conv in self._convolutions:
            x = self._convolve(x, conv)
        positions = self._positions.repeat(len(x), 1)
        states = blocks.norm_before(ops, self._blocks, self._norm, x.flatten(0, 1), positions, whole)
        heard = Packing(-(-lengths // _HOP), ops.device).rows_from(whole.starts[:-1])
        return [state[heard] for state in blocks.chosen(states, self._layers)]

    def _log_mel(self, samples: Tensor) -> Tensor:
        mirrored = functional.pad(samples, (whisper_mel.WINDOW // 2,) * 2, "reflect")
        frames = mirrored.unfold(1, whisper_mel.WINDOW, whisper_mel.HOP)[:, :-1] * self._window
        mel = (torch.fft.rfft(frames).abs().square_() @ self._filters).clamp_(min=1e-10).log10_()
        floor = mel.amax((1, 2), keepdim=True) - whisper_mel.DYNAMIC_RANGE
        return (torch.maximum(mel, floor) + 4) / 4

    def _convolve(self, x: Tensor, conv: Convolution) -> Tensor:
        """Take and return (chunks, steps, channels). With a zero at both ends of each, all go as one."""
        padded = functional.pad(x, (0, 0, 1, 1))
        output = self._ops.convolve(padded.flatten(0, 1), conv, "gelu")
        return output.unfold(0, x.shape[1] // conv.stride, padded.shape[1] // conv.stride).mT


def _block(checkpoint: Checkpoint, weights: Weights, ops: Plain, name: str) -> blocks.Block:
    return blocks.Block(
        blocks.Attention(
            ops,
            weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            weights.linear(f"{name}.self_attn.out_proj"),
            checkpoint["encoder_attention_heads"],
        ),
        weights.norm(f"{name}.self_attn_layer_norm"),
        blocks.FeedForward(
            ops,
            weights.linear(f"{name}.fc1"),
            weights.linear(f"{name}.fc2"),
            blocks.activation_of(checkpoint["activation_function"]),
        ),
        weights.norm(f"{name}.final_layer_norm"),
    )
