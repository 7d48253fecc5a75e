"""The real Lightning, Trainer and Accelerate, given the loader itself. trainer_scenarios.py runs them."""

import os
import warnings
from unittest import mock

import pytest
from helpers import ROOT
from training_helpers import SMALL_STORE, torchrun

import featshard

SCRIPT = ROOT / "tests/trainer_scenarios.py"
ALL_IDS = sorted(item["id"] for item in featshard.open(SMALL_STORE))
EACH_TRAINER = pytest.mark.parametrize("trainer", ["lightning", "trainer", "accelerate"])
pytestmark = pytest.mark.xdist_group("trainers")


@pytest.fixture(scope="module", params=["one process", "torchrun"])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    if request.param == "torchrun":
        script = f"import runpy, sys; sys.path.append({str(SCRIPT.parent)!r}); "
        return torchrun(script + f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')", folder)
    import trainer_scenarios

    with mock.patch.dict(os.environ), warnings.catch_warnings(action="ignore"):  # their advice on settings
        return [trainer_scenarios.run_all(folder)]


def ids(batches):
    return [item for names, _ in batches for item in names]


@EACH_TRAINER
def test_each_epoch_gives_each_item_once_in_a_new_order(ranks, trainer):
    runs = [rank[trainer]["whole"] for rank in ranks]
    steps = len(
        featshard.loader(SMALL_STORE, max_duration=2, buffer_batches=2, rank=0, world_size=len(ranks))
    )
    assert [len(run) for run in runs] == [3 * steps] * len(ranks)
    epochs = [[item for run in runs for item in ids(run[at : at + steps])] for at in (0, steps, 2 * steps)]
    assert [sorted(epoch) for epoch in epochs] == [ALL_IDS] * 3
    assert len(set(map(tuple, epochs))) == 3


@EACH_TRAINER
def test_a_resumed_run_gives_the_batches_that_would_have_followed(ranks, trainer):
    for rank in ranks:
        runs = {name: run for name, run in rank[trainer].items() if ": " in name}
        wrong = [name for name, run in runs.items() if run != rank[trainer]["whole"][int(name.split()[-1]) :]]
        assert len(runs) >= 3 and wrong == []


def test_a_loop_of_ones_own_gets_each_item_once_in_equal_steps(ranks):
    for shares in zip(*(rank["own loop"] for rank in ranks), strict=True):
        assert list(map(len, shares)) == ([5] if len(ranks) == 1 else [3, 3])  # one batch was split
        assert sorted(item for share in shares for batch in share for item in batch) == ALL_IDS


def test_accelerate_applies_the_gradients_that_are_left_at_the_end_of_an_epoch(ranks):
    for rank in ranks:
        assert rank["accelerate"]["synced"][-3:] == [False, True, True]


def test_lightning_predicts_each_item_once(ranks):
    for way in range(2):
        found = [item for rank in ranks for batch in rank["lightning"]["predicted"][way] for item in batch]
        assert sorted(found) == ALL_IDS


def test_an_evaluation_counts_each_item_once(ranks):
    seconds = [item["duration"] for item in featshard.open(SMALL_STORE)]
    for rank in ranks:
        runs = rank["evaluations"]
        assert len(runs) == 3 + len(ranks)
        for name, run in runs.items():
            assert run["loss"] == pytest.approx(sum(seconds) / len(seconds), rel=1e-6), name
            if name not in ("lightning", "accelerate"):
                assert sorted(map(tuple, run["predicted"])) == [(n, n) for n in range(len(seconds))], name


def test_processes_that_hold_parts_of_one_model_get_the_same_batches(ranks):
    if len(ranks) == 1:
        pytest.skip("a mesh needs several processes")
    whole = [batch["id"] for batch in featshard.loader(SMALL_STORE, max_duration=2, buffer_batches=2)]
    for rank in ranks:
        (by_data, by_hand), *by_model = rank["meshes"].values()
        assert by_data == by_hand != whole
        assert by_model == [[whole, by_hand]] * 2
