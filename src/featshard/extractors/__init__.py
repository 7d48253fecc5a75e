"""Extractors: inputs in, one array each out. Importing one loads neither torch nor a model."""

import importlib

from featshard.errors import FeatshardError, suggest
from featshard.extractors.base import Extractor

_BUILT_IN = {
    "fbank": "spectral.kaldi.Fbank",
    "mfcc": "spectral.kaldi.Mfcc",
    "spectrogram": "spectral.kaldi.Spectrogram",
    "whisper_mel": "spectral.whisper_mel.WhisperMel",
    "mel": "spectral.mel.Mel",
    "pitch": "prosody.Pitch",
    "energy": "prosody.Energy",
    "marks": "alignments.Marks",
    "durations": "alignments.Durations",
    "torchaudio": "transforms.Transform",
    "ssl": "neural.ssl.Ssl",
    "kmeans": "kmeans.Kmeans",
    "speaker": "neural.speaker.Speaker",
    "codec": "neural.codec.Codec",
    "text": "neural.text.Text",
    "tokenizer": "transcripts.tokenizer.TokenIds",
    "phonemes": "transcripts.phonemes.Phonemes",
    "audio": "waveform.Waveform",
    "vad": "raw.vad.Vad",
    "transcribe": "raw.transcribe.Transcribe",
    "align": "raw.align.Align",
    "quality": "raw.quality.Quality",
}
NAMES = tuple(_BUILT_IN)


def is_custom(name: str) -> bool:
    return ":" in name


def find(name: str, where: str = "the extractor") -> type[Extractor]:
    if name not in _BUILT_IN and not is_custom(name):
        raise FeatshardError(f"{where} is {name!r}. {suggest(name, [*NAMES, 'module:Class'])}")
    module, _, class_name = _BUILT_IN.get(name, "custom.Custom").rpartition(".")
    kind: type[Extractor] = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    return kind
