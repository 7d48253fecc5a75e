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
# In inches: a plot, the part of its width that time takes, and a label's letter and line.
_HEIGHT, _TIME_WIDTH, _LETTER, _LINE = 1.9, 7.7, 0.06, 0.085
_MAX_LETTERS = 30  # of a label
_MOST_CHANNELS = 8  # a wider array is no waveform


def _figure(*heights: float) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(_WIDTH, 0.4 + sum(heights)), layout="constrained")
    axes = list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])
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
    lanes = [_Lane(name, marks, item["duration"]) for name, marks in tiers.items()]
    heights = [_HEIGHT] * max(1, len(arrays) + bool(tiers and not timed))
    marked = list(arrays).index(timed[0]) if timed else -1
    heights[marked] += sum(lane.height for lane in lanes)
    figure, axes = _figure(*heights)
    title = textwrap.shorten(f"{item['id']}: {item['text']}", 110, placeholder=" ...")
    figure.suptitle(title, parse_math=False, fontsize=10, x=0.01, ha="left")
    for plot, (name, array) in zip(axes, arrays.items(), strict=False):
        plot.set(ylabel=name, xlabel="seconds" if shifts[name] else "position")
        _draw_array(plot, array, shifts[name] or 1)
        if shifts[name]:
            plot.set_xlim(0, item["duration"])
    if tiers and not timed:
        axes[-1].set(xlim=(0, item["duration"]), xlabel="seconds", yticks=[])
    if tiers:
        _draw_marks(axes[marked], lanes)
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


class _Lane:
    """One feature's marks, above a plot. Labels that would overlap stand upright, or else are left out."""

    def __init__(self, name: str, marks: Sequence[Mark], duration: float) -> None:
        self.name, self.marks = name, marks
        scale, fitting, free_from = _TIME_WIDTH / duration, 0, -math.inf
        self.labels: list[tuple[float, str]] = []  # each with its middle, in seconds
        for mark in sorted(marks, key=lambda mark: mark["start"] + mark["end"]):
            text, width = " ".join(mark["label"].split()), scale * (mark["end"] - mark["start"])
            if text and width >= _LINE / 2 and (middle := (mark["start"] + mark["end"]) / 2) >= free_from:
                self.labels.append((middle, _shortened(text)))
                fitting += width >= _LETTER * len(self.labels[-1][1])
                free_from = middle + _LINE / scale
        self.is_upright = fitting < 0.8 * len(self.labels)
        letters = max(len(text) for _, text in self.labels) if self.is_upright else 2
        self.height = _LINE + _LETTER * max(2, letters)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else f"{text[: _MAX_LETTERS - 1]}\N{HORIZONTAL ELLIPSIS}"


def _draw_marks(plot: Any, lanes: Sequence[_Lane]) -> None:
    """The lanes go above what is drawn, and the marks' bounds down through it."""
    by_time = {"transform": plot.get_xaxis_transform()}  # x in seconds, y from 0 to 1
    total = 0.7 * _HEIGHT + sum(lane.height for lane in lanes)  # the rest of a plot is its axis
    (low, high), bottom = plot.get_ylim(), 0.7 * _HEIGHT / total
    ticks = [tick for tick in plot.get_yticks() if low <= tick <= high]
    plot.set(xlim=plot.get_xlim(), yticks=ticks, ylim=(low, low + (high - low) / bottom))
    if readable := [lane.marks for lane in lanes if 0 < len(lane.marks) <= _TIME_WIDTH / _LINE]:
        bounds = sorted({time for mark in min(readable, key=len) for time in (mark["start"], mark["end"])})
        plot.vlines(bounds, 0, bottom, _MARK_COLOUR, linewidth=0.6, **by_time)
    for lane in lanes:
        height = lane.height / total
        middle = {"y": bottom + height / 2, "va": "center", "fontsize": 6.5, "parse_math": False}
        plot.text(1.005, s=lane.name, transform=plot.transAxes, **middle)
        spans = [(mark["start"], mark["end"] - mark["start"]) for mark in lane.marks]
        fills = ["#fbe9ea" if mark["label"] else "white" for mark in lane.marks]
        plot.broken_barh(spans, (bottom, height), fc=fills, ec=_MARK_COLOUR, linewidth=0.3, **by_time)
        for time, text in lane.labels:
            plot.text(
                time, s=text, ha="center", rotation=90 * lane.is_upright, clip_on=True, **middle, **by_time
            )
        bottom += height


def histogram(values: np.ndarray, label: str, counted: str) -> Figure:
    figure, (plot,) = _figure(2.0)
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    # Values that differ only by rounding cannot be cut into bins.
    margin = (abs(high) / 10 or 0.5) if math.isclose(low, high, rel_tol=1e-4) else 0
    plot.hist(values, bins=50, range=(low - margin, high + margin), color=_COLOUR)
    plot.set(xlabel=label, ylabel=counted)
    return figure


def spread(mean: np.ndarray, deviation: np.ndarray) -> Figure:
    figure, (plot,) = _figure(2.0)
    mean, deviation = mean.ravel(), deviation.ravel()
    plot.fill_between(
        range(len(mean)), mean - deviation, mean + deviation, color=_COLOUR, alpha=0.25, linewidth=0
    )
    plot.plot(mean, color=_COLOUR, linewidth=1, marker="." if len(mean) < 100 else None)
    plot.set(xlabel="dimension", ylabel="mean and deviation")
    return figure


def lines(series: Mapping[str, tuple[Sequence[Any], Sequence[Any]]], x_label: str, y_label: str) -> Figure:
    figure, (plot,) = _figure(2.0)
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
