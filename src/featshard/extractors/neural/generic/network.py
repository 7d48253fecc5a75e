"""A probed model as a `Network`, so that `ssl` and `codec` treat it like those that we have code for."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from featshard.errors import FeatshardError
from featshard.extractors.base import Context, NeedsProbe
from featshard.extractors.neural import layers as layer_setting
from featshard.extractors.neural import loading
from featshard.extractors.neural.checkpoint import Checkpoint, Unsupported
from featshard.extractors.neural.generic import record
from featshard.extractors.neural.generic.record import Probe, Request
from featshard.extractors.neural.network import Model, States, speech_sample, token_error, token_tolerance
from featshard.extractors.neural.speech_models import Family
from featshard.extractors.records import MODEL
from featshard.util.files import digest, file_digest

if TYPE_CHECKING:
    from featshard.extractors.neural.ops.plain import Plain

GENERIC = msgspec.structs.replace(MODEL, batches_per_window=16, start_seconds=25.0, gpu_speed=500.0)
NO_RULE = "gives a number of frames that does not follow exactly from the audio's length"
_MOST_FRAMES = 7000  # the scores of attention over more would pass the budget for an item's activations
_CODEC_FRAME_RATE = 50  # of the speech encoder that many codecs hold
_BATCHING = {
    "padded": "in padded batches, which change none of its values",
    "equal": "items together only if their lengths are equal, since padding could change its values",
    "alone": "one item at a time, since a batch could change its values",
}
log = logging.getLogger("featshard")


def run_probe(name: str, request: Request, folder: Path, threads: int) -> dict[str, Any]:
    from featshard.extractors.neural import runtime  # it explains a missing torch
    from featshard.extractors.neural.generic.probe import probe

    runtime.configured_torch(threads)
    found = probe(folder, name, request)
    log.info("%s runs %s", name, _BATCHING[found.batching])
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(found))
    return values


class Generic(Family):
    is_native = has_kernels = False

    def __init__(self, checkpoint: Checkpoint, name: str, request: Request, context: Context) -> None:
        super().__init__(checkpoint, bool(request.normalize), None)
        folder, self._request, self._name = checkpoint.folder, request, name
        if "auto_map" in checkpoint.config and not request.own_code:
            loading.load_config(folder)  # refuses a model that transformers has no class for
        if not checkpoint.preprocessor:
            raise FeatshardError(
                f"{name} is of type {checkpoint.model_type}, and has no preprocessor_config.json that says "
                f"how it takes audio. Save its feature extractor beside it. {record.OWN_CLASS}"
            )
        self.code = _code_digest(folder) if request.own_code and context.model_is_local else None
        self.variant = [request, self.code]
        if context.probed is None:
            raise NeedsProbe(digest(record.VERSION, context.model_revision, self.variant))
        self.probe = probe = msgspec.convert(context.probed, Probe)
        self.rate, self.min_samples = probe.sample_rate, probe.min_samples
        self.depth = probe.frames[0].width if request.task == "tokens" else len(probe.frames) - 2
        self.notes = [f"{name} runs through transformers, {_BATCHING[probe.batching]}"]
        self._use(probe.frames[-1])

    def _use(self, frames: record.Frames) -> None:
        self.clock, self.width, self.hop = frames.clock(self.rate), frames.width, math.ceil(frames.hop)
        self.field = self.hop - min(frames.offset or 0, 0)
        self.pads_itself = (frames.offset or 0) > 0
        frame_rate = max(self.rate / frames.hop, _CODEC_FRAME_RATE * (self._request.task == "tokens"))
        self.max_seconds = math.inf if self.probe.window else _MOST_FRAMES / frame_rate
        self.longest = self.probe.longest

    def choose_layers(self, setting: layer_setting.Layers) -> list[int]:
        if setting is not None and self.depth < 0:
            raise FeatshardError(f"{self._name} gives only its last hidden state. Remove `layers`.")
        chosen, frames = super().choose_layers(setting), self.probe.frames
        if other := next((layer for layer in chosen if frames[layer] != frames[chosen[0]]), None):
            first, second = (
                f"layer {n} has {self.rate / frames[n].hop:.4g} frames a second of {frames[n].width} values"
                for n in (chosen[0], other)
            )
            raise FeatshardError(
                f"in {self._name}, {first}, and {second}. Give each kind a feature of its own."
            )
        self._use(frames[chosen[0]])
        return chosen

    def all_layers(self) -> list[int]:
        return list(range(self.depth if self._request.task == "tokens" else self.depth + 2))

    def test_batch(self) -> list[np.ndarray]:
        sizes = [2 * self.rate] if self.probe.window else [2 * self.rate, 2 * self.rate - 1999]
        sizes = [min(size, self.probe.longest or size) for size in sizes]
        return [np.resize(speech_sample()[9000 * n :], size) for n, size in enumerate(sizes)]

    def load(self, ops: "Plain", layers: Sequence[int]) -> Model:
        if self._request.task == "tokens" and ops.dtype.itemsize < 4:
            raise Unsupported("its own call would also search for the nearest code in 16 bits")
        return self._loaded(self.probe, ops.device, ops.dtype, layers)

    def load_stock(self, device: str, layers: Sequence[int]) -> Model:
        return self._loaded(msgspec.structs.replace(self.probe, batching="alone"), device, None, layers)

    def _loaded(self, probe: Probe, device: Any, dtype: Any, layers: Sequence[int]) -> Model:
        from featshard.extractors.neural.generic import driver
        from featshard.extractors.neural.generic.model import Batched

        folder, request = self.checkpoint.folder, self._request
        module = driver.module_of(driver.load(folder, request), probe.part).to(device, dtype)
        call = driver.Driver(module, driver.feature_extractor(folder, request), request, probe.masks)
        if request.task != "tokens":
            return Batched(call, probe, layers)
        model = Batched(call, probe, [0])

        def by_codebook(waves: Sequence[np.ndarray]) -> States:
            tokens = model(waves)
            columns = States(tokens[0][:, number, None].float() for number in layers)
            columns.counts = tokens.counts
            return columns

        return by_codebook

    def error(self, found: np.ndarray, expected: np.ndarray) -> float:
        return (token_error if self._request.task == "tokens" else super().error)(found, expected)

    def tolerance(self, precision: str, layer: int) -> float:
        return (token_tolerance if self._request.task == "tokens" else super().tolerance)(precision, layer)


def _code_digest(folder: Path) -> str:
    """A folder's revision leaves its code out."""
    return digest([(path.name, file_digest(path)) for path in sorted(folder.glob("*.py"))])
