"""Extractors: inputs in, one array each out. Importing one loads neither torch nor a model."""

import importlib

from featshard.errors import FeatshardError, suggest
from featshard.extractors.base import Extractor

_BUILT_IN = {
    "fbank": "kaldi.Fbank",
    "mfcc": "kaldi.Mfcc",
    "spectrogram": "kaldi.Spectrogram",
    "whisper_mel": "whisper_mel.WhisperMel",
    "ssl": "ssl.Ssl",
    "codec": "codec.Codec",
    "text": "text.Text",
    "audio": "waveform.Waveform",
}
NAMES = tuple(_BUILT_IN)


def is_custom(name: str) -> bool:
    return ":" in name


def find(name: str, where: str = "the extractor") -> type[Extractor]:
    if name not in _BUILT_IN and not is_custom(name):
        raise FeatshardError(f"{where} is {name!r}. {suggest(name, [*NAMES, 'module:Class'])}")
    module, _, class_name = _BUILT_IN.get(name, "custom.Custom").partition(".")
    kind: type[Extractor] = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    return kind
