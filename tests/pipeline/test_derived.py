"""Features from features: `from`, `store: false`, and extractors with several arrays or NaN."""

import shutil

import numpy as np
import pytest
import soundfile
from finished import computed, logged
from helpers import assert_tidy

import featshard
from featshard import FeatshardError, audio
from featshard.cache.timing import Laps, Stopwatch
from featshard.inspection.report import write_report
from featshard.inspection.verify import verify
from featshard.planning.record import Machine
from featshard.runs import direct

CLASSES = """
import numpy as np

class Times:
    def __init__(self, factor=2):
        self.factor = factor

    def __call__(self, arrays):
        for array in arrays:
            array *= self.factor  # other features must not see this
        return arrays

class OnGpu(Times):
    prefers_gpu = True

class WithText:
    reads = ["text", "speaker"]

    def __call__(self, arrays, texts, speakers):
        return [[len(array), len(text), int(who[1])] for array, text, who in zip(arrays, texts, speakers)]

class Levels:
    sample_rate = 16000
    returns = {
        "frames": {"frame_shift": 0.01, "allow_nan": True},
        "peak": {},
        "signs": {"dtype": "uint8", "frame_shift": 0.01},
    }

    def __call__(self, waves):
        with open(__file__.replace("mine.py", "calls"), "a") as file:
            file.write("item " * len(waves))
        rows = [wave[::160] for wave in waves]
        return [
            {"frames": np.where(row > 0, row, np.nan), "peak": np.abs(wave).max(), "signs": row > 0}
            for wave, row in zip(waves, rows)
        ]

class Unnamed(Levels):
    returns = None

class Forgetful(Levels):
    returns = ["peak", "other"]

class Infinite:
    sample_rate = 16000
    allow_nan = True

    def __call__(self, waves):
        return [np.array([np.nan, np.inf]) for _ in waves]
"""


def times(upstream, factor=2, **settings):
    return {"extractor": "mine:Times", "from": upstream, "factor": factor, **settings}


@pytest.fixture
def project(project):
    (project.folder / "mine.py").write_text(CLASSES)
    project.add(6).config["features"] = {"base": logged(project)}
    return project


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(audio, "load", lambda *_: pytest.fail("audio was decoded"))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_chain_is_made_in_one_pass(project, threads):
    project.config["features"] = {"six": times("two", 3), "two": times("base")} | project.config["features"]
    project.config["features"]["five"] = times("base", 5)
    assert len(project.jobs()) == 2
    direct.build(project.settings(), threads)
    assert len(computed(project)) == 6
    for item in project.open():
        for name, factor in {"two": 2, "five": 5, "six": 6}.items():
            np.testing.assert_allclose(item[name], factor * item["base"], rtol=1e-6)
    assert project.plan() == {}


@pytest.mark.parametrize("audio_is_gone", [False, True])
def test_stored_arrays_are_read_with_no_audio_and_no_model(project, monkeypatch, audio_is_gone):
    project.config["features"]["base"]["dtype"] = "float16"
    project.build()
    before = project.tars()
    computed(project)
    if audio_is_gone:
        project.config["check_audio"] = False
        shutil.rmtree(project.folder / "audio")
    forbid_decoding(monkeypatch)
    project.config["features"]["two"] = times("base")
    for item in project.build():
        np.testing.assert_array_equal(item["two"], 2 * item["base"])
    assert computed(project) == []
    assert before.items() <= project.tars().items()
    assert project.plan() == {}


def test_an_input_that_is_not_stored_leaves_no_file_and_gives_the_same_values(project):
    project.config["features"] = {"base": logged(project, dtype="float16"), "two": times("base")}
    stored = project.build()
    project.config["output"] = "lean"
    project.config["features"]["base"]["store"] = False
    assert "(shards #0-1: new), computing base on the way" in project.forecast()
    lean = project.build()
    assert lean.features == ("two",) and not list(project.folder.glob("lean/**/base"))
    for item in lean:
        np.testing.assert_array_equal(item["two"], stored[item["id"]]["two"])
    wave, rate = soundfile.read(project.audio(3))
    np.testing.assert_array_equal(lean.extractor("two")(wave, rate), lean["u3"]["two"])

    project.config["output"] = "results"  # to stop storing the input computes nothing
    computed(project)
    assert project.build().features == ("two",) and computed(project) == []


@pytest.mark.parametrize("store", [True, False])
def test_a_change_upstream_redoes_what_depends_on_it_and_no_more(project, store):
    features = project.config["features"]
    features |= {
        "base": logged(project, store=store),
        "two": times("base"),
        "four": times("two"),
        "fbank": "fbank",
    }
    project.build()
    computed(project)

    features["four"]["factor"] = 3
    assert set(project.plan()) == {"four/0", "four/1"}
    project.build()
    assert computed(project) == []

    features["base"]["tag"] = 7
    assert {name.partition("/")[0] for name in project.plan()} == {"two", "four", *["base"] * store}
    assert project.build()["u1"]["four"][-1] == 42
    assert len(computed(project)) == 6

    with soundfile.SoundFile(project.audio(5), "w", 16_000, 1) as file:
        file.write(np.full(4000, 0.25))
    assert project.build()["u5"]["four"][0] == 1.5
    assert len(computed(project)) == 1

    project.config["redo"] = "train/base/0"
    assert set(project.plan()) == {"two/0", "four/0", *["base/0"] * store}
    project.build()
    assert len(computed(project)) == 4


def test_the_time_of_an_input_with_no_tars_counts_for_its_readers():
    clock, laps = Stopwatch(), Laps()
    laps.seconds = {"model l6": 8.0, "model units": 1.0}
    clock.add(laps)
    assert [spent.model for spent in clock.take(["units", "units_runs"]).values()] == [5.0, 4.0]


def test_a_model_on_a_gpu_waits_for_its_input_from_a_cpu_job(project):
    project.config["features"] |= {
        "heavy": times("base") | {"extractor": "mine:OnGpu"},
        "light": times("heavy"),
    }
    jobs = project.record(Machine(cluster=True, cores=99)).jobs
    assert [job.rule for job in jobs["base"].values()] == ["extract", "extract"]
    job = jobs["heavy"]["000001"]
    assert (job.rule, job.features, job.needs.jobs) == (
        "extract_gpu",
        ["heavy", "light"],
        (("base", "000001"),),
    )


def test_an_input_that_is_repacked_meanwhile_is_not_computed(project):
    project.build()
    computed(project)
    project.config["shard_size"] = 5
    project.config["features"] = {"two": times("renamed"), "renamed": project.config["features"]["base"]}
    for item in project.build():
        np.testing.assert_array_equal(item["two"], 2 * item["renamed"])
    assert computed(project) == []


def test_an_item_that_the_input_refuses_is_skipped_or_named(project):
    soundfile.write(project.audio(2), np.zeros(100), 16_000)
    project.config["features"] = {"fbank": {"extractor": "fbank", "store": False}, "two": times("fbank")}
    with pytest.raises(FeatshardError, match=r"(?s)two/000000 failed.*'u2'.*too short"):
        project.build()
    project.config |= {"on_error": "skip", "max_skipped": 0.5}
    assert [item["id"] for item in project.build()] == ["u0", "u1", "u3", "u4", "u5"]
    assert project.plan() == {}


def test_a_class_may_read_columns_beside_its_input(project):
    project.config["features"]["both"] = {"extractor": "mine:WithText", "from": "base"}
    assert project.build()["u4"]["both"].tolist() == [16, 14, 1]
    computed(project)
    project.rows[4]["text"] = "short"
    store = project.build()
    assert store["u4"]["both"].tolist() == [16, 5, 1] and computed(project) == []
    assert store.extractor("both")(np.ones(99), 16_000, text="ab", speaker="s2").tolist() == [16, 2, 2]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": times("b"), "b": times("c"), "c": times("a")}, "cycle: (. needs ){3}"),
        ({"a": times("a")}, "cycle: a needs a"),
        ({"a": {"extractor": "energy", "like": "b"}, "b": times("a")}, "cycle"),
        ({"a": times("bsae")}, r"`features.a.from` is 'bsae', which is no feature. Did you mean 'base'"),
        ({"a": {"extractor": "pitch", "like": "mel"}}, "`features.a.like` is 'mel', which is no feature"),
        ({"a": {"extractor": "fbank", "from": "base"}}, "`fbank` takes no other feature"),
        ({"a": {"extractor": "fbank", "store": False}}, "no feature is made from it"),
        ({"a": times("lv"), "lv": "mine:Levels"}, "Choose one of its arrays: lv_frames, lv_peak"),
        ({"lv": "mine:Levels", "lv_peak": "fbank"}, "also gives 'lv_peak'"),
        ({f"f{n}": times(f"f{n - 1}" if n else "base") for n in range(16)}, "a chain of over 16"),
        ({"a": "mine:Unnamed"}, r"returns = \['frames', 'peak', 'signs'\]"),
        ({"a": "mine:Forgetful"}, "asks for a dict with 'other'"),
        ({"a": "mine:Infinite"}, "'u0'.*infinite"),
        ({"a": {"extractor": "mine:Infinite", "encoding": "lilcom"}}, "lilcom cannot hold NaN"),
    ],
)
def test_a_fault_is_named(project, features, message):
    project.config["features"] |= features
    with pytest.raises(FeatshardError, match=f"(?s){message}"):
        project.build()


def test_several_named_arrays_come_from_one_call(project):
    project.config["features"] = {"lv": "mine:Levels"}
    project.config["only"] = "lv"
    store = project.build()
    assert store.features == ("lv_frames", "lv_peak", "lv_signs")
    assert len(computed(project)) == 6
    described = [(e["dtype"], e["shape"], e["hop"]) for e in store.info["features"].values()]
    assert described == [("float32", [None], 160), ("float32", [], None), ("uint8", [None], 160)]
    wave, item = soundfile.read(project.audio(1), dtype="float32")[0], store["u1"]
    np.testing.assert_array_equal(item["lv_frames"], np.where(wave[::160] > 0, wave[::160], np.nan))
    np.testing.assert_array_equal(item["lv_signs"], wave[::160] > 0)
    for name in store.features:
        np.testing.assert_array_equal(store.extractor(name)(wave, 16_000), item[name])
    assert_tidy(project)
    assert all(finding.damage is None for finding in verify(store.path))

    write_report(store, project.folder / "report.html")
    page = (project.folder / "report.html").read_text()
    assert "are NaN" in page and 'alt="Values of lv_peak"' in page
    limit = np.median([item["lv_peak"] for item in store])
    batches = featshard.loader(store, ["lv_frames"], max_items=9, where=lambda item: item["lv_peak"] > limit)
    loud = {item["id"] for item in store if item["lv_peak"] > limit}
    assert {name for batch in batches for name in batch["id"]} == loud and len(loud) == 3
