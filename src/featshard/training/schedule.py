"""Where a loader stands, the batches that lie ahead of it, and the state that saves both."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from featshard.errors import FeatshardError, plural
from featshard.store import Store
from featshard.training import order
from featshard.training.eligible import EligibleItems
from featshard.training.options import LoaderOptions, require_count
from featshard.training.order import BatchOrder
from featshard.training.ranks import Ranks
from featshard.util.files import checksum, digest

_STATE_KEYS = {"epoch", "step", "stores", "settings", "plan"}
_WAY_OUT = "To go on from the start of an epoch instead, call `set_epoch` and load no state."


@dataclass
class Cursor:
    """One `for` over the loader, and how far it has come."""

    epoch: int
    step: int = 0  # batches handed out, since the number of ranks last changed
    ranks: int | None = None  # how many took those steps
    earlier: tuple[tuple[int, int], ...] = ()  # other numbers of ranks in this epoch, each with its steps
    fixed_length: bool = True  # not in the states of version 0.1, whose epochs differ in length
    is_loaded: bool = False  # it comes from a state
    has_begun: bool = False


class Schedule:
    def __init__(
        self,
        stores: Sequence[Store],
        eligible: EligibleItems,
        options: LoaderOptions,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self.stores, self._positions, self.options = stores, eligible.positions, options
        self._items = order.ItemSizes(eligible.lengths, eligible.batch_limits, eligible.counts)
        self._ranks = Ranks(rank, world_size)
        self.cursor = Cursor(0)
        self._epoch_offset = 0  # of this loader's epochs over a trainer's count of them
        self._trainer_has_resumed = False  # a trainer has begun an epoch at the loaded cursor
        self._counts: dict[int, int] = {}  # the batches of an epoch, for each number of ranks
        self._planned: tuple[object, BatchOrder, str] | None = None

    @property
    def items(self) -> int:
        return len(self._positions)

    @property
    def rank(self) -> int:
        return self._ranks.get()[0]

    def steps_per_epoch(self) -> int:
        ranks = self._ranks.get()[1]
        return self._count(ranks) // ranks

    def set_epoch(self, epoch: int) -> None:
        require_count("epoch", epoch, 0)
        self._epoch_offset = 0
        self.cursor = self._unused_cursor() if epoch == self.cursor.epoch else Cursor(int(epoch))

    def follow_trainer(self, epoch: int) -> None:
        """Take a trainer's epoch, which Lightning tells only after it has called `iter`.

        A loaded cursor wins over that count, which runs ahead when training was stopped within an epoch.
        """
        cursor = self.cursor
        if cursor.is_loaded and not cursor.has_begun:
            is_finished = cursor.step == len(self.plan(cursor)) and epoch != cursor.epoch
            own = cursor.epoch + (is_finished or self._trainer_has_resumed)
            self._epoch_offset, self._trainer_has_resumed = own - epoch, own == cursor.epoch
            if own == cursor.epoch:
                self._warn_if_cut_short(cursor)
                return
            moved = Cursor(own, is_loaded=True)
        else:
            moved = Cursor(max(0, epoch + self._epoch_offset))
        if cursor.has_begun:
            self.cursor = moved
        else:
            vars(cursor).update(vars(moved))  # an iterator may already wait on it

    def _warn_if_cut_short(self, cursor: Cursor) -> None:
        steps = len(self.plan(cursor)) + sum(done for _, done in cursor.earlier)
        if cursor.earlier and (lost := steps - self.steps_per_epoch()) > 0:
            warnings.warn(
                "the state is from fewer ranks, and a trainer that counts the steps itself will leave out "
                f"this epoch's last {plural(lost, 'step')}. Add ranks at the end of an epoch to avoid that.",
                stacklevel=4,
            )

    def begin(self) -> Cursor:
        """Return the cursor of a new `for`. Older ones go on, but no longer count."""
        self._ranks.settle()
        self.cursor = self._unused_cursor()
        return self.cursor

    def _unused_cursor(self) -> Cursor:
        return Cursor(self.cursor.epoch) if self.cursor.has_begun else dataclasses.replace(self.cursor)

    def seed(self, cursor: Cursor) -> list[int]:
        """Return what, with a step's number, seeds its crops and its transform."""
        stage = [len(cursor.earlier)] if cursor.earlier else []
        return [self.options.seed, cursor.epoch, self.rank, *stage]

    def plan(self, cursor: Cursor) -> BatchOrder:
        """Return this rank's batches, as positions. `cursor.step` counts within them."""
        return self._plan(cursor)[0]

    def _plan(self, cursor: Cursor) -> tuple[BatchOrder, str]:
        rank, ranks = self._ranks.get()
        if cursor.ranks not in (None, ranks):
            if cursor.step:
                cursor.earlier = (*cursor.earlier, (cursor.ranks or 1, cursor.step))
            cursor.step = 0
        cursor.ranks = ranks
        key = (cursor.epoch, cursor.earlier, cursor.fixed_length, rank, ranks)
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # its memory is needed for the next
            whole, plan_digest = self._for_all_ranks(cursor)
            self._planned = key, whole.share(rank, ranks), plan_digest
        return self._planned[1:]

    def _for_all_ranks(self, cursor: Cursor) -> tuple[BatchOrder, str]:
        """Return the batches of all ranks, and their digest."""
        sizes = [*(ranks for ranks, _ in cursor.earlier), cursor.ranks or 1]
        options = self._for_ranks(sizes[0])
        if not cursor.fixed_length:
            plan = order.even_out(order.draw_epoch(self._items, options, cursor.epoch), options)
        elif cursor.epoch == 0 and sizes[0] not in self._counts:  # spares a second draw
            plan = order.draw_epoch(self._items, options, 0)
            plan = order.with_count(plan, self._count(sizes[0], plan))
        else:
            plan = order.plan_epoch(self._items, options, cursor.epoch, self._count(sizes[0]))
        for (before, done), after in zip(cursor.earlier, sizes[1:], strict=True):
            plan = self._redistributed(plan.rest(before, done), after)
        plan = dataclasses.replace(plan, order=self._positions[plan.order])
        return plan, digest([checksum(part.data) for part in (plan.order, plan.starts, plan.sizes)])

    def _redistributed(self, rest: BatchOrder, ranks: int) -> BatchOrder:
        if self.options.drop_last:
            return order.with_count(rest, len(rest) - len(rest) % ranks)
        if len(rest) > len(rest.order) // ranks * ranks:
            raise FeatshardError(
                f"the epoch's last {plural(len(rest.order), 'item')} cannot give {ranks} ranks the same "
                f"number of batches. Finish it on the ranks that began it. {_WAY_OUT}"
            )
        return order.even_out(rest, self._for_ranks(ranks))

    def _count(self, ranks: int, first: BatchOrder | None = None) -> int:
        if ranks not in self._counts:
            options = self._for_ranks(ranks)
            first = order.draw_epoch(self._items, options, 0) if first is None else first
            self._counts[ranks] = order.count_batches(self._items, options, first)
        return self._counts[ranks]

    def _for_ranks(self, ranks: int) -> LoaderOptions:
        return dataclasses.replace(self.options, world_size=ranks)

    def state_dict(self) -> dict[str, Any]:
        cursor = self.cursor
        plan_digest = self._plan(cursor)[1]
        return {
            "epoch": cursor.epoch,
            "step": cursor.step,
            "stores": [store.info["digest"] for store in self.stores],
            "settings": self._settings(cursor.ranks or 1),
            "plan": plan_digest,
            "earlier_ranks": list(map(list, cursor.earlier)),
            "fixed_length": cursor.fixed_length,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cursor = self._saved_cursor(state)
        whole, plan_digest = self._for_all_ranks(cursor)
        if state["plan"] != plan_digest or cursor.step * (cursor.ranks or 1) > len(whole):
            raise FeatshardError(
                "the state follows another order: `duration_range` or `where` chose other items, or "
                f"featshard or NumPy changed version. {_WAY_OUT}"
            )
        if cursor.ranks != self._ranks.get()[1] and self._ranks.are_known:
            self._plan(cursor)  # they may be unable to share the rest
        self.cursor, self._trainer_has_resumed = cursor, False

    def _saved_cursor(self, state: Mapping[str, Any]) -> Cursor:
        if not isinstance(state, Mapping) or not set(state) >= _STATE_KEYS:
            raise FeatshardError("this is not a loader's state. Pass what `state_dict()` returned.")
        if list(state["stores"]) != [store.info["digest"] for store in self.stores]:
            paths = ", ".join(str(store.path) for store in self.stores)
            raise FeatshardError(
                f"the state is from another store than {paths}, or from before an update. {_WAY_OUT}"
            )
        ranks = state["settings"].get("world_size")
        for name, value in self._settings(ranks).items():
            if (saved := state["settings"].get(name)) != value:
                raise FeatshardError(
                    f"the state was saved with {name}={saved!r}, and this loader has {value!r}. {_WAY_OUT}"
                )
        require_count("epoch", state["epoch"], 0)
        require_count("step", state["step"], 0)
        earlier = tuple((int(size), int(steps)) for size, steps in state.get("earlier_ranks", ()))
        fixed_length = state.get("fixed_length", False)
        return Cursor(int(state["epoch"]), int(state["step"]), ranks, earlier, fixed_length, is_loaded=True)

    def _settings(self, ranks: int) -> dict[str, Any]:
        values = dataclasses.asdict(self._for_ranks(ranks))
        return dict(json.loads(json.dumps(values, default=lambda number: number.item())))
