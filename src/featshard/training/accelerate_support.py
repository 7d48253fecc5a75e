"""What Accelerate's own loaders do for a loop, for a loader that `Accelerator.prepare` has seen."""

from collections.abc import Generator, Iterable
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState, PartialState
from accelerate.utils import send_to_device


class _Pass(DataLoaderStateMixin):
    """Its `remainder` stays -1: no item is repeated to even out the ranks, so none is to be taken back."""

    def __init__(self) -> None:
        self.gradient_state = GradientState()


def as_prepared(batches: Iterable[Any], count: int) -> Generator[Any, None, None]:
    """Move the batches to the device, and mark the last, at which `accumulate` applies the gradients."""
    state = _Pass()
    state.begin()
    try:
        for number, batch in enumerate(batches, 1):
            state.end_of_dataloader = number == count
            yield send_to_device(batch, PartialState().device, non_blocking=True)
    finally:
        state.end()
