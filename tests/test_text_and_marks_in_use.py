"""Text and time marks from a user's class, in all that reads a store."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import Project, flip_bit
from http_server import serving

import featshard
from featshard import FeatshardError
from featshard.export import export
from featshard.inspection import plots, summary
from featshard.inspection.report import write_report
from featshard.inspection.verify import verify

TEXTS = ["<script>alert(1)</script> & $\\frac$", "", "é", "x", "naïve\n日本語 text", "0 1 2 3 4 5 6 7 8"]
CODE = """
class Words:
    reads, gives = "text", "text"

    def __call__(self, texts):
        return [text.upper() for text in texts]

class Times:
    reads, gives = "text", "marks"

    def __call__(self, texts):
        return [
            [
                {"start": n / 10, "end": (n + 1) / 10, "label": word.replace("x", "")}
                | ({"score": -0.5} if n % 2 else {})
                for n, word in enumerate(text.split())
            ]
            for text in texts
        ]
"""
exec(CODE, classes := {})
WORDS, TIMES = classes["Words"]()(TEXTS), classes["Times"]()(TEXTS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("marks")).add(len(TEXTS), seconds=1)
    for row, text in zip(project.rows, TEXTS, strict=True):
        row["text"] = text
    (project.folder / "kinds.py").write_text(CODE)
    project.config["features"] = {
        "words": {"extractor": "kinds:Words"},
        "times": {"extractor": "kinds:Times"},
        "audio": {"extractor": "audio"},
        "fbank": {"extractor": "fbank"},
    }
    return project.build()


def assert_holds_all(rows, words="words", times="times"):
    assert [(row[words], row[times]) for row in rows] == list(zip(WORDS, TIMES, strict=True))


def test_an_item_gives_a_str_and_a_list_on_a_disk_and_behind_a_url(store):
    with serving(store.path) as server:
        for each in (store, featshard.open(server.url)):
            assert_holds_all(each)
            assert_holds_all(each.to_webdataset())
    assert store.read(0, "words") == WORDS[0]
    assert store.read(5, "times", 0.25, 0.1) == [
        {"start": 0.0, "end": 0.05, "label": "2"},
        {"start": 0.05, "end": 0.1, "label": "3", "score": -0.5},
    ]
    for call, message in [
        (lambda: store.read(0, "words", 0.1), "no time axis"),
        (lambda: store.statistics("times", ignore=0), "only arrays"),
        (lambda: store.read_sources(["u0"], [0], "words"), "only arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"num_workers": 1}], ids=str)
def test_a_batch_holds_lists(store, options):
    batches = list(featshard.loader(store, max_items=4, shuffle=False, **options))
    assert [text for batch in batches for text in batch["words"]] == WORDS
    assert [marks for batch in batches for marks in batch["times"]] == TIMES
    assert {"words_lengths", "times_lengths"}.isdisjoint(batches[0])


def test_text_is_a_column_for_filters_and_its_bytes_are_no_frames(store):
    def keeps(item):
        return item["words"] != "X" and len(item["times"]) > 0

    batches = featshard.loader(store, ["words", "fbank"], max_frames=200, shuffle=False, where=keeps)
    assert [batch["id"] for batch in batches] == [["u0", "u2"], ["u4", "u5"]]


def test_marks_follow_a_crop(store):
    starts = set()
    for seed in range(6):
        (batch,) = featshard.loader(store, crop=0.3, max_items=9, seed=seed, shuffle=False)
        starts.add(start := batch["crop_start"][5].item())
        assert batch["words"] == WORDS
        for frame in range(30):  # each frame keeps the label that it has in the whole item
            middle = (frame + 0.5) / 100
            labels = [mark["label"] for mark in batch["times"][5] if mark["start"] < middle < mark["end"]]
            assert labels == TEXTS[5].split()[int((start + middle) * 10) :][:1]
        assert all(0 <= mark["start"] < mark["end"] <= 0.3 for mark in batch["times"][5])
    assert len(starts) > 3


def test_plain_webdataset_decodes_the_tars_and_their_export(store, tmp_path):
    import webdataset

    def samples(folder):
        return webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False).decode()

    assert [sample["txt"] for sample in samples(store.path / "words")] == WORDS
    assert [sample["marks.json"] for sample in samples(store.path / "times")] == TIMES
    export(store.path, tmp_path, "webdataset", ["words", "times"], False)
    assert_holds_all(samples(tmp_path), "words.txt", "times.marks.json")


def test_parquet_hdf5_and_kaldi_have_a_place_for_them(store, tmp_path):
    import datasets

    for kind in ("parquet", "hdf5", "kaldi"):
        export(store.path, tmp_path / kind, kind, None, False)
    rows = datasets.load_dataset(str(tmp_path / "parquet"), cache_dir=str(tmp_path / "cache"))["train"]
    assert list(rows["words"]) == WORDS
    assert list(rows["times"]) == [[{"score": None} | mark for mark in marks] for marks in TIMES]
    assert_holds_all(map(json.loads, (tmp_path / "hdf5/items.jsonl").read_text().splitlines()))
    assert (tmp_path / "kaldi/words.txt").read_text().splitlines()[1:5] == [
        "u1",
        "u2 É",
        "u3 X",
        "u4 NAÏVE 日本語 TEXT",
    ]
    assert (tmp_path / "kaldi/times.ctm").read_text().splitlines()[4:7] == [
        "u3 1 0.000000 0.100000 <eps>",
        "u4 1 0.000000 0.100000 naïve",
        "u4 1 0.100000 0.100000 日本語 -0.5",
    ]


def test_other_exports_say_that_they_have_no_place(store, tmp_path):
    assert "times is left out: --format jasper has no place" in export(
        store.path, tmp_path, "jasper", None, False
    )
    with pytest.raises(FeatshardError, match="fairseq has no place for text or time marks, such as 'words'"):
        export(store.path, tmp_path, "fairseq", ["words"], False)
    with pytest.raises(FeatshardError, match="needs a feature with one token a frame"):
        export(store.path, tmp_path, "fairseq", None, False)


def test_lhotse_gets_an_alignment(store, tmp_path):
    import lhotse

    export(store.path, tmp_path, "shar", None, False)
    for cuts in (store.to_lhotse(), lhotse.CutSet.from_shar(in_dir=tmp_path)):
        for cut, words, marks in zip(cuts, WORDS, TIMES, strict=True):
            lhotse.validate(cut)
            (supervision,) = cut.supervisions
            assert supervision.words == words
            assert [
                (each.symbol, each.start, each.end, each.score) for each in supervision.alignment["times"]
            ] == [(mark["label"], mark["start"], mark["end"], mark.get("score")) for mark in marks]


def test_speechbrain_gets_them_as_they_are(store):
    from speechbrain.dataio.batch import PaddedBatch
    from speechbrain.dataio.dataset import DynamicItemDataset

    dataset = DynamicItemDataset({item["id"]: {} for item in store})
    store.add_to_speechbrain(dataset)
    dataset.set_output_keys(["words", "times"])
    batch = PaddedBatch([dataset[position] for position in range(len(store))])
    assert (batch.words, batch.times) == (WORDS, TIMES)


def test_show_prints_them(store):
    assert "  words: text, " in summary.of_store(store) and "  times: time marks, " in summary.of_store(store)
    lines = summary.of_item(store, store["u4"]).splitlines()
    assert lines[lines.index("times: 3 marks") - 1 :][:4] == [
        "words: 'NAÏVE\\n日本語 TEXT'",
        "times: 3 marks",
        "  0.000 to 0.100 s: 'naïve'",
        "  0.100 to 0.200 s: '日本語', score -0.5",
    ]


def test_marks_are_drawn_over_the_spectrogram_or_else_alone(store, tmp_path):
    waveform, spectrogram = plots.of_item(store, store["u0"]).axes
    assert spectrogram.images and not waveform.texts
    assert [text.get_text() for text in spectrogram.texts] == ["times", *TEXTS[0].split()]
    np.testing.assert_allclose([text.get_position()[0] for text in spectrogram.texts[1:]], [0.05, 0.15, 0.25])
    bare = featshard.open(
        shutil.copytree(store.path, tmp_path / "bare", ignore=shutil.ignore_patterns("audio", "fbank"))
    )
    figure = plots.of_item(bare, bare["u0"])
    plots.save(figure, tmp_path / "u0.png", "png")  # `$\frac$` would fail as TeX
    assert [len(plot.texts) for plot in figure.axes] == [4]


def test_text_stays_text_in_the_report(store, tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.inspection.report._SAMPLE_PLOTS", 1)
    monkeypatch.setattr("featshard.inspection.survey.sample", lambda _, count: range(min(count, len(TEXTS))))
    write_report(store, tmp_path / "page.html")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "script" not in tags and f" {WORDS[0]}" in texts
    assert "In 6 items: 17 marks, from 0.1 to 0.1 s, median 0.1; 1 with no mark." in texts


def test_verify_and_the_reader_notice_damaged_text(store, tmp_path):
    assert not any(finding.damage for finding in verify(store.path))
    flip_bit(shutil.copytree(store.path, tmp_path / "train") / "words/000000.tar", 515)
    assert ["'u0'" in finding.damage for finding in verify(tmp_path / "train") if finding.damage] == [True]
    with pytest.raises(FeatshardError, match="item 'u0' is damaged"):
        featshard.open(tmp_path / "train")["u0"]["words"]
