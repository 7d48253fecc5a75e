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
from featshard.training.catalog import Catalog
from featshard.training.options import Options, require_count
from featshard.training.order import Plan
from featshard.training.ranks import Ranks
from featshard.util.files import checksum, digest

_STATE_KEYS = {"epoch", "step", "stores", "settings", "plan"}
_WAY_OUT = "To go on from the start of an epoch instead, call `set_epoch` and load no state."


@dataclass
class Place:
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
        catalog: Catalog,
        options: Options,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self.stores, self._positions, self.options = stores, catalog.positions, options
        self._items = order.Items(catalog.lengths, catalog.caps, catalog.counts)
        self._ranks = Ranks(rank, world_size)
        self.place = Place(0)
        self._lead = 0  # of this loader's epochs over a trainer's count of them
        self._was_announced = False  # a trainer has begun an epoch at the loaded place
        self._counts: dict[int, int] = {}  # the batches of an epoch, for each number of ranks
        self._planned: tuple[object, Plan, str] | None = None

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
        self._lead = 0
        self.place = self._unused_place() if epoch == self.place.epoch else Place(int(epoch))

    def follow_trainer(self, epoch: int) -> None:
        """Take a trainer's epoch, which Lightning tells only after it has called `iter`.

        A loaded place wins over that count, which runs ahead when training was stopped within an epoch.
        """
        place = self.place
        if place.is_loaded and not place.has_begun:
            is_finished = place.step == len(self.plan(place)) and epoch != place.epoch
            own = place.epoch + (is_finished or self._was_announced)
            self._lead, self._was_announced = own - epoch, own == place.epoch
            if own == place.epoch:
                self._warn_if_cut_short(place)
                return
            moved = Place(own, is_loaded=True)
        else:
            moved = Place(max(0, epoch + self._lead))
        if place.has_begun:
            self.place = moved
        else:
            vars(place).update(vars(moved))  # an iterator may already wait on it

    def _warn_if_cut_short(self, place: Place) -> None:
        steps = len(self.plan(place)) + sum(done for _, done in place.earlier)
        if place.earlier and (lost := steps - self.steps_per_epoch()) > 0:
            warnings.warn(
                "the state is from fewer ranks, and a trainer that counts the steps itself will leave out "
                f"this epoch's last {plural(lost, 'step')}. Add ranks at the end of an epoch to avoid that.",
                stacklevel=4,
            )

    def begin(self) -> Place:
        """Return the place of a new `for`. Older ones go on, but no longer count."""
        self._ranks.settle()
        self.place = self._unused_place()
        return self.place

    def _unused_place(self) -> Place:
        return Place(self.place.epoch) if self.place.has_begun else dataclasses.replace(self.place)

    def seed(self, place: Place) -> list[int]:
        """Return what, with a step's number, seeds its crops and its transform."""
        stage = [len(place.earlier)] if place.earlier else []
        return [self.options.seed, place.epoch, self.rank, *stage]

    def plan(self, place: Place) -> Plan:
        """Return this rank's batches, as positions. `place.step` counts within them."""
        return self._plan(place)[0]

    def _plan(self, place: Place) -> tuple[Plan, str]:
        rank, ranks = self._ranks.get()
        if place.ranks not in (None, ranks):
            if place.step:
                place.earlier = (*place.earlier, (place.ranks or 1, place.step))
            place.step = 0
        place.ranks = ranks
        key = (place.epoch, place.earlier, place.fixed_length, rank, ranks)
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # its memory is needed for the next
            whole, plan_digest = self._whole(place)
            self._planned = key, whole.share(rank, ranks), plan_digest
        return self._planned[1:]

    def _whole(self, place: Place) -> tuple[Plan, str]:
        """Return the batches of all ranks, and their digest."""
        sizes = [*(ranks for ranks, _ in place.earlier), place.ranks or 1]
        options = self._for_ranks(sizes[0])
        if not place.fixed_length:
            plan = order.even_out(order.draw_epoch(self._items, options, place.epoch), options)
        elif place.epoch == 0 and sizes[0] not in self._counts:  # spares a second draw
            plan = order.draw_epoch(self._items, options, 0)
            plan = order.with_count(plan, self._count(sizes[0], plan))
        else:
            plan = order.plan_epoch(self._items, options, place.epoch, self._count(sizes[0]))
        for (before, done), after in zip(place.earlier, sizes[1:], strict=True):
            plan = self._shared_anew(plan.rest(before, done), after)
        plan = dataclasses.replace(plan, order=self._positions[plan.order])
        return plan, digest([checksum(part.data) for part in (plan.order, plan.starts, plan.sizes)])

    def _shared_anew(self, rest: Plan, ranks: int) -> Plan:
        if self.options.drop_last:
            return order.with_count(rest, len(rest) - len(rest) % ranks)
        if len(rest) > len(rest.order) // ranks * ranks:
            raise FeatshardError(
                f"the epoch's last {plural(len(rest.order), 'item')} cannot give {ranks} ranks the same "
                f"number of batches. Finish it on the ranks that began it. {_WAY_OUT}"
            )
        return order.even_out(rest, self._for_ranks(ranks))

    def _count(self, ranks: int, first: Plan | None = None) -> int:
        if ranks not in self._counts:
            options = self._for_ranks(ranks)
            first = order.draw_epoch(self._items, options, 0) if first is None else first
            self._counts[ranks] = order.count_batches(self._items, options, first)
        return self._counts[ranks]

    def _for_ranks(self, ranks: int) -> Options:
        return dataclasses.replace(self.options, world_size=ranks)

    def state_dict(self) -> dict[str, Any]:
        place = self.place
        plan_digest = self._plan(place)[1]
        return {
            "epoch": place.epoch,
            "step": place.step,
            "stores": [store.info["digest"] for store in self.stores],
            "settings": self._settings(place.ranks or 1),
            "plan": plan_digest,
            "earlier_ranks": list(map(list, place.earlier)),
            "fixed_length": place.fixed_length,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = self._saved_place(state)
        whole, plan_digest = self._whole(place)
        if state["plan"] != plan_digest or place.step * (place.ranks or 1) > len(whole):
            raise FeatshardError(
                "the state follows another order: `duration_range` or `where` chose other items, or "
                f"featshard or NumPy changed version. {_WAY_OUT}"
            )
        if place.ranks != self._ranks.get()[1] and self._ranks.are_known:
            self._plan(place)  # they may be unable to share the rest
        self.place, self._was_announced = place, False

    def _saved_place(self, state: Mapping[str, Any]) -> Place:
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
        return Place(int(state["epoch"]), int(state["step"]), ranks, earlier, fixed_length, is_loaded=True)

    def _settings(self, ranks: int) -> dict[str, Any]:
        values = dataclasses.asdict(self._for_ranks(ranks))
        return dict(json.loads(json.dumps(values, default=lambda number: number.item())))
