"""What a report says and draws of one feature's values."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from featshard.errors import plural
from featshard.inspection import plots, survey
from featshard.store import Store, reader_of

_MAX_CODEBOOKS = 64
_NUMBERS_SAMPLED = 20_000  # items, of a feature with one number each
_VALUES_PER_ITEM = 4000
Described = tuple[str, Figure]


def describe(store: Store, name: str, entry: Mapping[str, Any]) -> Described | None:
    """Return a sentence and a figure. Waveforms have none."""
    shape, kind = entry["shape"], reader_of(store).layout(name).kind
    if entry["extractor"] == "audio":
        return None
    if kind != "array":
        return (_texts if kind == "text" else _marks)(store, name)
    if entry["extractor"] == "pitch":
        return _voiced(store, name)
    if None not in shape and math.prod(shape) == 1:
        return _histogram(store, name, _NUMBERS_SAMPLED, "items")
    if (entry["extractor"], entry.get("part")) == ("kmeans", "runs"):
        return _histogram(store, name, survey.TOKEN_SAMPLE, "runs")
    if entry["extractor"] == "durations":
        return _histogram(store, name, survey.TOKEN_SAMPLE, "marks")
    if not entry["dtype"].startswith("float"):
        return _tokens(store, name)
    if shape not in ([None], [None, 1]):
        with suppress(ValueError):  # a feature with NaN has no statistics
            return _spread(*store.statistics(name))
    return _histogram(store, name, survey.TOKEN_SAMPLE, "values")


def _histogram(store: Store, name: str, items: int, counted: str) -> Described:
    arrays = (np.ravel(store[position][name]) for position in survey.sample(store, items))
    values = np.concatenate([array[:: 1 + len(array) // _VALUES_PER_ITEM] for array in arrays]).astype(float)
    known = values[np.isfinite(values)]
    facts = [_range(known)] if len(known) else []
    if len(known) < len(values):
        facts.append(f"{1 - len(known) / len(values):.1%} are NaN")
    return f"In {_among(store, items)}: {'; '.join(facts) or 'no values'}.", plots.histogram(
        known, name, counted
    )


def _among(store: Store, items: int = survey.TOKEN_SAMPLE) -> str:
    return f"{items:,} sampled items" if items < len(store) else plural(len(store), "item")


def _range(values: np.ndarray, unit: str = "") -> str:
    low, median, high = np.percentile(values, [0, 50, 100])
    return f"from {low:.4g} to {high:.4g}{unit}, median {median:.4g}"


def _sampled(store: Store, name: str) -> list[Any]:
    return [store[position][name] for position in survey.sample(store, survey.TOKEN_SAMPLE)]


def _voiced(store: Store, name: str) -> Described:
    pitch = np.concatenate(_sampled(store, name)).astype(float)
    voiced = pitch[pitch > 0]
    text = f"In {_among(store)}: {len(voiced) / max(1, pitch.size):.0%} of the frames are voiced"
    text += f", {_range(voiced, ' Hz')}." if len(voiced) else "."
    return text, plots.histogram(voiced, "Hz", "voiced frames")


def _texts(store: Store, name: str) -> Described:
    lengths = np.array(list(map(len, _sampled(store, name))))
    text = f"In {_among(store)}: {_range(lengths, ' characters')}; {np.sum(lengths == 0):,} with no text."
    return text, plots.histogram(lengths, "characters", "items")


def _marks(store: Store, name: str) -> Described:
    items = _sampled(store, name)
    seconds = np.array([mark["end"] - mark["start"] for marks in items for mark in marks])
    text = f"In {_among(store)}: {plural(len(seconds), 'mark')}"
    text += f", {_range(seconds, ' s')}" if len(seconds) else ""
    return f"{text}; {items.count([]):,} with no mark.", plots.histogram(seconds, "seconds", "marks")


def _tokens(store: Store, name: str) -> Described:
    counts = survey.token_counts(store, name)[:_MAX_CODEBOOKS]
    used = ", ".join(f"{len(column):,}" for column in counts)
    series = {f"codebook {n}": (range(len(column)), column.tolist()) for n, column in enumerate(counts)}
    text = f"Distinct tokens per codebook, in {min(len(store), survey.TOKEN_SAMPLE):,} sampled items: {used}."
    return text, plots.lines(series, "tokens, the commonest first", "occurrences")


def _spread(mean: np.ndarray, variance: np.ndarray) -> Described:
    deviation = np.sqrt(variance.mean() + mean.var())
    text = f"Over all frames: mean {mean.mean():.4g}, deviation {deviation:.4g}."
    return text, plots.spread(mean, np.sqrt(variance))
