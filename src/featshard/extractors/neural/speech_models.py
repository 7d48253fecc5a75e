"""The families of speech encoders: their frame geometry, their input, and the code that runs them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from featshard.errors import FeatshardError
from featshard.extractors.base import Context
from featshard.extractors.neural.checkpoint import Checkpoint, adapter_files
from featshard.extractors.neural.layers import Layers, choose
from featshard.extractors.neural.network import Model, Network, speech_sample
from featshard.extractors.neural.windows import MAX_WHOLE_SECONDS, MEMORY_BUDGET
from featshard.extractors.records import Clock
from featshard.extractors.spectral import whisper_mel
from featshard.extractors.spectral.kaldi import Fbank, FbankSettings

if TYPE_CHECKING:
    from featshard.extractors.neural.ops.plain import Plain


class Family(Network):
    hop: int
    field: int  # the samples that one frame needs
    width: int
    clock: Clock
    max_seconds = MAX_WHOLE_SECONDS
    cpu_batch_seconds = 30.0
    pads_itself = False
    min_samples = 1  # beside what one frame needs
    longest: int | None = None  # samples, of a model whose output does not lie in time
    code: str | None = None  # a digest of the model's own, if that runs

    def __init__(self, checkpoint: Checkpoint, normalize: bool, adapter: str | None) -> None:
        self.checkpoint, self._normalize, self._adapter = checkpoint, normalize, adapter
        self.variant = [normalize, adapter]
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def choose_layers(self, setting: Layers) -> list[int]:
        return choose(setting, self.depth)

    def num_frames(self, size: int) -> int:
        return self.clock.frames(size) or 0

    def test_batch(self) -> list[np.ndarray]:
        """A quiet item off the grid of frames, with an offset, lies before a loud one."""
        speech = speech_sample()
        return [np.resize(speech[9000:], 4 * self.field + 4037) / 4 + np.float32(0.01), speech]

    def adapter_file(self) -> Path | None:
        if self._adapter is None:
            return None
        folder = self.checkpoint.folder
        for name in adapter_files(self._adapter):
            if (folder / name).exists():
                return folder / name
        raise FeatshardError(f"{folder} has no {adapter_files(self._adapter)[0]}. Correct `adapter`.")


class Wav2Vec2(Family):
    """Also XLS-R, MMS, HuBERT and WavLM."""

    cpu_batch_seconds = 60.0

    def __init__(self, checkpoint: Checkpoint, normalize: bool | None, adapter: str | None) -> None:
        given = checkpoint.preprocessor
        stated = bool(given and given.get("do_normalize", True))
        super().__init__(checkpoint, stated if normalize is None else normalize, adapter)
        self.rate = given.get("sampling_rate", 16_000)
        self.depth, self.width = checkpoint["num_hidden_layers"], checkpoint["hidden_size"]
        self.hop, self.field = 1, 1
        for kernel, stride in zip(checkpoint["conv_kernel"], checkpoint["conv_stride"], strict=True):
            self.field += (kernel - 1) * self.hop
            self.hop *= stride
        self.clock = Clock(self.rate, self.hop, self.hop - self.field)
        if normalize is None and not given:
            self.warnings.append(
                "the model has no preprocessor_config.json, so input is not normalised; set `normalize`"
            )

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        from featshard.extractors.neural.models import wav2vec2, wavlm

        kind = wavlm.WavLM if self.checkpoint.model_type == "wavlm" else wav2vec2.Wav2Vec2
        return kind(self.checkpoint, ops, layers, self.field, self._normalize, self.adapter_file())

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock

        return stock.wav2vec2(self.checkpoint.folder, device, layers, self._normalize, self.adapter_file())


class W2vBert(Family):
    hop, field = 320, 560
    clock = Clock(16_000, hop, -80)  # a last, odd filterbank frame gives a frame too

    def __init__(self, checkpoint: Checkpoint, normalize: bool | None, adapter: str | None) -> None:
        super().__init__(checkpoint, normalize is not False, adapter)
        self.depth, self.width = checkpoint["num_hidden_layers"], checkpoint["hidden_size"]
        if checkpoint.preprocessor.get("stride", 2) != 2:
            raise FeatshardError(f"{checkpoint.folder} stacks filterbank frames in other than pairs.")
        self._bins, heads = checkpoint["feature_projection_input_dim"] // 2, checkpoint["num_attention_heads"]
        # The stock model's attention holds a position vector and some scores for each pair of frames.
        self.max_seconds = (
            math.sqrt(MEMORY_BUDGET / 4 / (self.width // heads + 3 * heads)) * self.hop / self.rate
        )

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        from featshard.extractors.neural.models import w2v_bert

        fbank = Fbank(FbankSettings(bins=self._bins, scale=2**15, snip_edges=True, high_freq=0), Context())
        return w2v_bert.W2vBert(self.checkpoint, ops, layers, fbank, self._normalize)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock

        return stock.w2v_bert(self.checkpoint.folder, device, layers, self._normalize, self._bins)


class Whisper(Family):
    hop, field = 2 * whisper_mel.HOP, 2 * whisper_mel.HOP
    clock = Clock(16_000, hop, hop - 1)
    max_seconds = math.inf
    pads_itself = True

    def __init__(self, checkpoint: Checkpoint, normalize: bool | None, adapter: str | None) -> None:
        super().__init__(checkpoint, bool(normalize), adapter)
        self.depth, self.width = checkpoint["encoder_layers"], checkpoint["d_model"]

    def test_batch(self) -> list[np.ndarray]:
        return [speech_sample()]  # each item costs 30 seconds

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        from featshard.extractors.neural.models import whisper

        return whisper.Whisper(self.checkpoint, ops, layers, self._normalize)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock

        return stock.whisper(self.checkpoint.folder, device, layers, self._normalize, self.hop)


_FAMILIES: dict[str, type[Wav2Vec2 | W2vBert | Whisper]] = {
    "wav2vec2": Wav2Vec2,
    "hubert": Wav2Vec2,
    "wavlm": Wav2Vec2,
    "wav2vec2-bert": W2vBert,
    "whisper": Whisper,
}


def is_native(checkpoint: Checkpoint) -> bool:
    """A subsampling adapter at the end changes the frame rate."""
    return checkpoint.model_type in _FAMILIES and not checkpoint.config.get("add_adapter")


def family_of(checkpoint: Checkpoint, name: str, normalize: bool | None, adapter: str | None) -> Family:
    config = checkpoint.config
    if adapter and not config.get("adapter_attn_dim"):
        raise FeatshardError(f"{name} has no layers for language adapters. Remove `adapter`.")
    family = _FAMILIES[checkpoint.model_type](checkpoint, normalize, adapter)
    if config.get("adapter_attn_dim") and not adapter:
        family.warnings.append(
            "the model has an adapter for each language, and the one saved in its weights is used; "
            "choose one as in `adapter: fra`"
        )
    return family
