"""Runs batches through a loaded model, brings each feature's arrays to the host, and spot-checks them."""

import logging
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from featshard.extractors.base import Computed, Wait
from featshard.extractors.kmeans import OnDevice
from featshard.extractors.neural import runtime  # first: it explains a missing torch

# isort: split
import torch
from torch import Tensor

from featshard.extractors.neural import spot_check, transfer
from featshard.extractors.neural.backends import STOCK
from featshard.extractors.neural.network import OVERFLOWED, PINNED_BYTES, Identity, Network
from featshard.extractors.neural.packing import Packing
from featshard.extractors.neural.selection import Selector

_ITEMS_TRIED = 3  # for one that does not overflow
log = logging.getLogger("featshard")


class Member(Protocol):
    """A feature that is taken from the model's states."""

    layers: list[int]
    stored_dtype: str

    def rows(self, states: dict[int, Tensor], packing: Packing) -> tuple[Tensor, Packing]: ...


class Labelling(NamedTuple):
    """The nearest centroid of each of a member's rows."""

    member: int
    centroids: np.ndarray


class Runner:
    """Each `Wait` gives the members' arrays, and then each labelling's, of shape (frames, 1)."""

    def __init__(
        self,
        network: Network,
        members: Sequence[Member],
        labellings: Sequence[Labelling],
        device: torch.device,
        precision: str,
        identity: Identity,
        batch_seconds: float,
    ) -> None:
        self._network, self._members, self._labellings = network, members, labellings
        self._layers = sorted({layer for member in members for layer in member.layers})
        self.device, self._identity, self._batch_seconds = device, identity, batch_seconds
        self._selector = Selector(network, self._layers, device, precision, identity, batch_seconds)
        self.model, self.backend, self._ops = self._selector.load()
        self._nearest = [OnDevice(labelling.centroids, str(device)) for labelling in labellings]
        self._checked_size, self._checking = 0, threading.Lock()

    def start(self, inputs: Sequence[Any]) -> Wait:
        try:
            if not self._needs_check(inputs):
                return self._start(inputs)
            with self._checking:
                computed = self._checked(inputs)
            return lambda: computed
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError):
                self._selector.require_working_device(self.backend)  # else an item would get the blame
            raise

    def _needs_check(self, inputs: Sequence[Any]) -> bool:
        """The test batch is small, and takes none of a real batch's ways to the host."""
        if self.backend == STOCK or (len(inputs) == 1 and self.device.type == "cpu"):
            return False
        return spot_check.is_due(sum(map(len, inputs)), self._checked_size)

    def _checked(self, inputs: Sequence[Any]) -> list[Computed]:
        while True:
            computed = self._start(inputs)()
            if self.backend == STOCK or not (problem := self._problem(inputs, computed)):
                return computed
            cause = f"in a real batch through {self.backend}, {problem}"
            self._selector.reject(self.backend)
            del self.model  # to make room for the next
            self.model, self.backend, self._ops = self._selector.load(cause)
            self._checked_size = 0

    def _problem(self, inputs: Sequence[Any], computed: list[Computed]) -> str | None:
        """The last item lies at the highest offsets, and is the shortest."""
        for place in list(reversed(range(len(inputs))))[:_ITEMS_TRIED]:
            if expected := self._plainly(inputs[place]):
                self._checked_size = sum(map(len, inputs))
                sources = [(computed[one.member][place], one.centroids) for one in self._labellings]
                return spot_check.problem(computed, place, expected, sources, self.backend.precision)
        return None

    def _plainly(self, value: Any) -> list[np.ndarray] | None:
        """Compute an item alone in plain PyTorch, with blocking copies and NumPy's cast; None on overflow."""
        assert self._ops
        with transfer.blocking():
            with self._ops.plain():
                states, packing = self._states([value])
            with runtime.computing(self.device):
                if not states[self._layers[-1]].isfinite().all():
                    return None
                arrays = [runtime.to_numpy(member.rows(states, packing)[0]) for member in self._members]
        with np.errstate(over="ignore"):
            return [
                array.astype(member.stored_dtype) if array.dtype.kind == "f" else array
                for array, member in zip(arrays, self._members, strict=True)
            ]

    def _states(self, inputs: Sequence[Any]) -> tuple[dict[int, Tensor], Packing]:
        with runtime.computing(self.device, self.backend.precision):
            states = self.model(inputs)
        counts = getattr(states, "counts", None) or [self._network.num_frames(len(value)) for value in inputs]
        return dict(zip(self._layers, states, strict=True)), Packing(counts, self.device)

    def _start(self, inputs: Sequence[Any]) -> Wait:
        precision = self.backend.precision
        with transfer.blocking() if self.backend == STOCK else nullcontext():
            states, packing = self._states(inputs)
            with runtime.computing(self.device):
                waits = self._download([self._as_stored(member, states, packing) for member in self._members])
                # An overflow reaches every later layer, but tokens and pooled vectors need not show it.
                last = states[self._layers[-1]]
                totals = transfer.download(packing.reduce(last.sum(1, True, dtype=torch.float32)))

        def wait() -> list[Computed]:
            try:
                computed = [fetched() for fetched in waits]
                overflowed = np.flatnonzero(~np.isfinite(totals()[0])).tolist()
            except RuntimeError:
                self._selector.require_working_device(self.backend)
                raise
            for place in overflowed:
                again = self._again(inputs[place], precision, computed, place)
                for own, (array,) in zip(computed, again, strict=True):
                    own[place] = array
            return computed

        return wait

    @staticmethod
    def _as_stored(member: Member, states: dict[int, Tensor], packing: Packing) -> tuple[Tensor, Packing]:
        rows, items = member.rows(states, packing)
        return (rows.to(getattr(torch, member.stored_dtype)) if rows.is_floating_point() else rows), items

    def _download(self, outputs: list[tuple[Tensor, Packing]]) -> list[transfer.WaitForItems]:
        for labelling, nearest in zip(self._labellings, self._nearest, strict=True):
            rows, items = outputs[labelling.member]
            outputs.append((nearest.of_rows(rows.flatten(1))[:, None], items))
        # One long item can pass the limit that a batch's budget keeps.
        too_large = sum(rows.nbytes for rows, _ in outputs) > PINNED_BYTES
        with transfer.blocking() if too_large else nullcontext():
            return [transfer.download_items(rows, items) for rows, items in outputs]

    def _again(self, value: Any, precision: str, computed: list[Computed], place: int) -> list[Computed]:
        """Redo an item whose states are not finite. Where a wider type cannot help, NaN has it refused."""
        if precision == "float16":
            return self._in_float32.start([value])()
        return [[np.full(own[place].shape, np.nan, np.float32)] for own in computed]

    @cached_property
    def _in_float32(self) -> "Runner":
        log.warning(OVERFLOWED, self._identity.name)
        outputs = self._members, self._labellings
        return Runner(self._network, *outputs, self.device, "float32", self._identity, self._batch_seconds)
