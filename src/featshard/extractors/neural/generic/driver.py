"""Loads any audio model of transformers, and calls it as its documentation would."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from featshard.errors import FeatshardError
from featshard.extractors.neural import loading
from featshard.extractors.neural.generic.record import Part, Request

_FEATURES_MASK = "input_features_mask"
_AUTO_CLASSES = ("AutoModel", "AutoModelForCTC", "AutoModelForAudioTokenization", "AutoModelForSpeechSeq2Seq")


def load(folder: Path, request: Request) -> loading.Unchecked:
    """Load the class that the checkpoint was saved from."""
    config, transformers = loading.load_config(folder, request.own_code), loading.import_transformers()
    wanted = ["AutoModelForCTC"] * (request.task == "logits") + list(_AUTO_CLASSES)
    own = [name for name in wanted if request.own_code and name in getattr(config, "auto_map", ())]
    saved = [name for name in config.architectures or () if _is_model(getattr(transformers, name, None))]
    name, options = [*own, *saved, *wanted][0], {}
    text: Any = getattr(config, "text_config", None)
    if request.task == "states" and name.endswith("Generation") and hasattr(text, "num_hidden_layers"):
        # Only the encoder runs, so its language model stays on disk.
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        options["ignore_mismatched_sizes"] = True
    return loading.load_unchecked(folder, name, request.own_code, config=config, **options)


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def path_of(model: Any, part: Part) -> str | None:
    """Return where a part lies in the model; None if it has none."""
    if part == "whole":
        return ""
    module = model.base_model
    if part != "base_model":
        module = model.get_encoder("audio") if part == "audio_encoder" else model.get_encoder()
        if part == "audio_encoder":  # `get_encoder` does not know CLAP's name for it
            module = getattr(model, "audio_model", module)
        if module is model or module is model.base_model:
            return None
    return next((name for name, one in model.named_modules() if one is module), None)


def module_of(loaded: loading.Unchecked, part: Part) -> Any:
    if (path := path_of(loaded.model, part)) is None:
        raise FeatshardError(
            f"under this version of transformers, the model in {loaded.folder} has no {part}."
        )
    module = loaded.checked(path, ("masked_spec_embed",))
    for one in list(module.modules()):  # such as a weight norm, which each call would work out again
        for name in list(getattr(one, "parametrizations", ())):
            parametrize.remove_parametrizations(one, name)
    return module


def feature_extractor(folder: Path, request: Request) -> Any:
    processor = loading.load_feature_extractor(folder, request.own_code)
    if request.normalize is not None:
        if not hasattr(processor, "do_normalize"):
            raise FeatshardError(f"its {type(processor).__name__} has no such switch. Remove `normalize`.")
        processor.do_normalize = request.normalize
    return processor


class Driver:
    def __init__(self, module: Any, processor: Any, request: Request, masks: bool) -> None:
        self.module, self.processor, self._task, self.masks = module, processor, request.task, masks
        self._call = module.encode if request.task == "tokens" else module
        self._takes = set(
            inspect.signature(module.encode if request.task == "tokens" else module.forward).parameters
        )
        self._options = set(inspect.signature(processor.__call__).parameters)

    def __call__(
        self, waves: Sequence[np.ndarray], *, pad: bool = False, hidden: bool = False
    ) -> list[Tensor]:
        """Return the model's tensors as they come. With `hidden`, the hidden states precede the last."""
        options = {"padding": True, "return_attention_mask": True} if pad else {}
        if renames_mask := _FEATURES_MASK in self._takes and "attention_mask" not in self._takes:
            options["return_attention_mask"] = True
        given = self.processed(waves, **options)
        if renames_mask and "attention_mask" in given:  # as the processors of audio language models do
            given.setdefault(_FEATURES_MASK, given["attention_mask"])
        names = [name for name in given if name in self._takes] or list(given)
        inputs = {name: self._placed(given[name]) for name in names if self.masks or "mask" not in name}
        if self._task == "tokens":
            output = self._call(**inputs)
            if any(scale is not None for scale in getattr(output, "audio_scales", None) or ()):
                raise ValueError("its tokens come with scales, and alone would not describe the audio")
            if (codes := _tensor(output, "audio_codes")).is_floating_point():
                raise ValueError("it returns floats, and no tokens")
            return [codes]
        output = self._call(**inputs, **({"output_hidden_states": True} if hidden else {}))
        if self._task == "logits":
            return [_tensor(output, "logits")]
        states = getattr(output, "hidden_states", None) if hidden else None
        tensors = [*(states or ()), _tensor(output, "last_hidden_state")]
        return [one[None] if one.ndim == 2 else one for one in tensors]  # some lay a batch end to end

    def processed(self, waves: Sequence[np.ndarray], **options: Any) -> Any:
        return self.processor(
            [np.array(wave, np.float32) for wave in waves],  # some change their input
            sampling_rate=self.processor.sampling_rate,
            return_tensors="pt",
            **{name: value for name, value in options.items() if name in self._options},
        )

    def _placed(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        like = next(self.module.parameters())
        return value.to(like.device, like.dtype if value.is_floating_point() else None)


def _tensor(output: Any, name: str) -> Tensor:
    if not torch.is_tensor(value := output if torch.is_tensor(output) else getattr(output, name, None)):
        has = f"only {', '.join(output)}" if isinstance(output, dict) else f"a {type(output).__name__}"
        raise ValueError(f"it returns no tensor `{name}`, but {has}")
    return value


def time_first(tensor: Tensor, axis: int) -> Tensor:
    """Return (items, frames, width)."""
    return tensor.movedim(axis, 1).unsqueeze(-1).flatten(2)
