"""Vectors of a BERT-like model for the transcript: one per token, or one pooled."""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import structs

from featshard.errors import FeatshardError, ItemError
from featshard.extractors.base import Context, Example, ModelSettings
from featshard.extractors.neural import layers
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.layers import Layers
from featshard.extractors.neural.network import Model, Network
from featshard.extractors.neural.pretrained import Pretrained, gpu_batch_seconds, pooled
from featshard.extractors.records import MODEL, Input, Output

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.ops.plain import Plain
    from featshard.extractors.neural.packing import Packing

_TOKENS_PER_SECOND = 3  # of speech, roughly: it lets `batch_seconds` bound text too
_NATIVE = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")
_TEST_TEXTS = (
    "Good morning.",
    "The ferry left the harbour at five, before the fog had lifted from the water.",
)


class TextSettings(ModelSettings, frozen=True, kw_only=True):
    needs_tokenizer = True

    layers: Layers = None
    pooling: Literal["none", "cls", "mean"] = "none"
    truncate: bool = False


class TextEncoder(Network):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.is_native = self.has_kernels = checkpoint.model_type in _NATIVE
        self.depth, self.width = checkpoint["num_hidden_layers"], checkpoint["hidden_size"]
        self.test_tokens: list[list[int]] = []

    def num_frames(self, size: int) -> int:
        return size

    def test_batch(self) -> list[list[int]]:
        return self.test_tokens

    def full_batch(self, seconds: float) -> list[list[int]]:
        tokens = self.test_tokens[-1]
        return [tokens] * max(1, round(seconds * _TOKENS_PER_SECOND / len(tokens)))

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import stock
        from featshard.extractors.neural.models.bert import Bert

        if self.is_native:
            return Bert(self.checkpoint, ops, layers, self.depth)
        return stock.Text(self.checkpoint.folder, ops.device, ops.dtype, layers, batched=True)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural import runtime, stock

        return stock.Text(self.checkpoint.folder, device, runtime.dtype_of("float32"), layers, batched=False)


class Text(Pretrained):
    Settings = TextSettings
    input = Input(text=True)

    def __init__(self, settings: TextSettings, context: Context) -> None:
        self._settings, checkpoint = settings, Checkpoint(context.model)
        is_usual = "hidden_size" in checkpoint.config  # then transformers need not be imported to tell
        has_decoder = (checkpoint.config if is_usual else checkpoint).get("is_encoder_decoder")
        if has_decoder or checkpoint.preprocessor.get("sampling_rate") or "conv_stride" in checkpoint.config:
            raise FeatshardError(
                f"{settings.model} is of type {checkpoint.model_type}; `text` takes a text encoder."
            )
        self._encoder = encoder = TextEncoder(checkpoint)
        super().__init__(settings, context, encoder, layers.choose(settings.layers, encoder.depth))
        frame = layers.frame_shape(self.layers, encoder.width)
        self.output = Output(frame_shape=frame, framed=settings.pooling == "none", frames_per_character=0.24)
        self.resources = structs.replace(
            MODEL,
            pads=not encoder.is_native,
            cpu_batch_seconds=200.0,
            gpu_batch_seconds=gpu_batch_seconds(_TOKENS_PER_SECOND * math.prod(frame), 10_000),
            batches_per_window=32,
            cpu_speed=200.0,
        )
        self.shares = structs.replace(settings, layers=None, pooling="none")
        self._tokenizing = threading.Lock()

    def load(self, device: str, threads: int) -> None:
        from featshard.extractors.neural import loading

        checkpoint = self._encoder.checkpoint
        self._tokenizer = loading.load_tokenizer(checkpoint.folder)
        positions = checkpoint.get("max_position_embeddings", -1)
        positions = positions if positions > 0 else 1 << 30
        self._encoder.test_tokens = [
            self._tokenizer(text)["input_ids"][: positions // 2] for text in _TEST_TEXTS
        ]
        super().load(device, threads)
        model: Any = self.runner.model
        self._limit = min(self._tokenizer.model_max_length, positions - model.first_position)

    def prepare(self, example: Example) -> list[int]:
        text, warnings = example.text, example.warnings
        with self._tokenizing:  # a tokenizer keeps its truncation as state
            tokens: list[int] = self._tokenizer(text, verbose=False)["input_ids"]
            if len(tokens) > self._limit:
                problem = f"its transcript has {len(tokens)} tokens, and the model takes {self._limit}"
                if not self._settings.truncate:
                    raise ItemError(f"{problem}; cut the item, or set `truncate: true` on the feature")
                warnings.append(f"{problem}, so it was truncated")
                tokens = self._tokenizer(text, truncation=True, max_length=self._limit)["input_ids"]
        if not text.strip():
            warnings.append("it has no transcript, so its text features are those of empty text")
        if not tokens:
            raise ItemError("its transcript gives no tokens")
        return tokens

    def seconds(self, tokens: Any) -> float:
        return len(tokens) / _TOKENS_PER_SECOND

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        return pooled(self.stacked(states), packing, self._settings.pooling)
