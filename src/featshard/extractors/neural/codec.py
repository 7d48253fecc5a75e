"""Tokens of neural audio codecs: EnCodec, DAC and Mimi."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Context, Wait
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.network import Model, Network, speech_sample, token_tolerance
from featshard.extractors.neural.pretrained import Pretrained
from featshard.extractors.neural.windows import MEMORY_BUDGET, Windows, WindowSettings
from featshard.extractors.records import MODEL, TOKEN_DTYPES, Clock, Output

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.ops.plain import Plain
    from featshard.extractors.neural.packing import Packing

_LIVE_ACTIVATIONS = 6  # copies of the first layer's output that an encoder holds at once
_MOST_VALUES = 2**30  # in one activation: some of cuDNN's kernels count in 32 bits


class CodecSettings(WindowSettings, frozen=True, kw_only=True):
    codebooks: Annotated[int, Meta(ge=1)] | None = None
    bandwidth: Annotated[float, Meta(gt=0, le=1e6)] | None = None  # kbit/s

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.codebooks and self.bandwidth:
            raise ValueError("give `codebooks` or `bandwidth`, not both")


class CodecNetwork(Network):
    """Its layers are the codebooks, and each gives its tokens as one column."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, kind = checkpoint, checkpoint.model_type
        strides = checkpoint["downsampling_ratios" if kind == "dac" else "upsampling_ratios"]
        self.rate, self.hop = checkpoint["sampling_rate"], math.prod(strides) * (2 if kind == "mimi" else 1)
        self.has_kernels = kind == "dac"
        self.channels = checkpoint["encoder_hidden_size" if kind == "dac" else "num_filters"]
        self.kilobits = self.rate / self.hop * math.log2(checkpoint["codebook_size"]) / 1000  # of a codebook
        if kind == "encodec":
            bandwidths = checkpoint["target_bandwidths"]
            self.usual, self.depth = max(1, self.within(bandwidths[0])), self.within(bandwidths[-1])
        else:
            self.usual = self.depth = checkpoint["n_codebooks" if kind == "dac" else "num_quantizers"]

    def within(self, kilobits: float) -> int:
        return int(kilobits / self.kilobits + 1e-6)

    def all_layers(self) -> list[int]:
        return list(range(self.depth))

    def num_frames(self, size: int) -> int:
        return -(-size // self.hop)

    def test_batch(self) -> list[np.ndarray]:
        """Neither item ends on a frame, and the second reaches past the window of Mimi's attention."""
        frames = max(100, 25 + (self.checkpoint.config.get("sliding_window") or 0) // 2)
        speech = speech_sample()
        return [np.resize(speech[9000:], 17 * self.hop + 1), np.resize(speech, frames * self.hop - 7)]

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import runtime
        from featshard.extractors.neural.models.codecs import CodecEncoder

        model = runtime.load_model(self.checkpoint.folder, unused=("decoder",))
        return CodecEncoder(model, ops, layers, self.hop, _MOST_VALUES // self.channels)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock

        return stock.codec(self.checkpoint.folder, device, layers, self.hop)

    def error(self, found: np.ndarray, expected: np.ndarray) -> float:
        """Return the share of tokens that differ."""
        return float((found != expected).mean()) if np.isfinite(found).all() else math.inf

    def tolerance(self, precision: str, layer: int) -> float:
        return token_tolerance(precision, layer)


class Codec(Pretrained):
    Settings = CodecSettings
    resources = structs.replace(MODEL, cpu_batch_seconds=10.0)  # activations at the sample rate are large

    def __init__(self, settings: CodecSettings, context: Context) -> None:
        checkpoint = Checkpoint(context.model)
        kind, config = checkpoint.model_type, checkpoint.config
        if kind not in ("encodec", "dac", "mimi"):
            raise FeatshardError(f"{settings.model} is of type {kind}; `codec` takes encodec, dac and mimi.")
        if config.get("chunk_length_s") or config.get("normalize") or config.get("audio_channels", 1) != 1:
            raise FeatshardError(
                f"{settings.model} works on stereo, or in chunks with scales, as EnCodec at 48 kHz does. "
                "Its tokens alone would not describe the audio. Use a mono model, such as EnCodec at 24 kHz."
            )
        network = CodecNetwork(checkpoint)
        count = (
            network.within(settings.bandwidth) if settings.bandwidth else settings.codebooks or network.usual
        )
        if not 1 <= count <= network.depth:
            raise FeatshardError(
                f"{settings.model} has 1 to {network.depth} codebooks of {network.kilobits:.3g} kbit/s each, "
                f"not {count}. Correct `codebooks` or `bandwidth`."
            )
        super().__init__(settings, context, network, list(range(count)))
        rate, hop = network.rate, network.hop
        self._windows = Windows(settings, rate, hop, hop, network.num_frames)
        self.input = self._windows.input(
            hop, MEMORY_BUDGET / (4 * network.channels * rate * _LIVE_ACTIVATIONS)
        )
        self.output = Output(frame_shape=(count,), clock=Clock(rate, hop, hop - 1), dtypes=TOKEN_DTYPES)
        self.shares = structs.replace(settings, codebooks=None, bandwidth=None)

    def _start(self, waves: Sequence[np.ndarray]) -> Wait:
        return self._windows.start(self.runner.start, waves, self.runner.device.type != "cpu")

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        return self.stacked(states).flatten(1).int(), packing
