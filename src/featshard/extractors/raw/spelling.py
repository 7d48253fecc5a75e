"""Words as they are written, in the tokens of a CTC model."""

import itertools
import unicodedata
from functools import cache, lru_cache
from typing import Any

UNKNOWN = -1  # stands for speech that the model cannot spell, such as a number
_SPOKEN_SIGNS = "&%@#$\N{EURO SIGN}\N{POUND SIGN}+=\N{DEGREE SIGN}"
_APOSTROPHES = "\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}"
_UNSPELLABLE = "\0"


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, special = tokenizer, set(tokenizer.all_special_tokens)
        self._ids = {token: id for token, id in tokenizer.get_vocab().items() if token not in special}
        self._in_letters = hasattr(tokenizer, "word_delimiter_token")  # and not in pieces of words
        delimiter = tokenizer.get_vocab().get(tokenizer.word_delimiter_token) if self._in_letters else None
        self.between_words: list[int] = [] if delimiter is None else [delimiter]
        self._alphabet = set(self._ids) if self._in_letters else set("".join(self._ids))
        self._letter = cache(self._letter_of)
        self.tokens = lru_cache(100_000)(self._tokens_of)

    def _tokens_of(self, word: str) -> list[int]:
        """Return none for a word that is not spoken, such as a dash."""
        word = unicodedata.normalize("NFC", word).strip(_APOSTROPHES)
        tokens: list[int] = []
        for piece in "".join(map(self._letter, word)).split():
            if piece.strip("'"):
                tokens += self.between_words * bool(tokens) + self._spelt(piece)
        # "1,250" is one stretch of unknown speech.
        spoken = [token for token in tokens if token not in self.between_words]
        return [UNKNOWN] if set(spoken) == {UNKNOWN} else tokens

    def _spelt(self, piece: str) -> list[int]:
        tokens: list[int] = []
        for is_unknown, letters in itertools.groupby(piece, _UNSPELLABLE.__eq__):
            if is_unknown:
                tokens.append(UNKNOWN)
            elif self._in_letters:
                tokens += map(self._ids.__getitem__, letters)
            else:
                tokens += self._tokenizer.encode("".join(letters), add_special_tokens=False)
        return tokens

    def _letter_of(self, character: str) -> str:
        """Return the model's letters for a character, a space where it parts words, or nothing."""
        category = unicodedata.category(character)
        if character in "'" + _APOSTROPHES:
            return "'" * ("'" in self._alphabet)
        if category == "Pd" or character in "/_":
            return " "
        if category[0] not in "LMN" and character not in _SPOKEN_SIGNS:
            return ""
        decomposed = unicodedata.normalize("NFKD", character)
        bare = "".join(part for part in decomposed if not unicodedata.combining(part))
        for form in (character, decomposed, bare):
            for cased in (form, form.lower(), form.upper(), form.casefold()):
                if self._alphabet.issuperset(cased):
                    return cased
        return "" if category[0] == "M" else _UNSPELLABLE
