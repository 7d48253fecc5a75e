"""One job decodes an item once for all its features, and each feature keeps its own tar and failure."""

from collections import Counter

import numpy as np
import pytest
from finished import computed, logged
from helpers import contents

from featshard import FeatshardError, audio
from featshard.format import encodings, moments, sums_kernel
from featshard.runs import direct


def tars(project):
    return {name: data for name, data in contents(project.store_path).items() if name.endswith(".tar")}


def test_an_item_is_decoded_once_for_all_features(project, monkeypatch):
    decoded, load = Counter(), audio.load

    def counting(item, root):
        decoded[item.id] += 1
        return load(item, root)

    monkeypatch.setattr(audio, "load", counting)
    project.add(9).config["features"] |= {"mfcc": "mfcc", "wav": "audio", "mine": logged(project)}
    together = project.build()
    assert decoded == {f"u{number}": 1 for number in range(9)}

    for name, settings in list(project.config["features"].items()):
        project.config |= {"output": f"alone-{name}", "features": {name: settings}}
        for item in project.build():
            np.testing.assert_array_equal(item[name], together[item["id"]][name])


@pytest.mark.parametrize("shards_per_job", [1, 3])
def test_the_tars_do_not_depend_on_threads_or_grouping(project, shards_per_job):
    project.add(50, seconds=0.3).config["shard_size"] = 20
    project.config["features"] |= {"wav": "audio", "mine": logged(project, batch_seconds=1)}
    project.build()
    expected = tars(project)
    project.config |= {"output": "threads", "shards_per_job": shards_per_job}
    direct.build(project.settings(), threads=3)
    assert tars(project) == expected


@pytest.mark.parametrize("threads", [1, 3])
def test_a_feature_that_fails_costs_the_others_nothing(project, threads):
    project.add(8).config["features"] |= {"good": logged(project, 1), "bad": logged(project, 2)}
    (project.folder / "break-2").touch()
    with pytest.raises(FeatshardError, match=r"(?s)train/bad/000000 failed.*broken") as caught:
        direct.build(project.settings(), threads)
    assert "good" not in str(caught.value)
    assert project.plan() == {"bad/0": "extract", "bad/1": "extract"}
    (project.folder / "break-2").unlink()
    project.build()
    assert len(computed(project)) == 16


def test_two_layers_of_a_model_share_a_pass(project, tiny, monkeypatch):
    from featshard.extractors import find

    kind, passes = find("ssl"), []
    start = kind.start
    monkeypatch.setattr(kind, "start", lambda self, waves: passes.extend(waves) or start(self, waves))
    model = {"extractor": "ssl", "model": tiny("hubert")}
    features = {"first": model | {"layers": [1]}, "last": model | {"dtype": "float16"}}
    project.add(4).config["features"] = features
    together = project.build()
    assert len(passes) == 4
    for name, settings in features.items():
        project.config |= {"output": f"alone-{name}", "features": {name: settings}}
        for item in project.build():
            np.testing.assert_array_equal(item[name], together[item["id"]][name])


def test_validation_and_the_index_build_no_extractor(project):
    """Under conda they have no torch. Here they also repack, since one feature refuses an item."""
    project.add(3).add(1, seconds=0.01).config |= {"on_error": "skip", "max_skipped": 0.5}
    project.config["features"]["mine"] = logged(project)
    with (project.folder / "logged.py").open("a") as file:
        file.write("import sys\nprint(sys.argv[0], file=open(__file__ + '.users', 'a'), flush=True)\n")
    project.run()
    assert len(project.open()) == 3
    users = (project.folder / "logged.py.users").read_text()
    assert "extract.py" in users
    assert "validate.py" not in users and "index.py" not in users


def test_a_source_chooses_its_features(project):
    import featshard

    project.add(4).config["features"]["mine"] = logged(project)
    project.config["sources"]["dev"] = {"path": "train.jsonl", "features": ["fbank"], "limit": 2}
    assert list(project.build().features) == ["fbank", "mine"]
    assert list(featshard.open(project.folder / "results/dev").features) == ["fbank"]
    project.config["sources"]["dev"]["features"] = ["fbnak"]
    with pytest.raises(FeatshardError, match="Did you mean 'fbank'"):
        project.build()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_compiled_sums_equal_numpys_and_show_any_value_that_is_not_finite(sums_are_compiled, dtype):
    random = np.random.default_rng(0)
    assert sums_kernel.add_column_sums(np.ones((1, 8), dtype), [1], np.zeros((1, 2, 8)))
    for _ in range(200):
        array = random.normal(3, 5, (random.integers(1, 2500), random.integers(1, 100))).astype(dtype)
        ((count, (total,)),) = moments.sums_of([array], varies=True)
        exact = array.astype(np.float64)
        assert count == len(array)
        np.testing.assert_allclose(total, [exact.sum(0), (exact**2).sum(0)], rtol=2e-5, atol=1e-3)
        array.flat[random.integers(array.size)] = random.choice([np.nan, np.inf, -np.inf])
        with np.errstate(invalid="ignore"):
            assert not np.isfinite(moments.sums_of([array], varies=True)[0][1].sum())


def test_the_compiled_levels_equal_numpys(sums_are_compiled):
    random = np.random.default_rng(0)
    for _ in range(200):
        samples = random.normal(0, 0.5, random.integers(1, 5000)).astype(np.float32).clip(-0.999, 1)
        squares, reached = sums_kernel.levels(samples, 0.999)
        assert squares == pytest.approx((samples.astype(np.float64) ** 2).sum(), rel=1e-6)
        assert reached == np.count_nonzero(np.abs(samples) >= 0.999)
        assert encodings.all_finite(samples * np.float32(1e30))
        samples[random.integers(samples.size)] = random.choice([np.nan, np.inf, -np.inf])
        assert not encodings.all_finite(samples)
