"""`featshard report`: one page that needs no other file."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import soundfile

from featshard.cache.history import load_history
from featshard.errors import plural
from featshard.inspection import plots, steps, summary, survey, values
from featshard.store import Store
from featshard.util import units
from featshard.util.files import atomic

_SAMPLE_PLOTS = 3
_LISTED = 200
_PLAYED_SECONDS = 30


def write_report(store: Store, path: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        size=units.size, hours=units.hours, shape=summary.shape_text, image=plots.data_url, plural=plural
    )
    seconds, present = survey.durations(store), survey.present_features(store)
    items = [store[position] for position in survey.sample(store, _SAMPLE_PLOTS)]
    page = environment.from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    ).render(
        name=store.path.resolve().name,
        info=store.info,
        steps=steps.steps_to(store),
        quantiles=np.percentile(seconds, [0, 50, 95, 100]),
        durations=plots.histogram(seconds, "seconds", "items"),
        texts=survey.present_features(store, "text"),
        missing=summary.missing_text(store),
        values={name: values.describe(store, name, store.info["features"][name]) for name in present},
        samples=[(item, plots.of_item(store, item), _playable(store, item)) for item in items],
        outliers=survey.outliers(store),
        validation=summary.validation_of(store),
        unlisted=summary.unlisted_text(store),
        times=_times(store),
        listed=_LISTED,
        played=_PLAYED_SECONDS,
    )
    with atomic(path) as file:
        file.write(page.encode())


def _playable(store: Store, item: Mapping[str, Any]) -> str | None:
    """Return the start of an item's audio as a data URL, if the store has it."""
    for name in survey.present_features(store):
        if (entry := store.info["features"][name])["extractor"] == "audio":
            wave = store.read(item["id"], name, 0, _PLAYED_SECONDS)
            mono = wave.reshape(len(wave), -1).mean(axis=1).clip(-1, 1)
            soundfile.write(data := io.BytesIO(), mono, entry["sample_rate"], "PCM_16", format="WAV")
            return f"data:audio/wav;base64,{base64.b64encode(data.getvalue()).decode()}"
    return None


def _times(store: Store) -> Any:
    """Return the figure of each shard's time. Times are kept beside the store, so a moved one has none."""
    path = store.path.resolve()
    timings, series = load_history(path.parent).timings, {}
    for name, entry in store.info["features"].items():
        by_shard = sorted(timings.get(f"{path.name}/{name}", {}).items(), key=lambda pair: pair[0])
        if current := {shard: timing.wall for shard, timing in by_shard if timing.recipe == entry["recipe"]}:
            series[name] = (list(current), list(current.values()))
    return plots.lines(series, "shard", "seconds") if series else None
