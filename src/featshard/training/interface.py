"""What users see of a loader. It imports no torch, so that the name `featshard.Loader` needs none."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from featshard.format.statistics import mean_and_variance
from featshard.store import reader_of
from featshard.training.schedule import Schedule


class Loader:
    """One rank's batches. `featshard.loader` makes it; each `for` over it is one epoch."""

    _schedule: Schedule

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._schedule.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. The step of a state just loaded is kept if it lies in this epoch."""
        self._schedule.set_epoch(epoch)

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch, which is the same in every epoch and on every rank."""
        return self._schedule.steps_per_epoch()

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def statistics(self, feature: str, ignore: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return `Store.statistics` of all stores together. Items count as often as `weights` says."""
        stores, weights = self._schedule.stores, self._schedule.options.weights
        if feature not in self._schedule.options.features:  # only those are known to agree between the stores
            raise ValueError(f"the loader does not read {feature!r}. Add it to the loader's features.")
        shares = zip(weights or map(len, stores), stores, strict=True)
        repeats = [share / len(store) for share, store in shares]
        return mean_and_variance(list(map(reader_of, stores)), feature, ignore, repeats)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the loader has come. It is plain JSON, and the same on every rank."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` start at the batch that followed when `state` was taken."""
        self._schedule.load_state_dict(state)
