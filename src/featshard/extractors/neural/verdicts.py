"""What a model's first jobs leave in the output, so that later ones need not test or time its backends.

Jobs on several nodes write the file at once. Each rewrites it whole and renames it, so it is never torn; a
record that is lost in a race is only measured again. Each card has keys of its own, so a faulty one never
replaces what a sound one found.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from featshard.util.files import atomic

VERDICTS, KERNELS = "models.json", "kernels.zip"
DAY = 24 * 3600.0


class Verdict(msgspec.Struct, tag="verdict", omit_defaults=True):
    """How far a backend was from the stock model, on the test batch."""

    model: str
    device: str
    backend: str
    errors: list[float]  # of each layer or codebook
    card: str
    time: float
    crash: str = ""  # the error, if a kernel left the card unusable


class Timing(msgspec.Struct, tag="timing"):
    """The speeds of the backends that agree, on a full batch."""

    model: str
    device: str
    speeds: dict[str, float]  # by the backend's name, in times real time
    expires: float


class Records:
    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / VERDICTS
        self._records = self._read()

    def _read(self) -> dict[str, Verdict | Timing]:
        with suppress(OSError, msgspec.DecodeError):  # all is then measured again
            if self._path:
                return msgspec.json.decode(self._path.read_bytes(), type=dict[str, Verdict | Timing])
        return {}

    def refresh(self) -> None:
        self._records |= self._read()

    def add(self, key: str, record: Verdict | Timing) -> None:
        if isinstance(record, Verdict):
            key = f"{key} {record.card}{' crash' * bool(record.crash)}"
        self._records[key] = record
        if self._path:
            write(self._path, msgspec.json.encode(self._read() | {key: record}) + b"\n")

    def timing(self, key: str) -> Timing | None:
        return found if isinstance(found := self._records.get(key), Timing) else None

    def verdict(self, key: str, card: str, agrees: Callable[[Verdict], bool]) -> Verdict | None:
        """Return the verdict that holds for this card; None if the backend must be tested on it.

        A pass holds for all cards of a kind. A failure may be the card's own, so it holds for that card
        alone until a second has failed too, and on a GPU only for a day.
        """
        found = [r for k, r in self._records.items() if k.startswith(f"{key} ") and isinstance(r, Verdict)]
        failures = {
            verdict.card: verdict
            for verdict in found
            if not agrees(verdict) and (card == "cpu" or time.time() < verdict.time + DAY)
        }
        if card in failures or len(failures) > 1:
            return failures.get(card) or next(iter(failures.values()))
        return next(filter(agrees, found), None)


def write(path: Path, data: bytes) -> None:
    """These files only save time, so a job does not fail for them."""
    with suppress(OSError), atomic(path, sync=False) as file:
        file.write(data)
