"""The report's table of steps, and its marks."""

import re
import shutil
from itertools import pairwise

import pytest

import featshard
from featshard.inspection import plots
from featshard.inspection.report import write_report
from featshard.runs import direct


def rows(path):
    write_report(featshard.open(path), page := path.parent / "report.html")
    table = page.read_text().partition("<table>")[2].partition("</table>")[0]
    cells = (re.findall(r"<td.*?>(.*?)<", row) for row in table.split("<tr>")[2:])
    return {row[0]: row[1:] for row in cells}


def test_each_step_has_its_hours_and_a_moved_store_its_parents(project):
    project.add(6, seconds=1).config["features"] = {"audio": "audio"}
    project.config["sources"] |= {
        "most": {"from": "train", "where": {"speaker": ["s0", "s1"]}},
        "rest": {"from": "train", "where": {"speaker": "s2"}, "limit": 1},
        "both": {"from": ["most", "rest"]},
    }
    direct.build(project.settings())
    found = rows(project.folder / "results/both")
    assert {name: (row[0], row[1], row[3]) for name, row in found.items()} == {
        "train": ("a corpus (jsonl)", "6", ""),
        "most": ("train", "4", "66.7%"),
        "rest": ("train", "1", "16.7%"),
        "both": ("most, rest", "5", "100.0%"),
    }
    assert list(found) == ["train", "most", "rest", "both"] and "(4 s)" in found["most"][2]
    assert found["most"][4].startswith("2 ") and "`limit`" in found["rest"][4]
    moved = rows(shutil.copytree(project.folder / "results/most", project.folder / "elsewhere/most"))
    assert moved["most"] == found["most"] and "not here" in moved["train"][0]


def test_marks_are_drawn_at_their_times_over_the_spectrogram(project):
    (project.folder / "a.ctm").write_text("u0 1 0.1 0.2 $x$\nu0 1 0.5 0.25 b\n")
    project.add(1, seconds=1).config["features"] = {
        "audio": "audio",
        "fbank": "fbank",
        "words": {"extractor": "marks", "path": "a.ctm"},
    }
    store = project.build()
    (plot,) = [plot for plot in plots.of_item(store, store[0]).axes if plot.texts]
    assert plot.get_ylabel() == "fbank" and plot.get_xlim() == (0, 1)
    places = {text.get_text(): text.get_position()[0] for text in plot.texts}
    assert (places["$x$"], places["b"]) == pytest.approx((0.2, 0.625))

    crowded = [{"start": n / 170, "end": (n + 1) / 170, "label": f"AH{n}"} for n in range(170)]
    figure = plots.of_item(store, dict(store[0]) | {"words": crowded})
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for plot in figure.axes for text in plot.texts]
    assert len(boxes) > 50 and not any(one.padded(-1).overlaps(other) for one, other in pairwise(boxes[1:]))
