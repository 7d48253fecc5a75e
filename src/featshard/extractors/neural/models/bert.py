"""BERT, RoBERTa and DistilBERT, which differ in their names and in how they count positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from featshard.extractors.neural.checkpoint import Checkpoint, Unsupported
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing
from featshard.extractors.neural.weights import Weights


class _Names(NamedTuple):
    blocks: str
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    up: str
    down: str
    feed_forward_norm: str


_BERT = _Names(
    "encoder.layer",
    tuple(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = _Names(
    "transformer.layer",
    tuple(f"attention.{part}_lin" for part in "qkv"),
    *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


class Bert:
    def __init__(self, checkpoint: Checkpoint, ops: Plain, layers: Sequence[int], depth: int) -> None:
        config, kind = checkpoint.config, checkpoint["model_type"]
        if config.get("is_decoder"):
            raise Unsupported("it is a decoder")
        prefix = kind if kind in ("bert", "distilbert") else "roberta"
        weights, eps = Weights(checkpoint.folder, prefix, ops), config.get("layer_norm_eps", 1e-12)
        self._ops, self._layers = ops, layers
        self._padding = config["pad_token_id"] if prefix == "roberta" else None
        self.first_position = 0 if self._padding is None else self._padding + 1
        self._words = weights.cast(weights.exact("embeddings.word_embeddings.weight"))
        positions = weights.exact("embeddings.position_embeddings.weight")
        if kind != "distilbert":
            positions = positions + weights.exact("embeddings.token_type_embeddings.weight")[0]
        self._positions, self._norm = weights.cast(positions), weights.norm("embeddings.LayerNorm", eps)

        names = _DISTILBERT if kind == "distilbert" else _BERT
        heads = checkpoint["num_attention_heads"]
        activation = blocks.activation_of(config["activation" if kind == "distilbert" else "hidden_act"])
        self._blocks = [
            blocks.Block(
                blocks.Attention(
                    ops,
                    weights.linear(*(at + name for name in names.qkv)),
                    weights.linear(at + names.out),
                    heads,
                ),
                weights.norm(at + names.attention_norm, eps),
                blocks.FeedForward(
                    ops, weights.linear(at + names.up), weights.linear(at + names.down), activation
                ),
                weights.norm(at + names.feed_forward_norm, eps),
            )
            for at in (f"{names.blocks}.{number}." for number in range(min(max(layers), depth)))
        ]

    def __call__(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        packing, tokens = Packing([len(text) for text in texts], self._ops.device), np.concatenate(texts)
        places = packing.places
        if self._padding is not None:  # RoBERTa counts on from its padding token, and passes over that token
            real = tokens != self._padding
            counted = np.concatenate([[0], np.cumsum(real)])
            places = (
                counted[1:] - np.repeat(counted[packing.starts[:-1]], packing.counts)
            ) * real + self._padding
        x = self._ops.norm(
            self._words[packing.send(tokens)], self._norm, self._positions[packing.send(places)]
        )
        return blocks.chosen(blocks.norm_after(self._ops, self._blocks, x, packing), self._layers)
