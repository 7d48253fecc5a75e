"""The time of each word of a text, from a CTC model."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Context
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.raw import ctc, recogniser
from featshard.extractors.raw.parts import NUMBER
from featshard.extractors.raw.recogniser import (
    LOWEST_SCORE,
    Parts,
    Recogniser,
    RecogniserSettings,
    Utterance,
    Window,
)
from featshard.extractors.raw.spelling import UNKNOWN, Speller
from featshard.extractors.records import MARKS
from featshard.format.marks import Mark

TOO_MANY_WORDS = "the text is too long for the audio, so its words are spread evenly, with the lowest score"
# What a frame of unspellable speech costs: enough to leave the next word's letters and the pauses alone.
_UNKNOWN_LETTER, _UNKNOWN_BLANK = -1.0, -0.05
_UNKNOWN_SCORE = -3.0  # such speech is neither confirmed nor refuted: between a right text and a wrong one


class AlignSettings(RecogniserSettings, frozen=True, kw_only=True):
    pass


class Align(Recogniser):
    Settings = AlignSettings
    outputs = {"": MARKS, "score": NUMBER}  # noqa: RUF012

    def __init__(self, settings: AlignSettings, context: Context) -> None:
        if not recogniser.has_ctc_head(Checkpoint(context.model)):
            raise FeatshardError(
                f"{settings.model} has no CTC head. Name a model such as facebook/wav2vec2-base-960h."
            )
        super().__init__(settings, context)
        self.input = structs.replace(self.input, text=not context.inputs, arrays=1, kinds=("text",))

    @classmethod
    def parts(cls, settings: AlignSettings) -> tuple[str, ...]:
        return ("score",)

    def load_own(self, leader: Recogniser) -> None:
        tokenizer = recogniser.load_tokenizer(self._checkpoint, self._settings.adapter)
        self._speller, self._blank = Speller(tokenizer), tokenizer.pad_token_id

    def read(self, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> list[tuple[int, np.ndarray]]:
        return [(window.start, logits.copy()) for window, logits in zip(windows, outputs, strict=True)]

    def finish(self, item: Utterance, windows: list[tuple[int, np.ndarray]]) -> Parts:
        words, duration = item.text.split(), len(item.wave) / self._rate
        tokens, spans = self._spelt(words)
        hop = self._ssl.model.clock.hop
        times = np.concatenate([start + hop * np.arange(len(logits)) for start, logits in windows])
        if len(tokens) and ctc.frames_needed(tokens)[0] > len(times):
            item.warnings.append(TOO_MANY_WORDS)
            edges = np.linspace(0, duration, len(words) + 1).tolist()
            marks = [Mark(start=edges[n], end=edges[n + 1], label=word) for n, word in enumerate(words)]
            return {"": [mark | {"score": LOWEST_SCORE} for mark in marks], "score": recogniser.score(0, 0)}

        path, scores, counted = self._aligned([logits for _, logits in windows], tokens)
        marks, end = [], 0.0
        frames = np.searchsorted(path, 2 * spans + [1, 0]).tolist()
        for word, (first, last) in zip(words, frames, strict=True):
            if first >= last:
                marks.append(Mark(start=end, end=end, label=word, score=0.0))
                continue
            start = max(end, float(times[first]) / self._rate)
            end = max(start, min(duration, float(times[last - 1] + hop) / self._rate))
            own = scores[first:last][counted[first:last]]
            score = float(recogniser.score(own.sum(), len(own)))
            marks.append(Mark(start=start, end=end, label=word, score=round(score, 3)))
        return {"": marks, "score": recogniser.score(float(scores[counted].sum()), int(counted.sum()))}

    def _spelt(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the text's tokens, and each word's first and end among them."""
        tokens, spans = list[int](), []
        for own in map(self._speller.tokens, words):
            if tokens and own:
                tokens += self._speller.between_words
            spans.append((len(tokens), len(tokens) + len(own)))
            tokens += own
        return np.array(tokens, np.int64), np.array(spans, np.int64).reshape(-1, 2)

    def _aligned(self, logits: list[np.ndarray], tokens: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each frame's state, its log-probability, and whether it counts for a score."""
        delimiter = (self._speller.between_words or [self._blank])[0]
        used, columns = np.unique(np.append(tokens, [delimiter, self._blank]), return_inverse=True)
        table, is_heard = self._log_probs(logits, used)
        labels = np.full(2 * len(tokens) + 1, columns[-1])
        labels[1::2] = columns[:-2]
        path = ctc.best_path(table, columns[:-2], columns[-1]) if len(tokens) else np.zeros(len(table), int)
        scores, is_unknown = table[np.arange(len(path)), labels[path]], used[labels[path]] == UNKNOWN
        scores[is_unknown] = _UNKNOWN_SCORE
        # Many models end the last word with a delimiter too, which the text's tokens lack.
        ending = slice(np.searchsorted(path, 2 * len(tokens) - 1) + 1, None)
        scores[ending] = np.maximum(scores[ending], table[ending, columns[-2]])
        # Pauses would dilute the mean, and speech that the text lacks must count.
        return path, scores, is_heard | ((path % 2 == 1) & ~is_unknown)

    def _log_probs(self, logits: list[np.ndarray], tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of some tokens, in rising order, and the frames where the model hears any token."""
        tables, is_heard = [], []
        for window in logits:
            log_probs = ctc.log_softmax(window)
            tables.append(table := log_probs[:, tokens])
            is_heard.append(window.argmax(1) != self._blank)
            if tokens[0] == UNKNOWN:
                table[:, 0] = log_probs.max(1) + np.where(is_heard[-1], _UNKNOWN_LETTER, _UNKNOWN_BLANK)
        return np.concatenate(tables), np.concatenate(is_heard)
