"""Loads what transformers saved, from a folder, and refuses weights that do not fit their model."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from featshard.errors import FeatshardError
from featshard.format import tokenizers
from featshard.util.extras import optional

HOW_TO_MERGE = "PeftModel.from_pretrained(base, ADAPTER).merge_and_unload().save_pretrained(NEW_FOLDER)"
# Older versions of transformers saved these constants among the weights.
_BUFFERS = ("position_ids", "token_type_ids", "attn.bias", "attention.bias", "masked_bias", "inv_freq")


def read_settings(path: Path) -> dict[str, Any]:
    """Return a JSON file's object; an empty one if there is no such file."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise FeatshardError(f"{path} is not a JSON object. Fetch or save the model again.")
    return values


def import_transformers() -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return optional("transformers", "models", "this feature")


@contextmanager
def quiet() -> Iterator[Any]:
    """Yield transformers, without its notes and progress bars."""
    transformers = import_transformers()
    logs = transformers.logging
    with ExitStack() as stack:
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        logs.set_verbosity_error()
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield transformers


def _load(class_name: str, what: str, folder: Path, own_code: bool = False, **options: Any) -> Any:
    with quiet() as transformers:
        try:
            return getattr(transformers, class_name).from_pretrained(
                folder, local_files_only=True, trust_remote_code=own_code, **options
            )
        except MemoryError:
            raise
        except Exception as error:  # each format has errors of its own
            cause = str(error).strip().partition("\n")[0]
    raise FeatshardError(f"the {what} in {folder} does not load ({cause:.300}). Fetch or save it again.")


def load_config(folder: Path, own_code: bool = False) -> Any:
    stated, transformers = read_settings(folder / "config.json"), import_transformers()
    kind = stated.get("model_type")
    if kind not in transformers.CONFIG_MAPPING and not (own_code and "auto_map" in stated):
        raise FeatshardError(
            f"the model in {folder} comes with code of its own, which runs only under `ssl` or `codec` with "
            "`trust_remote_code: true`. Read that code first."
            if "auto_map" in stated
            else f"transformers {transformers.__version__} has no model of type {kind}, as in {folder}. "
            "Update it, or wrap the model's own package in a class: docs/models.md#other-models."
        )
    return _load("AutoConfig", "config", folder, own_code)


def load_feature_extractor(folder: Path, own_code: bool = False) -> Any:
    return _load("AutoFeatureExtractor", "feature extractor", folder, own_code)


def load_tokenizer(folder: Path) -> Any:
    with quiet():
        return tokenizers.load(folder).backend


class Unchecked(NamedTuple):
    """A model in float32, and transformers' report on its weights."""

    model: Any
    report: dict[str, Any]
    folder: Path

    def checked(self, path: str = "", unused: tuple[str, ...] = ()) -> Any:
        """Return the module at `path`. Only weights whose names hold a part of `unused` need not fit."""
        model, within = self.model, f"{path}." if path else ""
        module = model.get_submodule(path)
        parts = tuple(f"{within}{name}." for name, _ in module.named_children())

        def matter(keys: Any) -> list[str]:
            return sorted(key for key in keys if not any(part in key for part in unused))

        # A base model's own weights may lie under its name, and a head's do not.
        prefix = f"{model.base_model_prefix}."
        extra = [
            key
            for key in matter(self.report["unexpected_keys"])
            if (key.startswith(parts) or key.removeprefix(prefix).startswith(parts))
            and not key.endswith(_BUFFERS)
        ]
        if any(".lora_" in key for key in self.report["unexpected_keys"]):
            raise FeatshardError(f"{self.folder} holds LoRA weights. Merge them with `{HOW_TO_MERGE}`.")
        # transformers would fill these with random values.
        unfilled = [*self.report["missing_keys"], *(key for key, *_ in self.report["mismatched_keys"])]
        if missing := [key for key in matter(unfilled) if key.startswith(within)]:
            raise FeatshardError(
                f"the model in {self.folder} lacks {len(missing)} weights, such as {missing[0]}."
            )
        if extra:
            raise FeatshardError(
                f"the model in {self.folder} has {len(extra)} weights that {type(module).__name__} of "
                f"transformers {import_transformers().__version__} would leave unused, such as {extra[0]}. "
                "Its values would not be the model's. Check its config.json, or wrap the code that it was "
                "trained with in a class: docs/models.md#other-models."
            )
        return module.eval().requires_grad_(False)


def load_unchecked(folder: Path, class_name: str, own_code: bool = False, **options: Any) -> Unchecked:
    from featshard.extractors.neural.runtime import torch

    options |= {"weights_only": True, "dtype": torch.float32, "output_loading_info": True}
    with torch.random.fork_rng(devices=[]):
        model, report = _load(class_name, "model", folder, own_code, **options)
    return Unchecked(model.eval(), report, folder)


def load_model(folder: Path, unused: tuple[str, ...] = (), auto_class: str = "AutoModel") -> Any:
    load_config(folder)  # for its messages
    return load_unchecked(folder, auto_class).checked(unused=unused)
