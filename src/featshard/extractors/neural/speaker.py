"""One speaker vector for each item, from transformers' x-vector models."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from featshard.errors import FeatshardError
from featshard.extractors.base import Context, Extractor, ModelSettings
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.network import OVERFLOWED
from featshard.extractors.records import MODEL, Input, Output

_MAX_WHOLE_SECONDS = 120  # attention over more takes over 10 GB in a large WavLM
_FBANK_WINDOW, _FBANK_HOP = 400, 160  # of w2v-BERT, which stacks two frames
log = logging.getLogger("featshard")


class SpeakerSettings(ModelSettings, frozen=True, kw_only=True):
    window_seconds: Annotated[float, Meta(ge=2, le=1e5)] | None = None


class Speaker(Extractor):
    """Items run one by one: padding would reach the model's norms, and the pooled mean and deviation."""

    Settings = SpeakerSettings
    resources = MODEL

    def __init__(self, settings: SpeakerSettings, context: Context) -> None:
        self._settings, self._checkpoint = settings, (checkpoint := Checkpoint(context.model))
        classes = checkpoint.config.get("architectures") or []
        if not any(str(name).endswith("ForXVector") for name in classes):
            raise FeatshardError(
                f"{settings.model} is no x-vector model (its class is {', '.join(classes) or 'not stated'}). "
                "Name one such as microsoft/wavlm-base-plus-sv, or use `ssl` for hidden states."
            )
        if not checkpoint.preprocessor:
            self.warnings = ["the model has no preprocessor_config.json, so its input is normalised"]
        self._rate = checkpoint.preprocessor.get("sampling_rate", 16_000)
        self.input = Input(
            sample_rate=self._rate,
            min_samples=_fewest_samples(checkpoint),
            max_seconds=None if settings.window_seconds else _MAX_WHOLE_SECONDS,
            too_long="set `window_seconds` on the feature, or cut the item into segments",
        )
        self.output = Output(frame_shape=(checkpoint["xvector_output_dim"],), framed=False)

    def load(self, device: str, threads: int) -> None:
        from featshard.extractors.neural import loading, runtime

        runtime.configured_torch(threads)
        self._model = runtime.place(self._load_model(), runtime.device_of(device), self._settings.precision)
        self._front_end = (
            loading.load_feature_extractor(self._checkpoint.folder)
            if self._checkpoint.preprocessor
            else loading.import_transformers().Wav2Vec2FeatureExtractor()
        )

    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        from featshard.extractors.neural import runtime

        window = (self._settings.window_seconds or math.inf) * self._rate
        with runtime.computing(self._model.device, self._settings.precision):
            means = []
            for wave in waves:
                parts = np.array_split(wave, max(1, math.ceil(len(wave) / window)))
                means.append(sum(map(self._vector, parts)) / len(parts))
            return list(runtime.to_numpy(runtime.torch.stack(means)))

    def _vector(self, wave: np.ndarray) -> Any:
        inputs = self._front_end(wave, sampling_rate=self._rate, return_tensors="pt")
        if "input_values" in inputs:
            inputs.pop("attention_mask", None)  # all ones, and slower
        vector = _embedding(self._model, inputs)
        if self._settings.precision == "float16" and not vector.isfinite().all():
            return _embedding(self._wider, inputs)
        return vector

    @cached_property
    def _wider(self) -> Any:
        log.warning(OVERFLOWED, self._settings.model)
        return self._load_model().to(self._model.device)

    def _load_model(self) -> Any:
        from featshard.extractors.neural import loading

        unused = ("masked_spec_embed", "objective", "classifier")
        return loading.load_model(self._checkpoint.folder, unused, "AutoModelForAudioXVector")


def _embedding(model: Any, inputs: Any) -> Any:
    given = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()
    }
    return model(**given).embeddings[0].float()


def _fewest_samples(checkpoint: Checkpoint) -> int:
    """The pooled deviation needs two frames after the TDNN."""
    layers = zip(checkpoint["tdnn_kernel"], checkpoint["tdnn_dilation"], strict=True)
    count = 2 + sum((kernel - 1) * dilation for kernel, dilation in layers)
    if checkpoint.config.get("add_adapter"):
        count *= checkpoint["adapter_stride"] ** checkpoint["num_adapter_layers"]
    if checkpoint.model_type == "wav2vec2-bert":
        return int(_FBANK_WINDOW + (2 * count - 1) * _FBANK_HOP)
    for kernel, stride in zip(checkpoint["conv_kernel"][::-1], checkpoint["conv_stride"][::-1], strict=True):
        count = (count - 1) * stride + kernel
    return int(count)
