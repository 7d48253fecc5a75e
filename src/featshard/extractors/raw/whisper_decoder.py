"""Whisper's decoder, one token at a time for a batch.

Cross-attention looks at the encoder's states themselves: the projection of the keys is applied to the query,
and that of the values to the result. So no layer holds keys and values for 1,500 frames, which for large-v3
take 490 MB an item, and none computes them.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.ops.parts import Activation, Linear, Norm
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.weights import Weights

_GROWTH = 32  # positions by which the keys and values of earlier tokens grow


class _Layer(NamedTuple):
    own_norm: Norm
    own_qkv: Linear
    own_out: Linear
    cross_norm: Norm
    cross_query: Linear
    cross_keys: Tensor  # (heads, head width, width), scaled as the scores are
    cross_values: Tensor  # (heads, width, head width)
    cross_bias: Tensor  # of the values
    cross_out: Linear
    feed_forward_norm: Norm
    feed_forward: blocks.FeedForward


class Decoding:
    """What the decoder holds of a batch."""

    def __init__(self, states: Tensor, layers: int, heads: int) -> None:
        self.states, self.length = states, 0
        self.past = [states.new_empty(len(states), 2, heads, 0, states.shape[2] // heads)] * layers

    def keep(self, rows: list[int]) -> None:
        self.states, self.past = self.states[rows], [past[rows] for past in self.past]

    def make_room(self) -> None:
        if self.length == self.past[0].shape[3]:
            self.past = [functional.pad(past, (0, 0, 0, _GROWTH)) for past in self.past]


class Decoder:
    def __init__(self, checkpoint: Checkpoint, ops: Plain) -> None:
        weights, self._ops = Weights(checkpoint.folder, "model", ops), ops
        self._heads, self._on_cpu = checkpoint["decoder_attention_heads"], ops.device.type == "cpu"
        self._tokens = weights.cast(weights.exact("decoder.embed_tokens.weight"))
        self._positions = weights.cast(weights.exact("decoder.embed_positions.weight"))
        is_tied = checkpoint.config.get("tie_word_embeddings", True)
        self._head = weights.cast((self._tokens if is_tied else weights.exact("proj_out.weight")).T)
        self._norm = weights.norm("decoder.layer_norm")
        activation = blocks.activation_of(checkpoint.config.get("activation_function", "gelu"))
        self._layers = [
            self._layer(weights, f"decoder.layers.{number}", activation)
            for number in range(checkpoint["decoder_layers"])
        ]
        self.max_length, self.vocabulary = len(self._positions), len(self._tokens)

    def _layer(self, weights: Weights, name: str, activation: Activation) -> _Layer:
        cross = f"{name}.encoder_attn"
        keys, values = (
            weights.exact(f"{cross}.{x}_proj.weight").unflatten(0, (self._heads, -1)) for x in "kv"
        )
        return _Layer(
            weights.norm(f"{name}.self_attn_layer_norm"),
            weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            weights.linear(f"{name}.self_attn.out_proj"),
            weights.norm(f"{cross}_layer_norm"),
            weights.linear(f"{cross}.q_proj"),
            weights.cast(keys * keys.shape[1] ** -0.5),
            weights.cast(values.mT),
            weights.cast(weights.exact(f"{cross}.v_proj.bias")),
            weights.linear(f"{cross}.out_proj"),
            weights.norm(f"{name}.final_layer_norm"),
            blocks.FeedForward(
                self._ops, weights.linear(f"{name}.fc1"), weights.linear(f"{name}.fc2"), activation
            ),
        )

    def start(self, states: Tensor) -> Decoding:
        return Decoding(states.to(self._ops.dtype), len(self._layers), self._heads)

    def step(self, batch: Decoding, tokens: Tensor) -> Tensor:
        """Take one more token of each item, and return the last hidden states."""
        ops, place = self._ops, batch.length
        batch.make_room()
        batch.length += 1
        x = self._tokens[tokens] + self._positions[place]
        for layer, past in zip(self._layers, batch.past, strict=True):
            qkv = ops.linear(ops.norm(x, layer.own_norm), layer.own_qkv).unflatten(1, (3, self._heads, -1))
            past[:, :, :, place] = qkv[:, 1:]
            seen = functional.scaled_dot_product_attention(
                qkv[:, 0, :, None], *past[:, :, :, : place + 1].unbind(1)
            )
            x = x + ops.linear(seen.flatten(1), layer.own_out)
            x = x + self._cross_attention(layer, ops.norm(x, layer.cross_norm), batch.states)
            x = x + layer.feed_forward(ops.norm(x, layer.feed_forward_norm))
        return ops.norm(x, self._norm)

    def _cross_attention(self, layer: _Layer, x: Tensor, states: Tensor) -> Tensor:
        by_head = self._ops.linear(x, layer.cross_query).unflatten(1, (self._heads, -1)).transpose(0, 1)
        queries = (by_head @ layer.cross_keys).transpose(0, 1)
        if self._on_cpu:  # the heads stand in for queries
            keys = states[:, None]
            heard = functional.scaled_dot_product_attention(queries[:, None], keys, keys, scale=1.0)[:, 0]
        else:  # a GPU's kernels for attention are made for narrow heads
            heard = (queries @ states.mT).softmax(2) @ states
        values = (heard.transpose(0, 1) @ layer.cross_values).transpose(0, 1).flatten(1)
        return self._ops.linear(values + layer.cross_bias, layer.cross_out)

    def logits(self, hidden: Tensor) -> Tensor:
        return (hidden @ self._head).float()
