"""Phonemes in IPA, through phonemizer and eSpeak NG. Both are GPL, and so an extra that is never bundled."""

import functools
import logging
import re
import threading
from typing import Annotated, Any

from msgspec import Meta, structs

from featshard.errors import FeatshardError, suggest
from featshard.extractors.base import Context, Example
from featshard.extractors.records import TEXT
from featshard.extractors.transcripts.base import OfText
from featshard.util.extras import optional
from featshard.util.settings import Settings

_TAG = re.compile(r"<[^<>]*>|\[[^][]*]|\([^()]*\)|\{[^{}]*}")  # such as <unk> or [noise]
_DOTTED_I = str.maketrans("Iİ", "ıi")  # noqa: RUF001
_SILENT = logging.Logger("phonemizer", logging.CRITICAL)  # it would warn by line numbers of its own


class PhonemesSettings(Settings, frozen=True, kw_only=True):
    language: str = "en-us"
    stress: bool = False
    punctuation: bool = False
    separator: Annotated[str, Meta(max_length=8)] = ""
    word_separator: Annotated[str, Meta(min_length=1, max_length=8)] = " "

    def __post_init__(self) -> None:
        if self.separator == self.word_separator:
            raise ValueError('`separator` and `word_separator` must differ, as " " and " | " do')


def _backend() -> Any:
    return optional("phonemizer.backend", "phonemes", "`phonemes`").EspeakBackend


@functools.cache
def _version_and_languages() -> tuple[str, list[str]]:
    try:
        return ".".join(map(str, _backend().version())), list(_backend().supported_languages())
    except (RuntimeError, OSError) as error:
        raise FeatshardError(
            f"eSpeak NG does not load ({error}). Install it, as with `apt install espeak-ng`."
        ) from None


def as_spoken(text: str, language: str) -> str:
    """eSpeak spells out "IT" and "US", which is right only where the other words have small letters."""
    text = " ".join(text.replace("\0", " ").split())  # it stops reading at a NUL
    if not _TAG.sub("", text).isupper():
        return text
    return (text.translate(_DOTTED_I) if language in ("tr", "az") else text).lower()


class Phonemes(OfText):
    Settings = PhonemesSettings
    output = structs.replace(TEXT, frames_per_second=0.0, frames_per_character=1.4)

    def __init__(self, settings: PhonemesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._settings, self._lock = settings, threading.Lock()  # eSpeak keeps its state in globals
        self.fingerprint, languages = _version_and_languages()  # each version has other pronunciations
        if settings.language not in languages:
            near = [one for one in languages if one.startswith(f"{settings.language.lower()}-")]
            hint = f"Choose from: {', '.join(near)}." if near else suggest(settings.language, languages)
            raise FeatshardError(f"eSpeak NG has no language {settings.language!r}. {hint}")

    def load(self, device: str, threads: int) -> None:
        from phonemizer.separator import Separator

        settings = self._settings
        self._separator = Separator(word=settings.word_separator, phone=settings.separator)
        self._espeak = _backend()(
            settings.language,
            preserve_punctuation=settings.punctuation,
            with_stress=settings.stress,
            language_switch="remove-flags",
            logger=_SILENT,
        )

    def prepare(self, example: Example) -> str:
        if not (text := as_spoken(self.text_of(example), self._settings.language)):
            return ""
        with self._lock:
            phonemes = "".join(self._espeak.phonemize([text], self._separator, strip=True))
        if not phonemes.strip():
            example.warnings.append("its transcript gives no phonemes")
        return phonemes
