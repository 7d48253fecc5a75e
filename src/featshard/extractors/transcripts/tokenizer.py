"""The ids of a SentencePiece model or a Hugging Face tokenizer."""

import threading

import numpy as np

from featshard.extractors.base import Context, Example, NamedModel
from featshard.extractors.records import TOKEN_DTYPES, Output
from featshard.extractors.transcripts.base import OfText
from featshard.format import tokenizers


class TokenizerSettings(NamedModel, frozen=True, kw_only=True):
    needs_weights = False
    needs_tokenizer = True

    special_tokens: bool = False


class TokenIds(OfText):
    Settings = TokenizerSettings
    output = Output(frame_shape=(), dtypes=TOKEN_DTYPES, frames_per_character=0.3)

    def __init__(self, settings: TokenizerSettings, context: Context) -> None:
        super().__init__(settings, context)
        assert context.model
        self._path, self._special_tokens = context.model, settings.special_tokens
        self._lock = threading.Lock()  # transformers sets a tokenizer's state in each call

    def load(self, device: str, threads: int) -> None:
        self._tokenizer = tokenizers.load(self._path)

    def prepare(self, example: Example) -> np.ndarray:
        text, tokenizer = self.text_of(example), self._tokenizer
        with self._lock:
            ids = tokenizer.encode(text, self._special_tokens)
            # In Whisper's, the unknown token is also the one that ends a text.
            if tokenizer.unknown_id in ids and tokenizer.unknown_id in tokenizer.encode(text):
                example.warnings.append("the tokenizer does not know some of its text; check the case too")
        return np.array(ids, np.int32)
