"""The transformer that these models share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from featshard.extractors.neural.checkpoint import Unsupported
from featshard.extractors.neural.ops.parts import Activation, Linear, Norm, PositionBias
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "swish": "silu", "silu": "silu"}


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name}")
    return _ACTIVATIONS[name]


@dataclass
class Attention:
    ops: Plain
    qkv: Linear
    out: Linear
    heads: int
    bias: PositionBias = None

    def __post_init__(self) -> None:
        self._centred = self.ops.dtype.itemsize > 2

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        if not self._centred:
            self._centre_keys(x)
        qkv = self.ops.linear(x, self.qkv)
        return self.ops.linear(self.ops.attend(qkv, x, self.heads, packing, self.bias), self.out)

    def _centre_keys(self, x: Tensor) -> None:
        """Take the mean key of the first batch, which is always the test batch, out of every key.

        Keys can share a mean so large that 16 bits lose their differences. Softmax ignores it.
        """
        keys = slice(x.shape[1], 2 * x.shape[1])
        assert self.qkv.bias is not None
        self.qkv.bias[keys] = -(self.qkv.weight[keys].float() @ x.float().mean(0))
        self._centred = True


class FeedForward(NamedTuple):
    ops: Plain
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.up, self.activation), self.down)


class Adapter(NamedTuple):
    """What MMS adds to each block for a language."""

    norm: Norm
    down: Linear
    up: Linear


class Block(NamedTuple):
    attention: Attention
    attention_norm: Norm
    feed_forward: FeedForward
    feed_forward_norm: Norm
    adapter: Adapter | None = None


def norm_after(ops: Plain, blocks: Sequence[Block], x: Tensor, packing: Packing) -> Iterator[Tensor]:
    """Yield what enters each block, what leaves the last, and that again as the last hidden state."""
    for block in blocks:
        yield x
        x = ops.norm(x, block.attention_norm, block.attention(x, packing))
        x = ops.norm(x, block.feed_forward_norm, block.feed_forward(x))
    yield from (x, x)


def norm_before(
    ops: Plain, blocks: Sequence[Block], last: Norm, x: Tensor, add: Tensor, packing: Packing
) -> Iterator[Tensor]:
    """The same from `x + add`, with a norm for the last. Each sum is left to the norm that follows it."""
    for block in blocks:
        x, normed = ops.add_and_norm(x, add, block.attention_norm)
        yield x
        x, normed = ops.add_and_norm(x, block.attention(normed, packing), block.feed_forward_norm)
        add = block.feed_forward(normed)
        if adapter := block.adapter:
            x, normed = ops.add_and_norm(x, add, adapter.norm)
            add = ops.linear(functional.relu(ops.linear(normed, adapter.down)), adapter.up)
    yield from ops.add_and_norm(x, add, last)


def chosen(states: Iterator[Any], layers: Sequence[int]) -> list[Any]:
    """Return some of the states, and compute none past the highest."""
    kept = {n: state for n, state in zip(range(max(layers) + 1), states, strict=False) if n in layers}
    return [kept[number] for number in layers]
