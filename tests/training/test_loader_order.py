"""The order of batches, as a pure function."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featshard import FeatshardError
from featshard.training.options import LoaderOptions
from featshard.training.order import ItemSizes, count_batches, draw_epoch, plan_epoch


def parts(lengths, budget, counts=None, **settings):
    lengths = np.asarray(lengths, np.float32)
    batch_limits = np.maximum(1, budget // lengths).astype(np.int32)
    return ItemSizes(lengths, batch_limits, counts or [len(lengths)]), LoaderOptions(
        features=(), max_duration=budget, **settings
    )


def plan(lengths, budget, counts=None, epoch=0, **settings):
    items, options = parts(lengths, budget, counts, **settings)
    return plan_epoch(items, options, epoch, count_batches(items, options, draw_epoch(items, options, 0)))


def batches(whole):
    return [whole.batch(step).tolist() for step in range(len(whole))]


MODES = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "bucket": st.booleans(),
        "streaming": st.booleans(),
        "buffer_batches": st.integers(1, 20),
        "seed": st.integers(0, 99),
    }
)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=200), st.integers(1, 90), st.integers(1, 7), MODES)
def test_each_item_comes_once_within_the_budget_and_ranks_are_even(lengths, budget, ranks, mode):
    needed = -(-len(draw_epoch(*parts(lengths, budget, **mode), 0)) // ranks) * ranks
    if needed > len(lengths):
        with pytest.raises(FeatshardError, match="drop_last"):
            plan(lengths, budget, world_size=ranks, **mode)
        return
    first, whole = (plan(lengths, budget, epoch=epoch, world_size=ranks, **mode) for epoch in (0, 3))
    shares = [batches(whole.share(rank, ranks)) for rank in range(ranks)]
    assert {len(share) * ranks for share in shares} == {len(first)}
    assert needed <= len(first) <= needed + needed**0.5 / 4 + ranks
    found = [item for share in shares for batch in share for item in batch]
    assert sorted(found) == list(range(len(lengths)))
    if not mode["shuffle"] and not mode["bucket"]:
        assert found == sorted(found)
    for batch in batches(whole):
        assert len(batch) == 1 or len(batch) * max(lengths[item] for item in batch) <= budget


@pytest.mark.parametrize("draws", [64, 1])  # with one, the last resort is reached
@pytest.mark.parametrize("settings", [{}, {"bucket": False}, {"weights": (1, 3)}, {"drop_last": True}])
def test_all_epochs_have_one_length_and_their_own_order(monkeypatch, draws, settings):
    monkeypatch.setattr("featshard.training.order._DRAWS", draws)
    lengths = np.random.default_rng(0).lognormal(1.8, 0.7, 200).clip(1, 60)
    epochs = [
        batches(plan(lengths, 60, [150, 50], epoch, buffer_batches=4, **settings)) for epoch in range(40)
    ]
    assert len({len(found) for found in epochs}) == 1
    assert len(set(map(str, epochs))) == 40
    for found in epochs:
        items = [item for batch in found for item in batch]
        assert all(len(batch) * lengths[batch].max() <= 60.001 for batch in found)
        assert len(items) > 160 if "drop_last" in settings else len(items) == 200
        assert "weights" in settings or len(set(items)) == len(items)


@given(st.integers(30, 200), st.integers(1, 7), st.integers(1, 4), MODES)
def test_drop_last_gives_full_batches_and_drops_the_least(count, size, ranks, mode):
    found = batches(plan([1] * count, size, world_size=ranks, drop_last=True, **mode))
    assert {len(batch) for batch in found} == {size}
    assert len({item for batch in found for item in batch}) == count // (size * ranks) * size * ranks


def test_drop_last_does_not_always_drop_the_same_items():
    lengths = np.linspace(10, 12, 43)
    dropped = [
        set(range(43)).difference(*batches(plan(lengths, 49, epoch=epoch, drop_last=True)))
        for epoch in range(30)
    ]
    assert len(set().union(*dropped)) > 20


@pytest.mark.parametrize("streaming", [False, True])
def test_bucketing_keeps_padding_under_five_percent(streaming):
    lengths = np.random.default_rng(0).uniform(1.5, 16, 4000)
    found = batches(plan(lengths, 200, streaming=streaming))
    assert 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in found) < 0.05


@pytest.mark.parametrize("size", [8, 32])
def test_a_streamed_batch_has_about_as_many_speakers_as_a_random_one(size):
    def speakers(streaming):
        found = batches(plan([1] * 2000, size, streaming=streaming))
        return np.mean([len({item // 100 for item in batch}) for batch in found])

    assert speakers(True) > 0.85 * speakers(False)


def test_a_streamed_window_is_a_few_long_runs():
    whole = plan([1] * 20_000, 16, streaming=True)
    items = np.sort(np.concatenate([whole.batch(step) for step in np.flatnonzero(whole.windows == 3)]))
    assert len(items) > 10 * np.count_nonzero(np.diff(items) > 1)


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_are_shares_and_repeat_evenly(streaming):
    order = plan([1] * 1000, 8, counts=[900, 100], weights=(3, 1), streaming=streaming).order
    times = np.bincount(order, minlength=1000)
    assert (times[:900].sum(), times[900:].sum()) == (750, 250)
    assert (set(times[:900]), set(times[900:])) == ({0, 1}, {2, 3})
