"""What a report says of a store's items. It reads the tars' records, and arrays only for a sample."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from featshard.format.encodings import Kind
from featshard.format.tar import Entry
from featshard.store import Store, reader_of

SILENT_DECIBELS = -60.0
CLIPPED_SHARE = 0.001
MAX_CHARACTERS_PER_SECOND = 35.0  # fast speech has about 20
SHOWN = 20
TOKEN_SAMPLE = 500


@dataclass
class Outliers:
    title: str
    rule: str
    count: int = 0
    worst: list[tuple[float, str, str, str]] = field(default_factory=list)  # severity, id, measure, text

    def add(self, severity: float, item_id: str, measure: str, text: str) -> None:
        self.count += 1
        self.worst = sorted([*self.worst, (severity, item_id, measure, text)], reverse=True)[:SHOWN]


def present_features(store: Store, kind: Kind | None = None) -> list[str]:
    """A store may be copied without the folders of features that are not needed."""
    reader = reader_of(store)
    return [
        name for name in store.features if kind in (None, reader.layout(name).kind) and not reader.lacks(name)
    ]


def durations(store: Store) -> np.ndarray:
    return np.concatenate([seconds.astype(np.float32) for seconds, _ in reader_of(store).index.lengths()])


def outliers(store: Store) -> list[Outliers]:
    silent = Outliers("Silence", f"quieter than {SILENT_DECIBELS:g} dB of full scale")
    clipped = Outliers("Clipping", f"over {CLIPPED_SHARE:.1%} of samples at full scale")
    too_much_text = Outliers(
        "Transcript too long", f"over {MAX_CHARACTERS_PER_SECOND:g} characters per second"
    )
    measured = False
    for item, entry in zip(store, _entries(store), strict=True):
        if (rate := len(item["text"]) / item["duration"]) > MAX_CHARACTERS_PER_SECOND:
            too_much_text.add(rate, item["id"], f"{rate:,.0f} per second", item["text"])
        if entry and entry.levels:
            measured, (decibels, share) = True, entry.levels
            if decibels < SILENT_DECIBELS:
                silent.add(-decibels, item["id"], f"{decibels:g} dB", item["text"])
            if share > CLIPPED_SHARE:
                clipped.add(share, item["id"], f"{share:.1%}", item["text"])
    return [silent, clipped, too_much_text] if measured else [too_much_text]


def _entries(store: Store) -> Iterator[Entry | None]:
    """Yield the entries of a feature that decoded the audio, if there is one."""
    reader, features = reader_of(store), store.info["features"]
    name = next((name for name in present_features(store) if features[name]["resampler"]), None)
    if name is None:
        return itertools.repeat(None, len(store))
    tars = (reader.open_tar(name, index) for index in range(len(reader.shard_ends)))
    return (entry for tar in tars for entry in tar.table().entries)


def sample(store: Store, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(len(store), min(count, len(store)), replace=False).tolist())


def token_counts(store: Store, feature: str) -> list[np.ndarray]:
    """Return for each codebook how often its tokens occur in a sample, the commonest first."""
    arrays = [np.atleast_1d(store[position][feature]) for position in sample(store, TOKEN_SAMPLE)]
    tokens = np.concatenate(arrays)
    columns = tokens.reshape(len(tokens), math.prod(tokens.shape[1:])).T
    return [np.sort(np.unique(column, return_counts=True)[1])[::-1] for column in columns]
