"""Whisper's greedy search, with the prompt and the rules of transformers' `generate`, and a stop to loops."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featshard.errors import FeatshardError, suggest
from featshard.extractors.neural import backends, loading, runtime, transfer
from featshard.extractors.neural.backends import Backend
from featshard.extractors.neural.checkpoint import Checkpoint, Unsupported
from featshard.extractors.neural.network import OVERFLOWED
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.raw.whisper_decoder import Decoder

_MULTILINGUAL_SIZE = 51_865  # tokens; the English models have one fewer
_LEAST_REPEATS = 4
# People repeat themselves too. In a loop, the repeats are more tokens than anybody says in that time.
_SPARE_TOKENS, _TOKENS_PER_SECOND = 16, 10
log = logging.getLogger("featshard")


@dataclass
class Hypothesis:
    language: str
    tokens: list[int] = field(default_factory=list)
    log_prob: float = 0.0
    ended: bool = False  # by the model itself


def without_loop(tokens: list[int], least: float) -> list[int] | None:
    """If the last `least` tokens or more only repeat a phrase, return the tokens with that phrase once."""
    for period in range(1, len(tokens) // _LEAST_REPEATS + 1) if len(tokens) >= least else ():
        first = len(tokens) - period
        while first and tokens[first - 1] == tokens[first - 1 + period]:
            first -= 1
        if len(tokens) - first >= max(least, _LEAST_REPEATS * period):
            return tokens[: first + period]
    return None


class Search:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        language: str | None,
        device: torch.device,
        backend: Backend,
    ) -> None:
        self._checkpoint, self._device, self._precision = checkpoint, device, backend.precision
        self._decoder = self._load(backend.precision)
        rules = loading.read_settings(checkpoint.folder / "generation_config.json") or checkpoint.config
        special, size = tokenizer.get_vocab(), self._decoder.vocabulary
        self._start, self._end = special["<|startoftranscript|>"], special["<|endoftext|>"]
        self._languages, self._task = {}, [special["<|notimestamps|>"]]
        if rules.get("is_multilingual", size >= _MULTILINGUAL_SIZE):
            codes = range(self._start + 1, special["<|translate|>"])
            self._languages = {name.strip("<|>"): id for name, id in special.items() if id in codes}
            self._task.insert(0, special["<|transcribe|>"])
        # A tuned model may be saved with its language, in either of two ways.
        forced = dict(rules.get("forced_decoder_ids") or ()).get(1)
        saved = rules.get("language") or {id: code for code, id in self._languages.items()}.get(forced)
        self.language = self._code(language or saved)
        self._masks = torch.zeros(2, size, device=device)  # for the first token, and for the others
        self._masks[:, [id for id in rules.get("suppress_tokens") or () if id < size]] = -math.inf
        self._masks[0, [id for id in rules.get("begin_suppress_tokens") or () if id < size]] = -math.inf

    def _load(self, precision: str) -> Decoder:
        ops = Plain(self._device, backends.fast_dtype(precision, self._device))
        try:
            return Decoder(self._checkpoint, ops)
        except Unsupported as cause:
            folder = self._checkpoint.folder
            raise FeatshardError(f"the Whisper in {folder} has no decoder that can run: {cause}.") from None

    def _code(self, language: str | None) -> str:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        known = list(self._languages) or ["en"]
        if not language:
            return "" if self._languages else "en"
        name = language.strip("<|>").lower()
        if (code := TO_LANGUAGE_CODE.get(name, name)) not in known:
            names = [one for one, own in TO_LANGUAGE_CODE.items() if own in known]
            way_out = suggest(name, [*names, *known])
            raise FeatshardError(f"`language` is {language!r}, which this model lacks. {way_out}")
        return str(code)

    def __call__(self, states: Sequence[np.ndarray], seconds: Sequence[float]) -> list[Hypothesis]:
        """Take each window's states from the encoder, and the time of audio in it."""
        if not states:
            return []
        with runtime.computing(self._device, self._precision):
            found = self._search(self._decoder, states, seconds)
            for place, one in enumerate(found):
                if math.isnan(one.log_prob) and self._precision == "float16":
                    (found[place],) = self._search(self._in_float32, [states[place]], [seconds[place]])
        if any(math.isnan(one.log_prob) for one in found):
            raise ValueError("Whisper's decoder gives NaN")
        return found

    @cached_property
    def _in_float32(self) -> Decoder:
        log.warning(OVERFLOWED, "Whisper's decoder")
        return self._load("float32")

    def _search(
        self, decoder: Decoder, states: Sequence[np.ndarray], seconds: Sequence[float]
    ) -> list[Hypothesis]:
        batch = decoder.start(torch.stack([torch.from_numpy(one).to(self._device) for one in states]))

        def step(tokens: Sequence[int]) -> Tensor:
            return decoder.step(batch, transfer.table(tokens, self._device))

        hidden, languages = step([self._start] * len(states)), [self.language] * len(states)
        if not self.language:
            names, ids = list(self._languages), list(self._languages.values())
            languages = [names[best] for best in decoder.logits(hidden)[:, ids].argmax(1).tolist()]
        if self._languages:
            step([self._languages[name] for name in languages])
        for token in self._task:
            hidden = step([token] * len(states))

        found, mask = [Hypothesis(name) for name in languages], self._masks[0]
        rows: list[int | None] = list(range(len(states)))  # None: finished, and not yet taken out
        while True:
            scores, best = (decoder.logits(hidden) + mask).log_softmax(1).max(1)
            tokens, mask = best.tolist(), self._masks[1]
            for row, (place, token, score) in enumerate(zip(rows, tokens, scores.tolist(), strict=True)):
                if place is not None and not self._goes_on(found[place], token, score, seconds[place]):
                    rows[row] = None
            going = [row for row, place in enumerate(rows) if place is not None]
            if not going or batch.length + 1 == decoder.max_length:
                break
            if len(going) <= 0.8 * len(rows):  # taking rows out copies all the others
                batch.keep(going)
                rows, tokens = [rows[row] for row in going], [tokens[row] for row in going]
            hidden = step(tokens)
        for place in rows:
            if place is not None:
                found[place].tokens = without_loop(found[place].tokens, 0) or found[place].tokens
        return found

    def _goes_on(self, one: Hypothesis, token: int, score: float, seconds: float) -> bool:
        one.log_prob += score
        if token == self._end or math.isnan(score):
            one.ended = True
            return False
        one.tokens.append(token)
        if cut := without_loop(one.tokens, _SPARE_TOKENS + _TOKENS_PER_SECOND * seconds):
            one.tokens = cut
        return not cut
