"""The k-means fit, beside scikit-learn's."""

import functools
import tracemalloc

import numpy as np
import pytest
import references
from helpers import speech
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import MiniBatchKMeans

from featshard import FeatshardError
from featshard.kmeans import clustering
from featshard.kmeans.clustering import cluster

HUBERT = {"max_iter": 100, "batch_size": 10_000, "tol": 0, "max_no_improvement": 100, "n_init": 20}


def distances(frames, centroids):
    frames, centroids = frames.astype(np.float64), centroids.astype(np.float64)
    return np.square(frames).sum(1)[:, None] - 2 * frames @ centroids.T + np.square(centroids).sum(1)


def blobs():
    """Far from the origin and of very unequal sizes, so that one missed blob costs more than 1 %."""
    random = np.random.default_rng(0)
    centres, shares = random.normal(300, 3, (30, 16)), 1 / np.arange(1, 31)
    picks = random.choice(30, 12_000, p=shares / shares.sum())
    return (centres[picks] + random.normal(size=(12_000, 16))).astype(np.float32)


def cepstra():
    return np.random.default_rng(0).permutation(references.kaldi("mfcc", speech(120)))


@functools.cache
def beside_scikit_learn(make):
    frames = make()
    train, held_out = frames[:8000], frames[8000:]
    peer = MiniBatchKMeans(30, reassignment_ratio=0, random_state=0, **HUBERT).fit(train)
    return train, held_out, distances(held_out, peer.cluster_centers_).min(1).mean()


@pytest.mark.parametrize("make", [blobs, cepstra])
@pytest.mark.parametrize("way", ["held", "streamed", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_held_out_inertia_is_that_of_huberts_recipe_or_better(make, way, monkeypatch):
    import torch

    train, held_out, peers = beside_scikit_learn(make)
    if way == "streamed":
        monkeypatch.setattr(clustering, "MEMORY", train.nbytes // 4)
        monkeypatch.setattr(clustering, "_SMALLEST_BATCH", 1000)
    library = {"torch": (torch, "cpu"), "cuda": (torch, "cuda")}.get(way, ())
    found = cluster(np.array_split(train, 37), 30, 0, *library)
    assert (found.frames, found.centroids.dtype) == (len(train), np.float32)
    to_held_out = distances(held_out, found.centroids)
    assert to_held_out.min(1).mean() <= 1.01 * peers
    assert len(np.unique(to_held_out.argmin(1))) == 30


def test_memory_does_not_grow_with_the_sample(monkeypatch):
    monkeypatch.setattr(clustering, "MEMORY", 2**20)
    random = np.random.default_rng(0)
    tracemalloc.start()
    found = cluster((random.random((1000, 64), np.float32) for _ in range(400)), 8, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.frames == 400_000
    assert peak < 400_000 * 64 * 4 / 5


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 40), st.integers(0, 9))
def test_each_centroid_has_a_frame_or_the_fit_is_refused(clusters, distinct, repeats, seed):
    points = np.random.default_rng(seed).normal(size=(distinct, 3)).astype(np.float32)
    arrays = [points, points[:0], np.repeat(points[:1], repeats, axis=0)]
    if clusters > distinct:
        with pytest.raises(FeatshardError, match="Lower `clusters`"):
            cluster(arrays, clusters, seed)
    else:
        centroids = cluster(arrays, clusters, seed).centroids
        assert len(np.unique(distances(points, centroids).argmin(1))) == clusters
        np.testing.assert_array_equal(cluster(arrays, clusters, seed).centroids, centroids)
