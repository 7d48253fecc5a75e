"""Figures of items and stores. Users' text is drawn as it is, never as TeX."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from featshard.errors import FeatshardError
from featshard.format.marks import Mark
from featshard.inspection import survey
from featshard.store import Store

_WIDTH = 9  # inches
_MAX_COLUMNS = 4000
_COLOUR, _MARK_COLOUR = "#2f6690", "#c1121f"
_LANE = 0.13  # of a plot's height
_MAX_LABELS = 150  # more would hide each other
_MOST_CHANNELS = 8  # a wider array is no waveform


def _figure(rows: int, height: float) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(_WIDTH, 0.4 + height * rows), layout="constrained")
    axes = list(figure.subplots(rows, squeeze=False)[:, 0])
    for plot in axes:
        plot.spines[["top", "right"]].set_visible(False)
    return figure, axes


def of_item(store: Store, item: Mapping[str, Any]) -> Figure:
    """Draw each array, and the marks over the first spectrogram, or else over what has a time axis."""
    arrays = {name: np.atleast_1d(item[name]) for name in survey.present_features(store, "array")}
    tiers = {name: item[name] for name in survey.present_features(store, "marks")}
    shifts = {name: store.info["features"][name]["frame_shift"] for name in arrays}
    timed = sorted(
        (name for name in arrays if shifts[name]),
        key=lambda name: (
            arrays[name].dtype.kind != "f",
            math.prod(arrays[name].shape[1:]) <= _MOST_CHANNELS,
        ),
    )
    figure, axes = _figure(max(1, len(arrays) + bool(tiers and not timed)), 1.9 + 0.2 * len(tiers))
    title = textwrap.shorten(f"{item['id']}: {item['text']}", 110, placeholder=" ...")
    figure.suptitle(title, parse_math=False, fontsize=10, x=0.01, ha="left")
    for plot, (name, array) in zip(axes, arrays.items(), strict=False):
        plot.set(ylabel=name, xlabel="seconds" if shifts[name] else "position")
        _draw_array(plot, array, shifts[name] or 1)
    if tiers and not timed:
        axes[-1].set(xlim=(0, item["duration"]), xlabel="seconds", yticks=[])
    if tiers:
        _draw_marks(axes[list(arrays).index(timed[0]) if timed else -1], tiers)
    return figure


def _draw_array(plot: Any, array: np.ndarray, shift: float) -> None:
    end, step = len(array) * shift, -(-len(array) // _MAX_COLUMNS) or 1
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim == 1 and step > 1:  # a waveform: its envelope
        starts = np.arange(0, len(array), step)
        low, high = np.fmin.reduceat(array, starts), np.fmax.reduceat(array, starts)
        plot.fill_between(starts * shift, low, high, color=_COLOUR, linewidth=0.3)
        plot.set_xlim(0, end)
    elif array.ndim == 1:
        plot.plot(np.arange(len(array)) * shift, array, color=_COLOUR, linewidth=0.8, marker=".")
    elif np.isfinite(array[::step]).any():
        rows = array[::step].reshape(len(array[::step]), -1).T.astype(np.float32)
        low, high = np.nanpercentile(rows, [1, 99])
        plot.imshow(
            rows,
            origin="lower",
            aspect="auto",
            vmin=low,
            vmax=high,
            extent=(0, end, 0, len(rows)),
            interpolation="nearest",
        )


def _draw_marks(plot: Any, tiers: Mapping[str, Sequence[Mark]]) -> None:
    """Each feature's marks get a lane at the top, and their bounds are drawn down from it."""
    by_time = {"transform": plot.get_xaxis_transform()}  # x in seconds, y from 0 to 1
    height = min(_LANE, 0.8 / len(tiers))
    plot.set(xlim=plot.get_xlim(), ylim=plot.get_ylim())  # the marks must not rescale it
    for lane, (name, marks) in enumerate(tiers.items()):
        bottom = 1 - height * (lane + 1)
        middle = {"y": bottom + height / 2, "va": "center", "fontsize": 7, "parse_math": False}
        plot.text(1.005, s=name, transform=plot.transAxes, **middle)
        spans = [(mark["start"], mark["end"] - mark["start"]) for mark in marks]
        plot.broken_barh(spans, (bottom, height), fc="#ffffffd0", ec=_MARK_COLOUR, linewidth=0.6, **by_time)
        if len(marks) <= _MAX_LABELS:
            bounds = sorted({mark[key] for mark in marks for key in ("start", "end")})
            plot.vlines(bounds, 0, 1 - height * len(tiers), _MARK_COLOUR, linewidth=0.6, **by_time)
            for mark in marks:
                label = " ".join(mark["label"].split())[:40]
                plot.text(
                    (mark["start"] + mark["end"]) / 2, s=label, ha="center", clip_on=True, **middle, **by_time
                )


def histogram(values: np.ndarray, label: str, counted: str) -> Figure:
    figure, (plot,) = _figure(1, 2.0)
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    # Values that differ only by rounding cannot be cut into bins.
    margin = (abs(high) / 10 or 0.5) if math.isclose(low, high, rel_tol=1e-4) else 0
    plot.hist(values, bins=50, range=(low - margin, high + margin), color=_COLOUR)
    plot.set(xlabel=label, ylabel=counted)
    return figure


def spread(mean: np.ndarray, deviation: np.ndarray) -> Figure:
    figure, (plot,) = _figure(1, 2.0)
    mean, deviation = mean.ravel(), deviation.ravel()
    plot.fill_between(
        range(len(mean)), mean - deviation, mean + deviation, color=_COLOUR, alpha=0.25, linewidth=0
    )
    plot.plot(mean, color=_COLOUR, linewidth=1, marker="." if len(mean) < 100 else None)
    plot.set(xlabel="dimension", ylabel="mean and deviation")
    return figure


def lines(series: Mapping[str, tuple[Sequence[Any], Sequence[Any]]], x_label: str, y_label: str) -> Figure:
    figure, (plot,) = _figure(1, 2.0)
    for name, (x, y) in series.items():
        plot.plot(x, y, label=name, linewidth=1, marker="." if len(x) < 100 else None)
    plot.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
    plot.xaxis.get_major_locator().set_params(integer=True)
    if len(series) <= 8:
        figure.legend(loc="outside right upper", frameon=False)
    return figure


def save(figure: Figure, target: Path | io.BytesIO, form: str) -> None:
    if form not in figure.canvas.get_supported_filetypes():
        raise FeatshardError(f"{target}: a plot cannot be saved with this suffix. Use .png, .pdf or .svg.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font lacks some alphabets
        figure.savefig(target, format=form, dpi=110)


def data_url(figure: Figure) -> str:
    save(figure, data := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
