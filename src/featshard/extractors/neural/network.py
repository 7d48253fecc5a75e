"""A pretrained model with two implementations: ours, and the stock one in transformers."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from featshard.extractors.neural.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.ops.plain import Plain

# Inputs in; for each of the layers that it was made for, (the frames of all inputs, width) out.
Model = Callable[[Sequence[Any]], list["Tensor"]]


class States(list["Tensor"]):
    """What a model returns that must also say how many frames each input gave."""

    counts: list[int] | None = None


# Relative L2. Each is several times what rounding gives on real weights, and far under what a fault gives.
TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 0.2}
PINNED_BYTES = 2**28  # the most that a batch's arrays may take of the host's pinned memory
OVERFLOWED = "%s overflowed float16 on some items, which were computed again in float32."


class Identity(NamedTuple):
    name: str
    revision: str
    state_folder: Path | None  # where verdicts and kernels are kept


class Network:
    """It holds no weights, and is sent to the process that runs the stock model."""

    checkpoint: Checkpoint
    depth: int
    rate = 16_000
    is_native = True  # False: `load` runs transformers' modules too, and only adds batches and precisions
    has_kernels = True  # whether the Triton backend differs from the plain one
    variant: Any = None  # the settings that change its values

    def all_layers(self) -> list[int]:
        return list(range(self.depth + 2))

    def num_frames(self, size: int) -> int:
        """Return the frames that an input of this length gives."""
        raise NotImplementedError

    def test_batch(self) -> list[Any]:
        """Return a small batch that would show a fault."""
        raise NotImplementedError

    def full_batch(self, seconds: float) -> list[Any]:
        """Return a batch like a corpus's, to time the backends on."""
        lengths = np.linspace(10, 5, max(1, round(seconds / 7.5)))
        return [np.resize(speech_sample(), int(length * self.rate)) for length in lengths]

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        """Load our implementation, or raise Unsupported."""
        raise NotImplementedError

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        """Load the stock model, which runs in float32 on one item at a time."""
        raise NotImplementedError

    def error(self, found: np.ndarray, expected: np.ndarray) -> float:
        return relative_error(found, expected)

    def tolerance(self, precision: str, layer: int) -> float:
        return TOLERANCES[precision]


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


def token_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the share of tokens that differ."""
    return float((found != expected).mean()) if np.isfinite(found).all() else math.inf


def token_tolerance(precision: str, codebook: int) -> float:
    """Near ties fall either way. Each later codebook codes a smaller rest, which rounding soon swamps."""
    if precision == "float32":
        return 0.03
    return 1.0 if codebook else 0.5


@functools.cache
def _speech() -> np.ndarray:
    import soundfile

    samples: np.ndarray = soundfile.read(Path(__file__).with_name("speech.flac"), dtype="float32")[0]
    return samples


def speech_sample() -> np.ndarray:
    """Return two seconds of the example corpus. Noise would not give the keys that speech gives."""
    return _speech().copy()
