"""`store.to_webdataset`, used through webdataset's and PyTorch's own classes."""

import pickle
from urllib.parse import unquote

import numpy as np
import pytest
import webdataset
from helpers import ROOT
from training_helpers import SMALL_STORE

import featshard

STORE = featshard.open(SMALL_STORE)
IDS = [item["id"] for item in STORE]
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def ids(samples):
    return [sample["id"] for sample in samples]


def test_samples_join_every_encoding_decoded():
    store = featshard.open(ROOT / "tests/fixtures/store-v1")
    pipeline = store.to_webdataset()
    assert isinstance(pipeline, webdataset.DataPipeline)
    for sample, item in zip(pipeline.decode(), store, strict=True):
        assert unquote(sample["__key__"]) == sample["json"]["id"] == item["id"]
        for name in item:
            np.testing.assert_array_equal(sample[name], item[name], strict=True)
    (batch,) = store.to_webdataset(["flac", "lilcom"]).shuffle(3).to_tuple("flac", "lilcom", "id").batched(3)
    assert (batch[0].shape, batch[1].shape, sorted(batch[2])) == (
        (3, 1600),
        (3, 10, 8),
        ["a.0", "a.1", "a.2"],
    )
    assert "fbank" not in next(iter(store.to_webdataset("wav")))


@pytest.mark.parametrize("shardshuffle", [False, True])
def test_nodes_and_workers_get_even_shares_though_shards_are_few(monkeypatch, shardshuffle):
    monkeypatch.setattr("featshard.toolkits.webdataset._CHUNK_BYTES", 1500)
    monkeypatch.setenv("WORLD_SIZE", "3")
    shares = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        pipeline = pickle.loads(pickle.dumps(STORE.to_webdataset(shardshuffle=shardshuffle)))
        shares.append(ids(webdataset.WebLoader(pipeline, batch_size=None, num_workers=2)))
    assert sorted(map(len, shares)) == [13, 13, 14]
    assert sorted(item for share in shares for item in share) == sorted(IDS)


def test_shuffled_shards_change_with_the_epoch():
    pipeline, orders = STORE.to_webdataset(shardshuffle=True).map(dict), set()
    for epoch in range(8):
        pipeline.set_epoch(epoch)
        orders.add(tuple(ids(pipeline)))
    assert orders == {tuple(IDS), tuple(IDS[20:] + IDS[:20])}
    assert ids(STORE.to_webdataset()) == IDS
