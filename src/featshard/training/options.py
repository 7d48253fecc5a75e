"""The loader's settings that decide its batches. A saved state holds them."""

import math
import numbers
from dataclasses import dataclass

BUDGETS = ("max_duration", "max_frames", "max_samples", "max_items")


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    features: tuple[str, ...]
    max_duration: float | None = None
    max_frames: int | None = None
    max_samples: int | None = None
    max_items: int | None = None
    drop_last: bool = False
    shuffle: bool = True
    bucket: bool = True
    seed: int = 0
    streaming: bool = False
    buffer_batches: int = 48
    crop: float | None = None
    weights: tuple[float, ...] | None = None
    world_size: int = 1

    def __post_init__(self) -> None:
        if all(getattr(self, name) is None for name in BUDGETS):
            raise ValueError(f"the loader needs a batch size. Give one of: {', '.join(BUDGETS)}.")
        for name in ("max_duration", "crop"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise ValueError(f"`{name}` must be a positive number of seconds, not {value!r}")
        for name in (*BUDGETS[1:], "buffer_batches", "world_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        require_count("seed", self.seed, 0)
        if self.weights is not None and not (
            all(0 <= weight < math.inf for weight in self.weights) and sum(self.weights) > 0
        ):
            raise ValueError(f"`weights` must be 0 or more, and not all 0; got {list(self.weights)}")

    @property
    def run_length(self) -> int:
        """Return how many neighbouring items are shuffled as one, and so read with one request.

        A buffer then holds four runs for each item of a batch, so few items of a batch share a run.
        """
        return max(1, self.buffer_batches // 4) if self.streaming else 1


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number from {least} up, not {value!r}")
