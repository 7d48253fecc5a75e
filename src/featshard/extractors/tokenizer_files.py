"""Which of a model's files belong to its tokenizer."""

import re
from pathlib import Path

_VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|.*vocab.*\.(txt|json)|.*\.(model|spm|tokenizer|tiktoken)"
)
_OTHERS = re.compile(
    r"(tokenizer.*|added_tokens|special_tokens_map|normalizer|emoji|byte_maps|word_\w+)\.json"
    r"|(merges|dict)\.txt|.*\.codes"
)


def is_vocabulary(file: str | Path) -> bool:
    return _VOCABULARY.fullmatch(Path(file).name) is not None


def is_tokenizer_file(file: str | Path) -> bool:
    return is_vocabulary(file) or _OTHERS.fullmatch(Path(file).name) is not None
