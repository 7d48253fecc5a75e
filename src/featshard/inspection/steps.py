"""The hours that each step kept, from a corpus through the stores that were made from it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.format.account import Account, ParentSize
from featshard.format.manifest import open_manifest
from featshard.store import Store


@dataclass
class Step:
    name: str
    items: int
    seconds: float
    made_from: str = "not known: that store has changed, or is not here"
    seconds_before: float | None = None  # of the stores that it is made from
    remarks: list[str] = field(default_factory=list)


def steps_to(store: Store) -> list[Step]:
    """Return each step after those that it is made from, and the store's own last."""
    path = store.path.resolve()
    return list(_steps(store, path.name, {path}))


def _steps(store: Store, name: str, seen: set[Path]) -> Iterator[Step]:
    step = Step(name, len(store), store.info["seconds"], "not known: this copy has no record of its source")
    if (manifest := open_manifest(store.path)) and (account := manifest.account()):
        for parent in account.parents:
            path = (store.path.resolve().parent / parent.name).resolve()
            if path not in seen:
                seen.add(path)
                found = _unchanged(path, parent)
                yield from (
                    _steps(found, parent.name, seen)
                    if found
                    else [Step(parent.name, parent.items, parent.seconds)]
                )
        step.made_from = (
            ", ".join(parent.name for parent in account.parents) or f"a corpus ({account.format})"
        )
        step.seconds_before = sum(parent.seconds for parent in account.parents) or None
        step.remarks = _left_out(account)
    step.remarks += [f"{store.info['skipped']:,} skipped as bad"] * bool(store.info["skipped"])
    yield step


def _unchanged(path: Path, size: ParentSize) -> Store | None:
    with suppress(FeatshardError, OSError):
        store = Store(path)
        return store if (len(store), store.info["seconds"]) == (size.items, size.seconds) else None
    return None


def _left_out(account: Account) -> list[str]:
    causes = [f"{count:,} {cause}" for cause, count in account.filtered.items() if count]
    return causes + ["all that follows `limit`"] * account.is_partial
