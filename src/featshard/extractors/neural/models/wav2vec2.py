"""wav2vec 2.0, with XLS-R and MMS. HuBERT is the same but for two optional norms."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.models.waveform import WaveformEncoder
from featshard.extractors.neural.ops.parts import PositionBias
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.weights import Weights

_POSITIONS = "encoder.pos_conv_embed"


class Wav2Vec2:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Plain,
        layers: Sequence[int],
        field: int,
        normalize: bool,
        adapter: Path | None,
    ) -> None:
        self._checkpoint, self._ops, self._layers = checkpoint, ops, layers
        self._eps = eps = checkpoint["layer_norm_eps"]
        self._norm_first = checkpoint["do_stable_layer_norm"]
        weights = Weights(checkpoint.folder, checkpoint["model_type"], ops, adapter)
        self._waveform = WaveformEncoder(checkpoint, weights, ops, field, normalize)
        normed = checkpoint.model_type != "hubert" or checkpoint["feat_proj_layer_norm"]
        self._input_norm = weights.norm("feature_projection.layer_norm", eps) if normed else None
        self._projection = weights.linear("feature_projection.projection")
        self._batch_norm = _batch_norm(weights) if checkpoint.get("conv_pos_batch_norm") else None
        self._positions = weights.convolution(
            f"{_POSITIONS}.conv",
            groups=checkpoint["num_conv_pos_embedding_groups"],
            left=checkpoint["num_conv_pos_embeddings"] // 2,
        )
        self._norm = weights.norm("encoder.layer_norm", eps)
        depth = min(max(layers), checkpoint["num_hidden_layers"])
        self._blocks = [self._block(weights, f"encoder.layers.{number}") for number in range(depth)]

    def _block(self, weights: Weights, name: str) -> blocks.Block:
        checkpoint, ops, adapter = self._checkpoint, self._ops, None
        if self._norm_first and checkpoint.config.get("adapter_attn_dim"):
            adapter = blocks.Adapter(
                weights.norm(f"{name}.adapter_layer.norm"),
                weights.linear(f"{name}.adapter_layer.linear_1"),
                weights.linear(f"{name}.adapter_layer.linear_2"),
            )
        return blocks.Block(
            blocks.Attention(
                ops,
                weights.linear(*(f"{name}.attention.{part}_proj" for part in "qkv")),
                weights.linear(f"{name}.attention.out_proj"),
                checkpoint["num_attention_heads"],
                self._position_bias(weights, f"{name}.attention"),
            ),
            weights.norm(f"{name}.layer_norm", self._eps),
            blocks.FeedForward(
                ops,
                weights.linear(f"{name}.feed_forward.intermediate_dense"),
                weights.linear(f"{name}.feed_forward.output_dense"),
                blocks.activation_of(checkpoint["hidden_act"]),
            ),
            weights.norm(f"{name}.final_layer_norm", self._eps),
            adapter,
        )

    def _position_bias(self, weights: Weights, name: str) -> PositionBias:
        return None

    def __call__(self, waves: Sequence[np.ndarray]) -> list[Tensor]:
        ops = self._ops
        x, packing = self._waveform(waves)
        x = ops.linear(ops.norm(x, self._input_norm) if self._input_norm else x, self._projection)
        seen = torch.addcmul(self._batch_norm[1], x, self._batch_norm[0]) if self._batch_norm else x
        positions = ops.convolve_items(seen, self._positions, packing, "gelu")
        if self._norm_first:
            states = blocks.norm_before(ops, self._blocks, self._norm, x, positions, packing)
        else:
            states = blocks.norm_after(ops, self._blocks, ops.norm(x, self._norm, positions), packing)
        return blocks.chosen(states, self._layers)


def _batch_norm(weights: Weights) -> tuple[Tensor, Tensor]:
    """Return it as a scale and a shift."""
    parts = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = (weights.exact(f"{_POSITIONS}.batch_norm.{part}") for part in parts)
    scale = weight * torch.rsqrt(variance + 1e-5)
    return weights.cast(scale), weights.cast(bias - mean * scale)
