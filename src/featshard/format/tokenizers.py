"""Tokenizers: their files, and the copy of those that a store keeps, as a zip archive."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from featshard.errors import FeatshardError
from featshard.util.extras import optional
from featshard.util.files import atomic

PATTERN = "tokenizer-*.zip"
_SINGLE_FILE = b"one file"  # the comment of an archive that stands for a file, and not for a folder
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


def files_of(path: Path) -> list[Path]:
    """A model's config.json may be all that names its tokenizer's class."""
    if path.is_file():
        return [path]
    return sorted(
        f for f in path.iterdir() if f.is_file() and (f.name == "config.json" or is_tokenizer_file(f))
    )


def write_copy(original: Path, copy: Path, scratch: Path) -> None:
    with atomic(copy, scratch) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _SINGLE_FILE * original.is_file()
        for path in files_of(original):  # with no date, so that equal files give equal bytes
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)


def is_intact(copy: Path) -> bool:
    try:
        with zipfile.ZipFile(copy) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error):
        return False


@contextmanager
def unpacked(read_file: Callable[[str], bytes], name: str) -> Iterator[Path]:
    """Yield a store's copy as the file or folder that it was made from."""
    with TemporaryDirectory(prefix="featshard-tokenizer-") as folder:
        try:
            with zipfile.ZipFile(io.BytesIO(read_file(name))) as archive:
                archive.extractall(folder)
        except (FileNotFoundError, zipfile.BadZipFile, zlib.error):
            raise FeatshardError(
                f"the store's {name} is missing or damaged. "
                "If the store was updated, open it again; else run the workflow to restore it."
            ) from None
        yield next(Path(folder).iterdir()) if archive.comment == _SINGLE_FILE else Path(folder)


class Tokenizer:
    """`backend` is the object of sentencepiece, tokenizers or transformers that does the work."""

    backend: Any
    unknown_id: int | None

    def __len__(self) -> int:
        return len(self.backend)

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of one item's ids, without special tokens."""
        return str(self.backend.decode([int(one) for one in ids], skip_special_tokens=True))


class _SentencePiece(Tokenizer):
    def __init__(self, path: Path) -> None:
        library = optional("sentencepiece", "tokenizer", "a SentencePiece model")
        self.backend = library.SentencePieceProcessor(model_file=str(path))
        self.unknown_id = self.backend.unk_id()

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        first, last = (special_tokens and one >= 0 for one in (self.backend.bos_id(), self.backend.eos_id()))
        return list(self.backend.encode(text, add_bos=first, add_eos=last))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode([int(one) for one in ids]))


class _JsonFile(Tokenizer):
    def __init__(self, path: Path) -> None:
        self.backend = optional("tokenizers", "tokenizer", "a tokenizer.json").Tokenizer.from_file(str(path))
        self.backend.no_truncation()  # a file keeps what its maker last asked for
        self.backend.no_padding()
        unknown = getattr(self.backend.model, "unk_token", None)
        self.unknown_id = self.backend.token_to_id(unknown) if unknown else None

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=special_tokens).ids)


class _Transformers(Tokenizer):
    def __init__(self, folder: Path) -> None:
        library = optional("transformers", "tokenizer", "a tokenizer of transformers")
        self.backend = library.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        if len(self.backend) <= len(self.backend.all_special_ids):  # made up from the config alone
            raise FeatshardError(f"{folder} has no vocabulary. Save the tokenizer beside the model.")
        self.unknown_id = self.backend.unk_token_id

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return list(self.backend(text, add_special_tokens=special_tokens, verbose=False)["input_ids"])

    def decode(self, ids: Iterable[int]) -> str:
        # A CTC model's tokenizer would take these for frames, and merge repeats.
        return str(self.backend.decode(list(map(int, ids)), skip_special_tokens=True, group_tokens=False))


def load(path: Path) -> Tokenizer:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    kind = _Transformers if path.is_dir() else _JsonFile if path.suffix == ".json" else _SentencePiece
    try:
        return kind(path)
    except (FeatshardError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        cause = str(error).strip().partition("\n")[0]
    raise FeatshardError(
        f"the tokenizer {path} does not load ({cause:.300}). Name a SentencePiece model, a tokenizer.json, "
        "or a folder that `save_pretrained` wrote."
    )
