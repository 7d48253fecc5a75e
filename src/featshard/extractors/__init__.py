"""Extractors: inputs in, one array each out. Importing one loads neither torch nor a model."""

import importlib

from featshard.errors import FeatshardError, suggest
from featshard.extractors.base import Extractor

_BUILT_IN = {
    "fbank": "kaldi.Fbank",
    "ssl": "ssl.Ssl",
    "audio": "waveform.Waveform",
}
NAMES = tuple(_BUILT_IN)


def find(name: str, where: str = "the extractor") -> type[Extractor]:
    if name not in _BUILT_IN:
        raise FeatshardError(f"{where} is {name!r}. {suggest(name, NAMES)}")
    module, _, class_name = _BUILT_IN[name].partition(".")
    kind: type[Extractor] = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    return kind
