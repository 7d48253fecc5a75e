"""Text from speech, by greedy search with Whisper or a CTC model."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, structs

from featshard.audio import Audio
from featshard.errors import FeatshardError
from featshard.extractors.base import Context
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.raw import ctc, recogniser, silero, streaming
from featshard.extractors.raw.parts import NUMBER
from featshard.extractors.raw.recogniser import Parts, Recogniser, RecogniserSettings, Utterance, Window
from featshard.extractors.records import TEXT
from featshard.util.files import digest, file_digest

RETRIED = "Whisper fell into a loop or ran out of tokens, so the audio was transcribed in smaller pieces"
LOOPED = "Whisper fell into a loop: its repeats were cut, words may be missing, and the score is the lowest"
_SHORTEST_RETRY = 4  # seconds


class TranscribeSettings(RecogniserSettings, frozen=True, kw_only=True):
    language: Annotated[str, Meta(pattern=r"^[\w -]{1,64}$")] | None = None  # None: Whisper detects it
    skip_silence: bool = True


class Transcript(NamedTuple):
    text: str
    language: str
    log_prob: float  # of all its tokens together
    tokens: int
    warning: str = ""


class Transcribe(Recogniser):
    Settings = TranscribeSettings
    outputs = {"": TEXT, "language": structs.replace(TEXT, frames_per_second=0.0), "score": NUMBER}  # noqa: RUF012
    _settings: TranscribeSettings

    def __init__(self, settings: TranscribeSettings, context: Context) -> None:
        checkpoint = Checkpoint(context.model)
        if checkpoint.model_type != "whisper" and not recogniser.has_ctc_head(checkpoint):
            raise FeatshardError(
                f"{settings.model} is not Whisper, and has no CTC head. "
                "Name a model such as openai/whisper-large-v3-turbo or facebook/wav2vec2-base-960h."
            )
        super().__init__(settings, context)
        # A folder's revision leaves out the file that has Whisper's rules of search.
        rules = checkpoint.folder / "generation_config.json"
        own_rules = context.model_is_local and rules.exists() and file_digest(rules)
        self.fingerprint = digest(
            self.fingerprint, own_rules, settings.skip_silence and silero.WEIGHTS.digest
        )
        if self.is_whisper:
            self.resources = structs.replace(
                self.resources, cpu_batch_seconds=300.0, batches_per_window=2, cpu_speed=3.0, gpu_speed=500.0
            )

    @classmethod
    def parts(cls, settings: TranscribeSettings) -> tuple[str, ...]:
        return ("language", "score")

    def load_own(self, leader: Recogniser) -> None:
        settings, self._leader = self._settings, leader
        self._silero = silero.Silero() if settings.skip_silence else None
        self._tokenizer = recogniser.load_tokenizer(self._checkpoint, settings.adapter)
        self._language = settings.language or settings.adapter or ""
        if self.is_whisper:
            from featshard.extractors.raw.whisper_search import Search

            backend, device = leader.runner.backend, leader.runner.device
            self._search = Search(self._checkpoint, self._tokenizer, settings.language, device, backend)
            self._language = self._search.language

    def wants(self, window: Window) -> bool:
        """Models invent words for silence and noise, and Whisper's own test for that often fails."""
        return not self._silero or self._silero.hears_speech(
            Audio(window.samples, self._rate).at(silero.RATE)
        )

    def read(self, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> list[list[Transcript]]:
        if not self.is_whisper:
            return [[self._of_logits(logits)] for logits in outputs]
        seconds = [len(window.samples) / self._rate for window in windows]
        results = []
        for window, found in zip(windows, self._search(outputs, seconds), strict=True):
            if found.ended or len(window.samples) < _SHORTEST_RETRY * self._rate:
                text = self._tokenizer.decode(
                    found.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ).strip()
                count, warning = len(found.tokens) + 1, "" if found.ended else LOOPED
                results.append([Transcript(text, found.language, found.log_prob, count, warning)])
            else:
                results.append([Transcript("", "", 0.0, 0, RETRIED), *self._in_halves(window)])
        return results

    def _in_halves(self, window: Window) -> list[Transcript]:
        samples, quarter = window.samples, len(window.samples) // 4
        cut = quarter + streaming.quietest_sample(samples[quarter:-quarter], self._rate)
        halves = [window._replace(samples=half) for half in (samples[:cut], samples[cut:])]
        halves = list(filter(self.wants, halves))
        states = [arrays[0] for arrays in self._leader.run(halves)]
        return [one for half in self.read(halves, states) for one in half]

    def _of_logits(self, logits: np.ndarray) -> Transcript:
        best = logits.argmax(1)
        scores = ctc.log_softmax(logits[best != self._tokenizer.pad_token_id]).max(1)
        text = self._tokenizer.decode(best.tolist())
        return Transcript(text.strip(), self._language, float(scores.sum()), len(scores))

    def finish(self, item: Utterance, windows: list[list[Transcript]]) -> Parts:
        pieces, languages = [one for window in windows for one in window], Counter[str]()
        for piece in pieces:
            languages[piece.language] += piece.tokens
        warnings = {piece.warning for piece in pieces}
        item.warnings += [warning for warning in (LOOPED, RETRIED) if warning in warnings][:1]
        text = " ".join(piece.text for piece in pieces if piece.text)
        count = languages.total() if text and LOOPED not in warnings else 0
        return {
            "": text,
            "language": languages.most_common(1)[0][0] if text else self._language,
            "score": recogniser.score(sum(piece.log_prob for piece in pieces), count),
        }
