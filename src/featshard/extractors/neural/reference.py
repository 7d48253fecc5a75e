"""Gives the stock model's values for a network's test batch: in float32, on CPU, through the public call."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from featshard.extractors.neural import runtime
from featshard.extractors.neural.network import Network


def stock_values(network: Network) -> list[np.ndarray]:
    with runtime.computing("cpu"), runtime.torch.random.fork_rng(devices=[]):  # they draw for LayerDrop
        states = network.load_stock("cpu", network.all_layers())(network.test_batch())
    return [runtime.to_numpy(state) for state in states]


class ReferenceProcess:
    """Importing transformers takes as long as compiling the kernels, so a GPU job has both done at once."""

    def __init__(self, network: Network) -> None:
        self._network, self._folder = network, TemporaryDirectory(prefix="featshard-reference-")
        Path(self._folder.name, "network").write_bytes(pickle.dumps(network))
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, self._folder.name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def values(self) -> list[np.ndarray]:
        if self._process.wait():
            return stock_values(self._network)  # to raise its error here
        with np.load(Path(self._folder.name, "values.npz")) as arrays:
            return list(arrays.values())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


if __name__ == "__main__":
    folder = Path(sys.argv[1])  # the job's own, which no other user can write to
    np.savez(folder / "values.npz", *stock_values(pickle.loads((folder / "network").read_bytes())))
