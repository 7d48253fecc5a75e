"""Reads a model's settings as transformers does, and for the families in `defaults` without importing it."""

from functools import cached_property
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError
from featshard.extractors.neural.defaults import ALIASES, DEFAULTS
from featshard.extractors.neural.loading import HOW_TO_MERGE, load_config, read_settings

WEIGHT_FILES = (  # in the order in which transformers looks for them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PEFT_CONFIG = "adapter_config.json"


def adapter_files(language: str) -> tuple[str, str]:
    return f"adapter.{language}.safetensors", f"adapter.{language}.bin"


class Unsupported(Exception):
    """Our own code does not cover this checkpoint, so transformers must run it."""


class Checkpoint:
    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            raise ValueError("this extractor needs a model folder")
        self.folder = folder
        _require_a_whole_model(folder)
        stated = read_settings(folder / "config.json")
        self.model_type: str = stated.get("model_type", "")
        aliases = ALIASES.get(self.model_type, {})
        self.config = DEFAULTS.get(self.model_type, {}) | {
            aliases.get(key, key): stated[key] for key in stated
        }
        if self.model_type == "mimi" and not self.config["upsampling_ratios"]:
            self.config["upsampling_ratios"] = DEFAULTS["mimi"]["upsampling_ratios"]
        self.preprocessor = read_settings(folder / "preprocessor_config.json")
        if not self.preprocessor:  # a saved processor nests it
            nested = read_settings(folder / "processor_config.json")
            self.preprocessor = nested.get("feature_extractor") or nested.get("audio_processor") or {}

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, self)) is self:
            raise FeatshardError(
                f"{self.folder} holds a model of type {self.model_type}, which has no `{key}`. "
                "Name a model of the kind that this extractor takes."
            )
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """Unlike `config`, this asks transformers for the defaults and names of other families."""
        if key in self.config or self.model_type in DEFAULTS:
            return self.config.get(key, default)
        return getattr(self._stock_config, key, default)

    @cached_property
    def _stock_config(self) -> Any:
        return load_config(self.folder)


def _require_a_whole_model(folder: Path) -> None:
    has_config = (folder / "config.json").is_file()
    if (folder / PEFT_CONFIG).is_file():
        adapter = read_settings(folder / PEFT_CONFIG)
        base = adapter.get("base_model_name_or_path") or "its base model"
        holds = "beside its base, which alone would run" if has_config else f"alone, for {base}"
        raise FeatshardError(
            f"{folder} holds a {adapter.get('peft_type') or 'PEFT'} adapter {holds}. "
            f"Merge the two with `{HOW_TO_MERGE}`, and name that folder."
        )
    if has_config:
        return
    if folder.is_file():
        raise FeatshardError(f"{folder} is a file. Name the folder that `save_pretrained` wrote.")
    inner = {path.parent for name in ("config.json", PEFT_CONFIG) for path in folder.glob(f"*/{name}")}
    if names := sorted((path.name for path in inner), key=lambda name: (len(name), name)):
        raise FeatshardError(
            f"{folder} has no config.json, but holds {', '.join(names[-5:])}. "
            f"Name the one that you mean, as in `model: {folder / names[-1]}`."
        )
    raise FeatshardError(f"{folder} has no config.json. Give a folder written by `save_pretrained`.")
