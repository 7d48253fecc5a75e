"""Hidden states of self-supervised speech models."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from featshard.errors import FeatshardError
from featshard.extractors.base import Extractor, ModelSettings
from featshard.extractors.checkpoint import Checkpoint

MODEL_TYPES = ("wav2vec2", "hubert", "wavlm")


class SslSettings(ModelSettings, frozen=True, kw_only=True):
    layers: int | list[int] | Literal["all"] | None = None
    normalize: bool | None = None  # None: as the checkpoint says


class Ssl(Extractor):
    Settings = SslSettings
    prefers_gpu = True

    def __init__(self, settings: SslSettings, model: Path | None) -> None:
        self._settings = settings
        self._checkpoint = checkpoint = Checkpoint(model)
        if checkpoint.model_type not in MODEL_TYPES:
            raise FeatshardError(
                f"{settings.model} is of type {checkpoint.model_type}; `ssl` takes {', '.join(MODEL_TYPES)}."
            )
        if checkpoint.config.get("add_adapter"):
            raise FeatshardError(f"{settings.model} ends in an adapter, which `ssl` does not support.")
        self._layers = _choose_layers(settings.layers, checkpoint["num_hidden_layers"])
        self.sample_rate = checkpoint.preprocessor.get("sampling_rate", 16_000)
        self.hop = self._hop = math.prod(checkpoint["conv_stride"])
        for kernel, stride in reversed(
            list(zip(checkpoint["conv_kernel"], checkpoint["conv_stride"], strict=True))
        ):
            self.min_samples = (self.min_samples - 1) * stride + kernel
        several = (len(self._layers),) if len(self._layers) > 1 else ()
        self.shape = (None, *several, checkpoint["hidden_size"])
        self._normalize = settings.normalize
        if self._normalize is None:
            self._normalize = bool(checkpoint.preprocessor) and checkpoint.preprocessor.get(
                "do_normalize", True
            )
            if not checkpoint.preprocessor:
                self.warnings = [
                    "the model has no preprocessor_config.json, so input is not normalised; set `normalize`"
                ]

    def load(self, device: str, threads: int) -> None:
        from featshard.extractors import runtime, wav2vec2

        runtime.configured_torch(threads)
        model = runtime.load_model(self._checkpoint.folder, device, unused=("masked_spec_embed",))
        self.encoder = wav2vec2.encoder_for(model, self._layers, self._settings.precision, self.min_samples)

    def num_frames(self, num_samples: int) -> int:
        return max(0, (num_samples - self.min_samples) // self._hop + 1)

    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._normalize:
            waves = [(wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) for wave in waves]
        states = self.encoder(waves).float().cpu().numpy()  # (all frames, layers, dim)
        ends = np.cumsum([self.num_frames(len(wave)) for wave in waves])
        return np.split(states if len(self._layers) > 1 else states[:, 0], ends[:-1])


def _choose_layers(layers: int | list[int] | str | None, depth: int) -> list[int]:
    """Return places in transformers' `hidden_states`. The last one is also `last_hidden_state`."""
    if layers is None:
        return [depth]
    if isinstance(layers, str):
        return list(range(depth + 1))
    chosen = [layers] if isinstance(layers, int) else layers
    if not chosen or not all(-depth - 1 <= layer <= depth for layer in chosen):
        raise FeatshardError(f"`layers` is {layers}, but the model has layers 0 to {depth}.")
    return [layer % (depth + 1) for layer in chosen]
