"""The memory of large batches is used again, and never while a batch on it is held."""

import numpy as np

import featshard
from featshard.training import buffers


def test_later_epochs_reuse_memory_and_leave_held_batches_alone(project, monkeypatch):
    monkeypatch.setattr(buffers, "_SMALLEST", 1)
    monkeypatch.setattr(buffers, "_spare", [])
    store, blocks, block = project.add(12).build(), [], buffers._Block
    monkeypatch.setattr(buffers, "_Block", lambda pages: blocks.append(pages) or block(pages))

    def epoch(seed):
        return featshard.loader(store, "fbank", max_items=2, streaming=True, seed=seed)

    held = [(batch["id"][0], batch["fbank"][0, :5]) for batch in epoch(0)]
    assert len(blocks) == 6
    for seed in (1, 2, 3):
        assert sum(1 for _ in epoch(seed)) == 6
    assert len(blocks) == 12
    for item_id, frames in held:
        np.testing.assert_array_equal(frames, store[item_id]["fbank"][:5])
