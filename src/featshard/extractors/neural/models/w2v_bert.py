"""w2v-BERT 2.0: a conformer over pairs of filterbank frames."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural.checkpoint import Checkpoint, Unsupported
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.ops.parts import RelativeKeys
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing
from featshard.extractors.neural.weights import Weights
from featshard.extractors.spectral.frames import Spectral


class _Conformer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, ops: Plain, name: str) -> None:
        eps, width, heads = (
            checkpoint[key] for key in ("layer_norm_eps", "hidden_size", "num_attention_heads")
        )
        self._ops, self._activation = ops, blocks.activation_of(checkpoint["hidden_act"])
        self._norms = {
            part: weights.norm(f"{name}.{part}layer_norm", eps)
            for part in ("ffn1_", "self_attn_", "conv_module.", "conv_module.depthwise_", "ffn2_", "final_")
        }
        self._before, self._after = (
            blocks.FeedForward(
                ops,
                weights.linear(f"{name}.{part}.intermediate_dense"),
                weights.linear(f"{name}.{part}.output_dense", scale=0.5),  # each adds half a step
                self._activation,
            )
            for part in ("ffn1", "ffn2")
        )
        vectors = weights.exact(f"{name}.self_attn.distance_embedding.weight") * (width // heads) ** -0.5
        self._attention = blocks.Attention(
            ops,
            weights.linear(*(f"{name}.self_attn.linear_{part}" for part in "qkv")),
            weights.linear(f"{name}.self_attn.linear_out"),
            heads,
            RelativeKeys(
                weights.cast(functional.pad(vectors, (0, 0, 0, -len(vectors) % 16))),  # for the matrix units
                checkpoint["left_max_position_embeddings"],
                checkpoint["right_max_position_embeddings"],
            ),
        )
        self._widen = weights.linear(f"{name}.conv_module.pointwise_conv1")
        self._depthwise = weights.convolution(
            f"{name}.conv_module.depthwise_conv",
            groups=width,
            left=checkpoint["conv_depthwise_kernel_size"] - 1,
        )
        self._mix = weights.linear(f"{name}.conv_module.pointwise_conv2")

    def __call__(self, x: Tensor, packing: Packing, masked: Tensor) -> Tensor:
        ops, norms = self._ops, self._norms
        x, normed = ops.add_and_norm(x, self._before(ops.norm(x, norms["ffn1_"])), norms["self_attn_"])
        x, normed = ops.add_and_norm(x, self._attention(normed, packing), norms["conv_module."])
        gated = functional.glu(ops.linear(normed.index_fill_(0, masked, 0), self._widen))
        convolved = ops.convolve_items(gated, self._depthwise, packing)
        convolved = ops.norm(convolved, norms["conv_module.depthwise_"], None, self._activation)
        x, normed = ops.add_and_norm(x, ops.linear(convolved, self._mix), norms["ffn2_"])
        return ops.norm(x, norms["final_"], self._after(normed))


class W2vBert:
    def __init__(
        self, checkpoint: Checkpoint, ops: Plain, layers: Sequence[int], fbank: Spectral, normalize: bool
    ) -> None:
        if (kind := checkpoint["position_embeddings_type"]) != "relative_key":
            raise Unsupported(f"its position embeddings are {kind}")
        self._ops, self._layers, self._fbank, self._normalize = ops, layers, fbank, normalize
        self._fbank_on_host = ops.itemwise
        if self._fbank_on_host:
            fbank.load("cpu", 0)
        else:
            fbank.use_torch(str(ops.device))
        weights = Weights(checkpoint.folder, "wav2vec2_bert", ops)
        self._input_norm = weights.norm("feature_projection.layer_norm", checkpoint["layer_norm_eps"])
        self._projection = weights.linear("feature_projection.projection")
        depth = min(max(layers), checkpoint["num_hidden_layers"])
        self._blocks = [_Conformer(checkpoint, weights, ops, f"encoder.layers.{n}") for n in range(depth)]

    def __call__(self, waves: Sequence[np.ndarray]) -> list[Tensor]:
        return blocks.chosen(self._states(*self._pairs(waves)), self._layers)

    def _pairs(self, waves: Sequence[np.ndarray]) -> tuple[Tensor, Packing]:
        if self._fbank_on_host:
            spectra = self._fbank(waves)
            rows, frames = (
                torch.from_numpy(np.concatenate(spectra)),
                Packing([*map(len, spectra)], self._ops.device),
            )
        else:
            rows, frames = self._fbank.packed(waves)
        if self._normalize:
            counts, rows = frames.device_counts[:, None], rows.double()
            rows -= (frames.reduce(rows) / counts)[frames.owners]
            rows *= torch.rsqrt(frames.reduce(rows.square()) / (counts - 1) + 1e-7)[frames.owners]
        # After an odd frame, the stock front end adds a pair that it masks and the model still outputs.
        pairs = Packing((frames.counts + 1) // 2, frames.device, key_counts=frames.counts // 2)
        even = rows.new_zeros(2 * int(pairs.starts[-1]), rows.shape[1], dtype=self._ops.dtype)
        even[frames.rows_from(2 * pairs.starts[:-1])] = rows.to(even.dtype)
        return even.view(-1, 2 * rows.shape[1]), pairs

    def _states(self, x: Tensor, packing: Packing) -> Iterator[Tensor]:
        masked = packing.send(packing.starts[1:][packing.key_counts < packing.counts] - 1)
        x = self._ops.linear(self._ops.norm(x, self._input_norm), self._projection).index_fill_(0, masked, 0)
        for block in self._blocks:
            yield x
            x = block(x, packing, masked)
        yield from (x, x)
