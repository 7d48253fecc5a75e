"""Reading speed beside webdataset, Lhotse and SpeechBrain, on the same arrays, in one run.

    python benchmarks/reading.py CORPUS_OR_STORE

Every reader runs in this process, on files in the page cache, and takes its turn in each round. An
untimed pass first checks that it gives every array whole. The peers' copies need five times the
feature's size in --scratch.
"""

import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import lhotse
import numpy as np
import torch
import webdataset
from lhotse.features.io import NumpyFilesReader, NumpyFilesWriter, NumpyHdf5Reader, NumpyHdf5Writer
from reading_harness import (
    BATCH_SECONDS,
    OURS,
    PLAIN,
    Reader,
    best_peer,
    checksums,
    compare,
    describe,
    from_loader,
    open_store,
    parser_for,
    plain_read,
    print_ratio,
)
from speechbrain.integrations.hdf5.cached_item import CachedHDF5DynamicItem
from speechbrain.utils.data_pipeline import CachedDynamicItem

import featshard
from featshard.export import export
from featshard.format.tar import Tar
from featshard.training.buffers import BufferPool
from featshard.util.files import OpenFile, checksum


def streaming_readers(store: featshard.Store, feature: str, scratch: Path) -> dict[str, Reader]:
    """The peers give single arrays in stored order. featshard also shuffles, checks, buckets and pads."""
    tars = sorted((store.path / feature).glob("*.tar"))
    export(store.path, scratch / "shar", "shar", [feature], overwrite=False)

    def samples() -> Iterator[np.ndarray]:
        dataset = webdataset.WebDataset(list(map(str, tars)), shardshuffle=False).decode()
        return (sample["npy"] for sample in dataset)

    def first_epoch() -> Iterator[np.ndarray]:
        left = BufferPool.for_epoch()  # so that the loader finds none from an earlier epoch
        yield from from_loader(store, feature, streaming=True)
        left.hand_on()

    return {
        PLAIN: lambda: plain_read(tars),
        OURS: lambda: from_loader(store, feature, streaming=True),
        f"{OURS}, a process's first epoch": first_epoch,
        f"{OURS}, one thread": lambda: from_loader(store, feature, streaming=True, read_threads=1),
        f"{OURS}, stored order": lambda: from_loader(store, feature, streaming=True, shuffle=False),
        "webdataset": samples,
        "Lhotse Shar": lambda: (
            cut.load_features() for cut in lhotse.CutSet.from_shar(in_dir=scratch / "shar")
        ),
    }


def random_readers(store: featshard.Store, feature: str, scratch: Path) -> dict[str, Reader]:
    """Each peer is called at its lowest level, with its key in hand and its file open."""
    ids = [item["id"] for item in store]
    random.Random(0).shuffle(ids)
    names = {item_id: f"{checksum(item_id.encode()):016x}" for item_id in ids}  # any id is safe as a path
    originals = {name: item_id for item_id, name in names.items()}
    interface = {"takes": ["id"], "provides": [feature]}
    files = CachedDynamicItem(
        scratch / "pt", func=lambda name: torch.tensor(store[originals[name]][feature]), **interface
    )
    hdf5 = CachedHDF5DynamicItem(
        scratch / "h5", func=lambda name: store[originals[name]][feature], **interface
    )
    keys = {}
    with NumpyFilesWriter(scratch / "npy") as to_files, NumpyHdf5Writer(scratch / "all.h5") as to_hdf5:
        for item in store:
            name = names[item["id"]]
            keys[item["id"]] = to_files.write(name, item[feature])
            to_hdf5.write(name, item[feature])
            files(name), hdf5(name)
    hdf5.change_file_mode("r")
    from_files, from_hdf5 = NumpyFilesReader(scratch / "npy"), NumpyHdf5Reader(scratch / "all.h5")

    places: dict[str, tuple[OpenFile, int, int]] = {}
    for tar in map(Tar, (store.path / feature).glob("*.tar")):
        places |= {entry.id: (tar, entry.offset, entry.size) for entry in tar.table().entries}

    def plain() -> Iterator[np.ndarray]:
        for file, offset, size in map(places.__getitem__, ids):
            yield np.frombuffer(file.read(offset, size), np.uint8)

    return {
        PLAIN: plain,
        OURS: lambda: (store[item_id][feature] for item_id in ids),
        f"{OURS}, shuffled batches": lambda: from_loader(store, feature),
        "Lhotse HDF5": lambda: (from_hdf5.read(names[item_id]) for item_id in ids),
        "Lhotse NumPy files": lambda: (from_files.read(keys[item_id]) for item_id in ids),
        "SpeechBrain .pt cache": lambda: (files(names[item_id]).numpy() for item_id in ids),
        "SpeechBrain HDF5 cache": lambda: (hdf5(names[item_id]) for item_id in ids),
    }


def padding(store: featshard.Store, feature: str, streaming: bool) -> float:
    used = padded = 0
    for batch in featshard.loader(store, feature, max_duration=BATCH_SECONDS, streaming=streaming):
        used += int(batch[f"{feature}_lengths"].sum())
        padded += batch[feature].shape[0] * batch[feature].shape[1]
    return 1 - used / padded


def main() -> None:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--only-streaming", action="store_true", help="leave out the random reads")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch, feature = Path(folder), arguments.feature
        store = open_store(arguments.path, scratch, arguments.items)
        expected = checksums(item[feature] for item in store)
        print(describe(store, feature))
        shuffled, streamed = padding(store, feature, False), padding(store, feature, True)
        print(f"padding at {BATCH_SECONDS} s a batch: {shuffled:.1%} random, {streamed:.1%} streaming")
        readers = streaming_readers(store, feature, scratch)
        os.sync()  # so that no reader shares the cores with the writing of the copies
        seconds = compare("streaming", readers, expected, arguments.rounds)
        print_ratio(seconds, best_peer(seconds))
        print_ratio(seconds, PLAIN)
        if not arguments.only_streaming:
            readers = random_readers(store, feature, scratch)
            os.sync()
            seconds = compare("random reads by id", readers, expected, arguments.rounds)
            print_ratio(seconds, best_peer(seconds))


if __name__ == "__main__":
    main()
