"""Batches of tokens, of vectors and of features with different rates."""

import numpy as np
import pytest
import torch
from helpers import Project
from training_helpers import EXTRACTORS, varied_store

import featshard
from featshard.training.buffers import BufferPool


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return varied_store(Project(tmp_path_factory.mktemp("shapes")))


def test_tokens_come_as_int64_with_their_pad_value(store):
    (batch,) = featshard.loader(store, "tokens", max_items=16)
    assert torch.nn.Embedding(40_002, 3)(batch["tokens"]).shape[-2:] == (2, 3)
    for item_id, row, length in zip(batch["id"], batch["tokens"], batch["tokens_lengths"], strict=True):
        np.testing.assert_array_equal(row[:length], store[item_id]["tokens"])
        assert (row[length:] == 40_001).all()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_vector_or_a_number_is_batched_with_no_time_axis(store, streaming):
    (batch,) = featshard.loader(store, ["vector", "energy"], max_items=16, streaming=streaming)
    assert (batch["vector"].shape, batch["energy"].shape) == ((16, 192), (16,))
    for name in ("vector", "energy"):
        assert f"{name}_lengths" not in batch
        np.testing.assert_array_equal(batch[name], [store[item_id][name] for item_id in batch["id"]])


def test_a_crop_starts_on_a_frame_of_every_rate_and_leaves_other_features_whole(store):
    (batch,) = featshard.loader(store, ["fbank", "tokens", "letters"], max_items=16, crop=0.4)
    assert (batch["fbank"].shape[1], batch["tokens"].shape[1]) == (40, 30)
    assert batch["crop_start"].max() > 0.2
    for slot, item in enumerate(map(store.__getitem__, batch["id"])):
        for name, rate in (("fbank", 100), ("tokens", 75)):
            first = batch["crop_start"][slot].item() * rate
            assert first == pytest.approx(round(first))
            np.testing.assert_array_equal(batch[name][slot], item[name][round(first) :][: int(0.4 * rate)])
        assert (
            bytes(batch["letters"][slot, : batch["letters_lengths"][slot]].tolist()).decode() == item["text"]
        )


@pytest.mark.parametrize("name", ["energy", "boxed"])  # the shapes () and (1,)
def test_a_feature_of_one_number_is_a_column_in_where(project, name):
    (project.add(9).folder / "mine.py").write_text(
        EXTRACTORS + "\nclass Boxed(Energy):\n    def __call__(self, waves):\n"
        "        return [np.array([len(wave)]) for wave in waves]\n"
    )
    project.config["features"] |= {name: {"extractor": f"mine:{name.title()}"}}
    store = project.build()
    values = {item["id"]: item[name].item() for item in store}
    middle = np.median(list(values.values()))
    for where in (lambda item: item[name] > middle, lambda item: name in item and item.get(name) > middle):
        (batch,) = featshard.loader(store, "fbank", max_items=9, where=where)
        assert sorted(batch["id"]) == [item_id for item_id, value in values.items() if value > middle] != []
    with pytest.raises(KeyError, match="'fbank': only a feature of one number"):
        featshard.loader(store, max_items=9, where=lambda item: item["fbank"])
    with pytest.raises(KeyError, match=f"Did you mean '{name}'"):
        featshard.loader(store, max_items=9, where=lambda item: item[name + "s"])


def test_a_batch_that_is_still_held_keeps_its_memory():
    memory, kind = BufferPool(), np.dtype("f4")
    first = memory.empty((4, 1 << 18), kind)
    address, held = first.ctypes.data, torch.from_numpy(first)[1].numpy()[5:]
    del first
    second = memory.empty((4, 1 << 18), kind)
    assert not np.shares_memory(held, second)
    row = second[2]
    del held, second
    assert memory.empty((3, 1 << 18), kind).ctypes.data == address
    assert not np.shares_memory(row, memory.empty((4, 1 << 18), kind))
