"""Finds models, pins them to a revision, and fetches them. Only the submitting host uses the network."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from featshard import extractors
from featshard.errors import FeatshardError
from featshard.extractors.neural.checkpoint import PEFT_CONFIG, WEIGHT_FILES, adapter_files
from featshard.extractors.neural.loading import read_settings
from featshard.format import tokenizers
from featshard.format.tokenizers import is_tokenizer_file, is_vocabulary
from featshard.util.extras import optional
from featshard.util.files import atomic, digest, file_digest

_FIRST_FILES = ("config.json", PEFT_CONFIG, "tokenizer_config.json", "tokenizer.json")  # a model has one
_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
_NORMALISING = ("wav2vec2", "hubert", "wavlm", "wav2vec2-bert")  # they run with or without those files
_HUB_NAME = r"[\w][\w.-]*(/[\w][\w.-]*)?"
_LOCAL = "files-"  # starts the revision of a model that is a folder or a file


class ModelUnreachable(FeatshardError):
    """The model is not in the cache, and the hub does not give it."""


class Model(msgspec.Struct, frozen=True):
    name: str  # as the config gives it
    revision: str  # the hub's commit, or a digest of a folder's files
    folder: str  # or the file, of a tokenizer that is one
    with_weights: bool = True  # False: only its tokenizer counts

    @property
    def copy_name(self) -> str | None:
        """A store keeps a copy of a tokenizer, under this name."""
        return None if self.with_weights else tokenizers.PATTERN.replace("*", digest(self.revision))

    @property
    def is_local(self) -> bool:
        return self.revision.startswith(_LOCAL)


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def resolve(name: str, revision: str | None, with_weights: bool = True) -> Model:
    """Pin a model, which is a path if one has that name. Of a hub model this fetches the settings alone."""
    if (path := Path(name).absolute()).exists():
        return Model(name, _local_revision(path, with_weights), str(path), with_weights)
    if not re.fullmatch(_HUB_NAME, name) or name.endswith((".model", ".json")):
        raise FeatshardError(f"the model {name} is neither a path nor a Hugging Face name. Correct `model`.")
    model = Model(name, (folder := _snapshot(name, revision)).name, str(folder), with_weights)
    _fetch_listed(model, lambda file: file in ("config.json", PEFT_CONFIG, *_SETTINGS_FILES))
    config = read_settings(folder / "config.json")
    if config.get("model_type") in _NORMALISING or "conv_stride" in config:
        _first_of(model, _SETTINGS_FILES)  # their absence must be known, and not assumed
    return model


def _snapshot(name: str, revision: str | None) -> Path:
    unreachable = None
    for file in _FIRST_FILES:
        try:
            if path := _hub_file(name, revision, file):
                return path.parent
        except ModelUnreachable as error:  # a mirror says the same of a file that does not exist
            unreachable = unreachable or error
    raise unreachable or FeatshardError(
        f"the model {name} has no config.json, so transformers cannot load it. "
        "Wrap the model's own package in a class: docs/models.md#other-models."
    )


def fetch_for(model: Model, extractor: str, settings: Mapping[str, Any]) -> None:
    """Fetch what a feature needs of its model."""
    kind: Any = extractors.find(extractor).Settings
    fetch(model, tokenizer=kind.needs_tokenizer, adapter=settings.get("adapter"))


def fetch(model: Model, *, tokenizer: bool, adapter: str | None = None) -> None:
    """Put the model's files into the cache. What is already there costs no request."""
    if model.is_local:
        return
    folder = Path(model.folder)
    # Without a list of the files, whoever cached the vocabulary is trusted to have taken them all.
    if (
        tokenizer
        and not _fetch_listed(model, is_tokenizer_file)
        and not any(map(is_vocabulary, folder.iterdir()))
    ):
        raise ModelUnreachable(
            f"the tokenizer of {model.name} is not in the cache, and the hub does not answer."
        )
    if not model.with_weights:
        return
    if tokenizer:  # a model that writes text
        _fetch_listed(model, lambda file: file == "generation_config.json")
    if "auto_map" in read_settings(folder / "config.json"):  # it runs only where the feature allows that
        _fetch_listed(model, lambda file: file.endswith((".py", ".json")))
    if adapter and not _first_of(model, adapter_files(adapter)):
        raise FeatshardError(f"the model {model.name} has no {adapter_files(adapter)[0]}. Correct `adapter`.")
    found = _first_of(model, WEIGHT_FILES)
    if found is None:
        raise FeatshardError(f"the model {model.name} has no weights that transformers can load.")
    if found.suffix == ".json":
        for part in sorted(set(json.loads(found.read_bytes())["weight_map"].values())):
            _hub_file(model.name, model.revision, part)


def _first_of(model: Model, files: Iterable[str]) -> Path | None:
    """Return one of several files that serve the same end; a cached one if there is one."""
    cached_first = sorted(files, key=lambda file: not Path(model.folder, file).exists())
    listed = _cached_listing(model)
    paths = (_hub_file(model.name, model.revision, f) for f in cached_first if listed is None or f in listed)
    return next(filter(None, paths), None)


def _fetch_listed(model: Model, is_wanted: Callable[[str], bool]) -> bool:
    """Fetch the wanted files of the model's top folder. Return False where they cannot be listed."""
    if (files := _cached_listing(model)) is None:
        try:
            found = _hub().HfApi().model_info(model.name, revision=model.revision, timeout=10).siblings
        except Exception:  # offline mode, the hub and each HTTP library have their own
            return False
        files = [file.rfilename for file in found if "/" not in file.rfilename]
        with suppress(OSError):
            _listing_path(model).parent.mkdir(exist_ok=True)
            with atomic(_listing_path(model), sync=False) as kept:
                kept.write(msgspec.json.encode(files))
    for file in filter(is_wanted, files):
        _hub_file(model.name, model.revision, file)
    return True


def _listing_path(model: Model) -> Path:
    """A commit's files never change. Their list lies in the cache, so that the model also runs offline."""
    return Path(model.folder).parents[1] / "featshard" / f"{model.revision}.json"


def _cached_listing(model: Model) -> list[str] | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_listing_path(model).read_bytes(), type=list[str])
    return None


def require_unchanged(model: Model) -> None:
    path = Path(model.folder)
    if not path.exists():
        raise FeatshardError(
            f"the model {model.name} is not in {path} on this host. "
            "Keep it, or HF_HOME, on a disk that the compute nodes see."
        )
    if model.is_local and _local_revision(path, model.with_weights) != model.revision:
        raise FeatshardError(f"the files in {path} have changed since the plan was made. Run again.")


def _local_revision(folder: Path, with_weights: bool) -> str:
    def matters(path: Path) -> bool:
        return path.name.startswith(
            ("model", "pytorch_model", "config.", "preprocessor", "processor", "tokenizer")
        ) or (
            path.stem in ("vocab", "merges", "special_tokens_map", "added_tokens") or path.suffix == ".model"
        )

    if folder.is_file():
        return _LOCAL + file_digest(folder)
    files = sorted(path for path in folder.iterdir() if path.is_file() and matters(path))
    files = files if with_weights else tokenizers.files_of(folder)
    return _LOCAL + digest([(path.name, file_digest(path)) for path in files])


def _hub() -> Any:
    return optional("huggingface_hub", "models", "a model from the hub")


def _hub_file(name: str, revision: str | None, file: str) -> Path | None:
    """Return a file of a hub model, or None if that revision has none."""
    hub = _hub()
    from huggingface_hub import errors

    try:
        if revision and is_commit(revision):
            cached = hub.try_to_load_from_cache(name, file, revision=revision)
            if cached is not None:  # a path, or a note that the file does not exist
                return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise ModelUnreachable(
            f"the model {name} is gated. Accept its terms on its page at Hugging Face, "
            "and log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise ModelUnreachable(
            f"Hugging Face has no model {name} that you may see, and no folder has that name. "
            "Correct `model`; for a private one, log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise ModelUnreachable(
            f"{file} of the model {name} is not in the cache and could not be fetched "
            f"({type(error).__name__}). Check the name, the revision and the network, or give a folder."
        ) from None
