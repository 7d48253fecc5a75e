"""`kmeans`: when it fits, what it fits on, where its centroids are kept, and what it labels."""

import itertools
import shutil

import numpy as np
import pytest
import soundfile
from finished import build_and_die, computed
from helpers import contents

import featshard
from featshard import FeatshardError, audio
from featshard.extractors import find, kmeans
from featshard.format import centroids
from featshard.format.manifest import open_manifest
from featshard.inspection.verify import verify
from featshard.kmeans import fit
from featshard.planning import schedule
from featshard.planning.record import Machine
from featshard.runs import direct, prune

STATES = """
import pathlib

import numpy as np

class States:
    sample_rate = 16000
    frame_shift = 0.02

    def __init__(self, width=8, on_gpu=False):
        self.width, self.prefers_gpu = width, on_gpu

    def __call__(self, waves):
        with (pathlib.Path(__file__).parent / "calls").open("a") as file:
            file.writelines(f"{len(wave)}\\n" for wave in waves)
        frames = [wave[: len(wave) // 320 * 320].reshape(-1, 320) for wave in waves]
        return [np.log(1e-3 + np.abs(np.fft.rfft(rows))[:, 1 : 1 + self.width]) for rows in frames]
"""
CLUSTER = Machine(cluster=True, cores=99)


@pytest.fixture
def project(project):
    (project.folder / "states.py").write_text(STATES)
    project.add(10).config["features"] = {
        "states": {"extractor": "states:States"},
        "units": {"extractor": "kmeans", "from": "states", "clusters": 6},
    }
    return project


def feature(project, name):
    return project.config["features"][name]


def nearest(frames, rows):
    return np.square(frames.astype(np.float64)[:, None] - rows.astype(np.float64)).sum(2).argmin(1)[:, None]


def assert_labelled(store, states=None):
    rows = store.centroids("units")
    for item in store:
        np.testing.assert_array_equal(item["units"], nearest((states or store)[item["id"]]["states"], rows))


def fits(project, machine=CLUSTER):
    return {
        name: job.rule
        for name, job in (
            fit for rounds in project.planned(machine).plans.values() for fit in rounds[0].fits.items()
        )
    }


def with_dev(project):
    project.config["sources"]["dev"] = {"path": "train.jsonl", "limit": 3, "speeds": [0.9]}
    return project.folder / "results/dev"


def test_one_set_of_centroids_labels_all_sources_and_serves_at_inference(project, tmp_path_factory):
    dev = with_dev(project)
    assert (
        "fit for units: 1 CPU job learns 6 centroids from up to 10 h of states, read from"
        in project.forecast()
    )
    assert not (project.folder / "results").exists()
    store = project.build()
    assert len(computed(project)) == 13
    entry = store.info["features"]["units"]
    assert (entry["shape"], entry["dtype"], entry["frame_shift"]) == ([None, 1], "int32", 0.02)
    assert store.centroids("units").shape == (6, 8)
    assert set(np.concatenate([item["units"][:, 0] for item in store])) == set(range(6))
    assert_labelled(store)
    assert project.plan() == {} and fits(project) == {}

    alone = featshard.open(shutil.move(dev, tmp_path_factory.mktemp("elsewhere")))
    shutil.rmtree(project.folder / "results/.featshard")
    assert_labelled(alone)
    np.testing.assert_array_equal(alone.centroids("units"), store.centroids("units"))
    np.testing.assert_array_equal(np.load(alone.path / entry["centroids"]), store.centroids("units"))
    np.testing.assert_array_equal(
        alone.extractor("units")(*soundfile.read(project.audio(7))), store["u7"]["units"]
    )
    with pytest.raises(ValueError, match="no centroids"):
        store.centroids("states")


def test_units_of_stored_states_need_no_audio_and_no_model(project, monkeypatch):
    units = project.config["features"].pop("units")
    project.build()
    computed(project)
    project.config["features"]["units"] = units
    monkeypatch.setattr(audio, "load", lambda *_: pytest.fail("audio was decoded"))
    assert_labelled(project.build())
    assert computed(project) == []


def test_a_models_layers_give_the_same_units_from_tars_and_in_one_pass(project, tiny, monkeypatch):
    units = project.config["features"].pop("units")
    project.config["features"]["states"] = {"extractor": "ssl", "model": tiny("hubert"), "layers": [1, 2]}
    project.build()
    project.config["features"]["units"] = units
    record = project.record()
    assert record.models(["units"], record.fits["units"].needs) == []
    with monkeypatch.context() as patch:
        patch.setattr(find("ssl"), "load", lambda *_: pytest.fail("the model was loaded"))
        stored = project.build()
    rows = stored.centroids("units")
    np.testing.assert_array_equal(stored[0]["units"], nearest(stored[0]["states"].reshape(-1, 64), rows))

    np.save(project.folder / "rows.npy", rows)
    project.config["output"], feature(project, "states")["store"] = "lean", False
    units |= {"clusters": None, "centroids": "rows.npy"}
    for item in project.build():
        np.testing.assert_array_equal(item["units"], stored[item["id"]]["units"])


def test_without_stored_states_only_the_sample_is_computed_first(project):
    feature(project, "units")["fit"] = {"hours": 2.5 / 3600, "seed": 3}
    stored = project.add(30).build()
    computed(project)
    project.config |= {"output": "lean", "shard_size": 7}
    feature(project, "states")["store"] = False
    assert "computed for that sample alone" in project.forecast()
    direct.build(project.settings(), threads=2)
    lean = project.open()
    assert 40 + 2 <= len(computed(project)) <= 40 + 6
    assert lean.features == ("units",) and not list(project.folder.glob("lean/**/states"))
    np.testing.assert_array_equal(lean.centroids("units"), stored.centroids("units"))
    assert_labelled(lean, stored)

    feature(project, "units")["fit"]["seed"] = 4
    assert not np.array_equal(project.build().centroids("units"), stored.centroids("units"))


def test_the_sample_has_each_item_once_in_an_order_that_ignores_shards(project, monkeypatch):
    project.config["features"] = {"states": feature(project, "states")}
    record = []
    for size, held in [(4, 50_000), (3, 4)]:
        project.config["shard_size"] = size
        monkeypatch.setattr(fit, "_HELD_ITEMS", held)
        manifest = open_manifest(project.build().path)
        record.append([item.id for _, item in fit.sampled(manifest, 0)])
        assert all(item in manifest.items(shard) for shard, item in fit.sampled(manifest, 0))
    assert record[0] == record[1] != sorted(record[0]) == [f"u{number}" for number in range(10)]


@pytest.mark.parametrize("store", [True, False])
def test_growth_labels_the_new_items_and_only_redo_refits(project, store):
    feature(project, "states")["store"] = store
    first = project.build().centroids("units")
    before = project.tars()
    computed(project)
    dev = with_dev(project)
    assert fits(project.add(40)) == {}
    assert "were fitted on 0.0021 hours (7 s), and 'train' now has" in project.forecast()
    np.testing.assert_array_equal(project.build().centroids("units"), first)
    assert len(computed(project)) == 43
    assert project.tars()["units/0"] == before["units/0"]

    for part in ("train/units/1", "train/units", "states"):
        project.config["redo"] = part
        assert fits(project) == {} and "units/1" in project.plan()
    project.config["redo"] = "units"
    assert fits(project) == {"units": "fit"}
    second = project.build().centroids("units")
    assert len(computed(project)) == (0 if store else 50 + 53)
    assert not np.array_equal(second, first)
    del project.config["redo"]
    assert fits(project) == project.plan() == {} and "were fitted" not in project.forecast()
    np.testing.assert_array_equal(featshard.open(dev).centroids("units"), second)
    assert len(list(project.store_path.glob(centroids.PATTERN))) == 1


def test_a_change_refits_and_undoing_it_computes_nothing(project):
    feature(project, "states")["store"] = False
    first = project.build()
    rows, labels = first.centroids("units"), first["u3"]["units"]
    for name, key, value, shape in [("states", "width", 5, (6, 5)), ("units", "clusters", 4, (4, 8))]:
        earlier = dict(feature(project, name))
        feature(project, name)[key] = value
        assert project.build().centroids("units").shape == shape
        project.config["features"][name] = earlier
    computed(project)
    project.config["features"]["renamed"] = project.config["features"].pop("units")
    store = project.build()
    np.testing.assert_array_equal(store.centroids("renamed"), rows)
    np.testing.assert_array_equal(store["u3"]["renamed"], labels)
    assert computed(project) == []


def test_lost_centroids_are_restored_or_else_fitted_anew(project):
    store = project.build()
    own, rows = store.path / store.info["features"]["units"]["centroids"], store.centroids("units")
    before = project.tars()
    own.write_bytes(own.read_bytes().replace(rows[0].tobytes(), rows[1].tobytes()))
    with pytest.raises(FeatshardError, match="is damaged"):
        store.centroids("units")
    assert own.name in " ".join(finding.damage or "" for finding in verify(store.path))
    prune.prune(project.settings(), dry=False)
    np.testing.assert_array_equal(project.build().centroids("units"), rows)

    shutil.rmtree(project.folder / "results/.featshard")
    np.testing.assert_array_equal(project.build().centroids("units"), rows)
    assert project.tars() == before

    shutil.rmtree(project.folder / "results/.featshard")
    own.unlink()
    assert set(project.plan()) == {"units/0", "units/1", "units/2"}
    assert_labelled(project.add(5).build())


def test_a_failed_run_keeps_its_fit_and_the_old_store(project):
    old = project.build().centroids("units")
    feature(project, "units")["clusters"] = 3
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FeatshardError, match="ZeroDivisionError"):
        patch.setattr(kmeans.Kmeans, "start", lambda *_: 1 / 0)
        project.build()
    np.testing.assert_array_equal(project.open().centroids("units"), old)
    assert_labelled(project.open())
    assert fits(project) == {}
    assert len(project.build().centroids("units")) == 3


def test_after_a_kill_at_any_point_the_units_go_with_their_centroids(project):
    project.config["shard_size"] = 10
    project.build()
    shutil.copytree(output := project.folder / "results", before := project.folder / "before")
    feature(project, "units")["clusters"] = 3
    seen = set()
    for step in itertools.count(0, 5):
        shutil.rmtree(output)
        shutil.copytree(before, output)
        was_killed = build_and_die(project, step)
        assert_labelled(project.open())
        seen.add(len(project.open().centroids("units")))
        assert_labelled(finished := project.build())
        assert len(finished.centroids("units")) == 3
        if not was_killed:
            break
    assert seen == {3, 6}


def test_a_part_of_the_run_gets_the_fit_that_it_needs(project):
    dev = with_dev(project)
    project.config["only"] = "states"
    assert fits(project) == {}
    project.config["only"] = "dev"
    direct.build(project.settings())
    assert not (project.store_path / "dataset.yaml").exists()
    del project.config["only"]
    assert fits(project) == {}
    np.testing.assert_array_equal(project.build().centroids("units"), featshard.open(dev).centroids("units"))

    feature(project, "units")["fit"] = {"source": "dev"}
    assert project.record().fit_sources["units"] == "dev"


def test_other_corpora_give_other_recipes(project):
    first = project.build().info["features"]["units"]["recipe"]
    project.config["output"] = "again"
    assert project.build().info["features"]["units"]["recipe"] == first
    assert contents(project.store_path / "units") == contents(project.folder / "results/train/units")
    project.config["output"] = "other"
    assert project.add(1).build().info["features"]["units"]["recipe"] != first


def test_dedup_keeps_the_run_lengths_and_shares_the_fit(project):
    project.config["features"]["short"] = feature(project, "units") | {"dedup": True, "dtype": "uint8"}
    assert fits(project) == {"units": "fit"}
    store = project.build()
    assert store.features == ("states", "units", "short", "short_runs")
    assert store.info["features"]["short"]["frame_shift"] is None
    for item in store:
        runs = [(unit, len(list(same))) for unit, same in itertools.groupby(item["units"][:, 0])]
        assert list(zip(item["short"][:, 0], item["short_runs"], strict=True)) == runs
        assert len(runs) < len(item["units"])
    for name in ("short", "short_runs"):
        np.testing.assert_array_equal(
            store.extractor(name)(*soundfile.read(project.audio(1))), store["u1"][name]
        )
    project.config["redo"] = "short"
    assert {name.partition("/")[0] for name in project.plan()} == {"units", "short", "short_runs"}


def test_centroids_from_a_file(project):
    rows = np.random.default_rng(0).normal(-2, 2, (300, 8))
    np.save(file := project.folder / "rows.npy", rows)
    project.config["features"]["units"] = {"extractor": "kmeans", "from": "states", "centroids": "rows.npy"}
    assert fits(project) == {} and len(project.jobs()) == 3
    store = project.build()
    file.unlink()
    np.testing.assert_array_equal(store.centroids("units"), rows.astype(np.float32))
    np.testing.assert_array_equal(
        store.extractor("units")(*soundfile.read(project.audio(0))), store[0]["units"]
    )
    assert_labelled(store)
    np.save(file, rows[::-1])
    assert set(project.plan()) == {"units/0", "units/1", "units/2"}


def test_each_channel_is_labelled_alone(project):
    for number in range(10):
        wave, rate = soundfile.read(project.audio(number))
        soundfile.write(project.audio(number), np.stack([wave, wave[::-1] / 9], axis=1), rate)
    project.config["sources"]["train"] = {"path": "train.jsonl", "channel": "all"}
    store = project.build()
    rows, item = store.centroids("units"), store[3]
    assert rows.shape == (6, 8)
    for channel in range(2):
        np.testing.assert_array_equal(item["units"][:, channel], nearest(item["states"][:, channel], rows))


def test_units_may_feed_a_further_fit(project):
    (project.folder / "pairs.py").write_text(
        "import numpy as np\nclass Pairs:\n"
        "    def __call__(self, arrays):\n        return [np.hstack([a[1:], a[:-1]]) for a in arrays]\n"
    )
    feature(project, "units")["store"] = False
    project.config["features"] |= {
        "pairs": {"extractor": "pairs:Pairs", "from": "units"},
        "second": {"extractor": "kmeans", "from": "pairs", "clusters": 3},
    }
    store = project.build()
    assert len(computed(project)) == 10
    np.testing.assert_array_equal(store[0]["second"], nearest(store[0]["pairs"], store.centroids("second")))


@pytest.mark.parametrize("store", [True, False])
def test_bad_items_stay_out_of_the_sample(project, store):
    project.config["features"]["states"] = {"extractor": "mfcc", "deltas": True, "store": store}
    soundfile.write(project.audio(2), np.zeros(100), 16_000)
    project.audio(5).write_bytes(b"no audio")
    with pytest.raises(FeatshardError, match=r"item 'u[25]'"):
        project.build()
    project.config |= {"on_error": "skip", "max_skipped": 0.5}
    built = project.build()
    assert len(built) == 8 and built.centroids("units").shape == (6, 39)


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({"clusters": 5000}, "too few for 5,000 clusters"),
        ({"clusters": None}, "give `clusters`"),
        ({"from": None}, "needs `from`"),
        ({"fit": {"source": "trian"}}, "`features.units.fit.source` is 'trian'.*Did you mean 'train'"),
        ({"fit": {"hour": 1}}, "hour"),
        ({"clusters": 300, "dtype": "uint8"}, "`dtype: uint8` does not suit it"),
        ({"centroids": "wide.npy"}, "takes the place of `clusters`"),
        ({"clusters": None, "centroids": "wide.npy"}, "have 8 values, and the centroids 9"),
        ({"clusters": None, "centroids": "none.npy"}, "do not exist"),
        ({"clusters": None, "centroids": "pickled.npy"}, "pickles are never loaded"),
        ({"device": "cuda"}, "shows no GPU"),
    ],
)
def test_a_fault_is_named(project, units, message, monkeypatch):
    monkeypatch.setattr(schedule, "local_gpus", list)
    np.save(project.folder / "wide.npy", np.ones((3, 9)))
    np.save(project.folder / "pickled.npy", np.array([{}]))
    feature(project, "units").update(units)
    with pytest.raises(FeatshardError, match=f"(?s){message}"):
        project.build()


def test_the_fit_takes_a_gpu_where_there_is_one(project, monkeypatch):
    assert fits(project) == {"units": "fit"}
    feature(project, "states")["on_gpu"] = True
    record = project.record(CLUSTER)
    assert (record.fits["units"].rule, len(record.fits["units"].needs.jobs)) == ("fit_gpu", 3)
    labelling = record.jobs["units"]["000002"]
    assert (labelling.rule, labelling.needs.jobs) == ("extract", (("states", "000002"),))

    feature(project, "states")["store"] = False
    record = project.record(CLUSTER)
    assert [job.rule for _, _, job in record.all_jobs()] == ["extract_gpu"] * 3
    assert record.on_gpu == ["states", "units"]

    feature(project, "states")["on_gpu"] = False
    monkeypatch.setattr(schedule, "local_gpus", lambda: ["0"])
    assert fits(project, Machine(cluster=False, cores=2)) == {"units": "fit_gpu"}
    feature(project, "units")["device"] = "cpu"
    assert fits(project, Machine(cluster=False, cores=2)) == {"units": "fit"}


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("mean", [0, 1000])
def test_labels_are_the_nearest_centroid_in_float64(device, mean):
    random = np.random.default_rng(mean)
    rows = random.normal(mean, 1, (50, 96)).astype(np.float32)
    one, other = rows[random.integers(50, size=(2, 2000))]
    frames = ((one + other) / 2 + random.normal(0, 1e-4, one.shape) / 10).astype(np.float32)  # on borders
    label = kmeans.OnCpu(rows) if device == "numpy" else kmeans.OnDevice(rows, device)
    distances = np.square(frames.astype(np.float64)[:, None] - rows).sum(2)
    np.testing.assert_allclose(distances[np.arange(2000), label(frames)], distances.min(1), rtol=1e-8)
