"""Times a model's Triton kernels beside plain PyTorch, on a full batch."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from featshard.extractors.neural.backends import SwitchableOps
from featshard.extractors.neural.network import Model, Network

_ROUNDS = 3
_STEADY = 1.25  # of a backend's slowest round to its fastest, on a card that nothing else uses


class Speeds(NamedTuple):
    by_backend: dict[str, float]  # in times real time
    steady: bool


def speeds(network: Network, model: Model, ops: SwitchableOps, seconds: float) -> Speeds | None:
    """Return None where not even one item fits in the card's free memory."""
    while True:
        batch = network.full_batch(seconds)
        try:
            rounds = [
                (_seconds(model, batch, ops, nullcontext()), _seconds(model, batch, ops, ops.plain()))
                for _ in range(1 + _ROUNDS)
            ]
            break
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                return None
            seconds /= 2
    # The first round allocates and plans. Others on the card slow both backends, as those take turns.
    times = dict(zip(("triton", "plain"), zip(*rounds[1:], strict=True), strict=True))
    return Speeds(
        {name: float(f"{seconds / min(own):.4g}") for name, own in times.items()},
        all(max(own) <= _STEADY * min(own) for own in times.values()),
    )


def _seconds(
    model: Model, batch: Sequence[Any], ops: SwitchableOps, backend: AbstractContextManager[None]
) -> float:
    device = torch.get_device_module(ops.device)
    with backend:
        device.synchronize(ops.device)
        start = time.perf_counter()
        model(batch)
        device.synchronize(ops.device)
        return time.perf_counter() - start
