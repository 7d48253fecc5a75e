"""Tokens of neural audio codecs. We have code of our own for EnCodec, DAC and Mimi."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Context, Wait
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.defaults import DEFAULTS, NATIVE_CODECS
from featshard.extractors.neural.generic.network import GENERIC, NO_RULE, Generic, run_probe
from featshard.extractors.neural.generic.record import Request
from featshard.extractors.neural.network import Model, Network, speech_sample, token_error, token_tolerance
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

    @property
    def request(self) -> Request:
        return Request("tokens", None, self.trust_remote_code)


class CodecNetwork(Network):
    """Its layers are the codebooks, and each gives its tokens as one column."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, kind = checkpoint, checkpoint.model_type
        strides = checkpoint["downsampling_ratios" if kind == "dac" else "upsampling_ratios"]
        self.rate, self.hop = checkpoint["sampling_rate"], math.prod(strides) * (2 if kind == "mimi" else 1)
        self.has_kernels = kind == "dac"
        self.channels = checkpoint["encoder_hidden_size" if kind == "dac" else "num_filters"]
        self.clock, self.codebook_size = Clock(self.rate, self.hop, self.hop - 1), checkpoint["codebook_size"]
        self.min_samples = self.hop
        self.max_seconds = MEMORY_BUDGET / (4 * self.channels * self.rate * _LIVE_ACTIVATIONS)
        if kind == "encodec":
            counts = [_within(one, self.clock, self.codebook_size) for one in checkpoint["target_bandwidths"]]
            self.usual, self.depth = max(1, counts[0]), counts[-1]
        else:
            self.usual = self.depth = checkpoint["n_codebooks" if kind == "dac" else "num_quantizers"]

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
        from featshard.extractors.neural import loading
        from featshard.extractors.neural.models.codecs import CodecEncoder

        model = loading.load_model(self.checkpoint.folder, unused=("decoder",))
        return CodecEncoder(model, ops, layers, self.hop, _MOST_VALUES // self.channels)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock

        return stock.codec(self.checkpoint.folder, device, layers, self.hop)

    def error(self, found: np.ndarray, expected: np.ndarray) -> float:
        return token_error(found, expected)

    def tolerance(self, precision: str, layer: int) -> float:
        return token_tolerance(precision, layer)


class Codec(Pretrained):
    Settings = CodecSettings
    resources = structs.replace(MODEL, cpu_batch_seconds=10.0)  # activations at the sample rate are large

    def __init__(self, settings: CodecSettings, context: Context) -> None:
        checkpoint = Checkpoint(context.model)
        kind, config = checkpoint.model_type, checkpoint.config
        if kind in DEFAULTS and kind not in NATIVE_CODECS:
            raise FeatshardError(f"{settings.model} is of type {kind}, which gives no tokens. Name a codec.")
        has_scales = kind in NATIVE_CODECS and (config.get("chunk_length_s") or config.get("normalize"))
        if has_scales or config.get("audio_channels", 1) != 1:
            raise FeatshardError(
                f"{settings.model} works on stereo, or in chunks with scales, as EnCodec at 48 kHz does. "
                "Its tokens alone would not describe the audio. Use a mono model, such as EnCodec at 24 kHz."
            )
        network: CodecNetwork | Generic
        if kind in NATIVE_CODECS and not (settings.trust_remote_code and "auto_map" in config):
            network = CodecNetwork(checkpoint)
            usual, size, field = network.usual, network.codebook_size, network.hop
        else:
            network = Generic(checkpoint, settings.model, settings.request, context)
            usual, size, field = network.depth, network.probe.codebook_size, network.field
            self.notes, self.fingerprint = network.notes, network.code
            self.resources = structs.replace(GENERIC, cpu_batch_seconds=10.0)
        clock, count = network.clock, settings.codebooks or usual
        if clock.offset is None and settings.window_seconds:
            raise FeatshardError(f"{settings.model} {NO_RULE}. Remove `window_seconds`.")
        if settings.bandwidth:
            if not size:
                raise FeatshardError(f"{settings.model} states no size of its codebooks. Use `codebooks`.")
            count = _within(settings.bandwidth, clock, size)
        if not 1 <= count <= network.depth:
            each = f" of {_kilobits(clock, size):.3g} kbit/s each" if size else ""
            raise FeatshardError(
                f"{settings.model} has 1 to {network.depth} codebooks{each}, "
                f"not {count}. Correct `codebooks` or `bandwidth`."
            )
        super().__init__(settings, context, network, list(range(count)))
        self._windows = Windows(settings, network.rate, network.hop, field, network.num_frames)
        self.input = self._windows.input(network.min_samples, network.max_seconds)
        self.output = Output(frame_shape=(count,), clock=clock, dtypes=TOKEN_DTYPES)
        self.shares = structs.replace(settings, codebooks=None, bandwidth=None)

    @classmethod
    def probe(cls, settings: CodecSettings, model: Path, threads: int) -> dict[str, Any]:
        return run_probe(settings.model, settings.request, model, threads)

    def _start(self, waves: Sequence[np.ndarray]) -> Wait:
        return self._windows.start(self.runner.start, waves, self.runner.device.type != "cpu")

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        return self.stacked(states).flatten(1).int(), packing


def _kilobits(clock: Clock, codebook_size: int) -> float:
    """Return what one codebook takes, a second."""
    return clock.sample_rate / clock.hop * math.log2(codebook_size) / 1000


def _within(bandwidth: float, clock: Clock, codebook_size: int) -> int:
    return int(bandwidth / _kilobits(clock, codebook_size) + 1e-6)
