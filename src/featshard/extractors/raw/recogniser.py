"""What `transcribe` and `align` have in common: a pass through a speech model, window by window.

The model runs as an `ssl` feature would, with its backends and checks. Features of one model share the pass,
and so do that model's `ssl` features.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError, ItemError
from featshard.extractors.base import Computed, Context, Example, Extractor, ModelSettings, Wait
from featshard.extractors.neural import loading
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.ssl import Ssl, SslSettings
from featshard.extractors.raw import streaming
from featshard.extractors.raw.streaming import Wave
from featshard.extractors.records import Input, Output
from featshard.util.files import digest

LOWEST_SCORE = -20.0  # of a log-probability, and of what cannot be scored
_WINDOW_SECONDS = 30
_WHOLE_SECONDS = 60  # that a CTC model takes in one piece
Parts = dict[str, Any]


class RecogniserSettings(ModelSettings, frozen=True, kw_only=True):
    needs_tokenizer = True

    adapter: Annotated[str, Meta(pattern=r"^[\w-]{1,64}$")] | None = None  # a language of MMS

    def of_pass(self, logits: bool) -> SslSettings:
        shared = {name: getattr(self, name) for name in RecogniserSettings.__struct_fields__}
        return SslSettings(**shared, logits=logits)


@dataclass
class Utterance:
    wave: Wave
    text: str
    warnings: list[str]
    for_ssl: list[np.ndarray | ItemError] = field(default_factory=list)  # each feature's own input


class Window(NamedTuple):
    item: int  # its place in the batch
    start: int
    samples: np.ndarray
    is_whole: bool = False


class Recogniser(Extractor):
    """The feature itself is the part with the empty name."""

    outputs: dict[str, Output]

    def __init__(self, settings: RecogniserSettings, context: Context) -> None:
        self._checkpoint = Checkpoint(context.model)
        self.is_whisper = self._checkpoint.model_type == "whisper"
        self._ssl = ssl = Ssl(settings.of_pass(logits=not self.is_whisper), context)
        self._rate, self._part, self._settings = ssl.model.rate, context.part, settings
        self._members: list[Recogniser | Ssl] = [self]
        self._ssl_members: list[Ssl] = []
        self.input = Input(sample_rate=self._rate, min_samples=ssl.input.min_samples)
        self.output, self.fingerprint = self.outputs[context.part], digest(context.part, ssl.fingerprint)
        self.resources = structs.replace(ssl.resources, leads=True)
        if not context.part:
            self.warnings, self.notes = ssl.warnings, ssl.notes

    @classmethod
    def probe(cls, settings: RecogniserSettings, model: Path, threads: int) -> dict[str, Any]:
        return Ssl.probe(settings.of_pass(logits=True), model, threads)

    def can_join(self, other: Extractor) -> bool:
        if isinstance(other, Recogniser):
            return self._ssl.can_join(other._ssl)
        return self._ssl.can_join(other) and other.output.framed

    def join(self, other: "Recogniser | Ssl") -> None:
        self._members.append(other)
        if isinstance(other, Ssl):
            self._ssl.join(other)
            self._ssl_members.append(other)

    def load(self, device: str, threads: int) -> None:
        self._ssl.state_folder, self._on_cpu = self.state_folder, device == "cpu"
        self._ssl.load(device, threads)
        self.runner = self._ssl.runner
        # The parts of a feature have equal settings, and the first works for all.
        self._workers: dict[RecogniserSettings, Recogniser] = {}
        for member in self._members:
            if isinstance(member, Recogniser) and member._settings not in self._workers:
                self._workers[member._settings] = member
                member.load_own(self)

    def load_own(self, leader: "Recogniser") -> None:
        """Load what this feature needs beside the pass, which `leader` runs."""
        raise NotImplementedError

    def wants(self, window: Window) -> bool:
        return True

    def read(self, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> list[Any]:
        """Return what is kept of each window, given its logits or Whisper's states."""
        raise NotImplementedError

    def finish(self, item: Utterance, windows: list[Any]) -> Parts:
        """Join what was kept of an item's windows. A GPU is meanwhile at the next batch."""
        raise NotImplementedError

    def prepare(self, example: Example) -> Utterance:
        text = example.arrays[0] if example.arrays else example.text
        item = Utterance(streaming.checked_wave(self, example), text, example.warnings)
        for member in self._ssl_members:
            try:
                item.for_ssl.append(member.prepare(example))
            except ItemError as error:
                item.for_ssl.append(error)
        return item

    def seconds(self, value: Any) -> float:
        return len(value.wave if isinstance(value, Utterance) else value) / self._rate

    def __call__(self, items: Sequence[Utterance]) -> list[Any]:
        return self.start(items)()[0]

    def start(self, items: Sequence[Utterance]) -> Wait:
        kept: dict[tuple[RecogniserSettings, int], list[Any]] = defaultdict(list)
        of_ssl: dict[int, Sequence[np.ndarray]] = {}
        for windows in self._groups(items):
            wanted = {
                key: [place for place, window in enumerate(windows) if worker.wants(window)]
                for key, worker in self._workers.items()
            }
            shared = [place for place, one in enumerate(windows) if one.is_whole and self._ssl_members]
            places = sorted(set(shared).union(*wanted.values()))
            outputs = dict(zip(places, self.run([windows[place] for place in places]), strict=True))
            of_ssl |= {windows[place].item: outputs[place][1:] for place in shared}
            for key, own in wanted.items():
                results = self._workers[key].read([windows[n] for n in own], [outputs[n][0] for n in own])
                for place, result in zip(own, results, strict=True):
                    kept[key, windows[place].item].append(result)
        states = [self._ssl_arrays(item, of_ssl.get(place)) for place, item in enumerate(items)]

        def wait() -> list[Computed]:
            parts = {
                key: [worker.finish(item, kept[key, place]) for place, item in enumerate(items)]
                for key, worker in self._workers.items()
            }
            by_member = zip(*states, strict=True)
            return [
                list(next(by_member))
                if isinstance(member, Ssl)
                else [one[member._part] for one in parts[member._settings]]
                for member in self._members
            ]

        return wait

    def _groups(self, items: Sequence[Utterance]) -> Iterator[list[Window]]:
        """Yield the windows that are read together. Only those lie in memory."""
        most = _WINDOW_SECONDS * self._rate
        whole, size = most if self.is_whisper else _WHOLE_SECONDS * self._rate, self._windows_at_once()
        group: list[Window] = []
        for place, item in enumerate(items):
            is_whole = len(item.wave) <= whole
            for start, samples in streaming.quiet_pieces(item.wave, whole if is_whole else most, self._rate):
                group.append(Window(place, start, samples, is_whole))
                if len(group) == size:
                    yield group
                    group = []
        yield group

    def _windows_at_once(self) -> int:
        return 32 if self._on_cpu else 64 if self.is_whisper else 256

    def run(self, windows: Sequence[Window]) -> list[Sequence[np.ndarray]]:
        """Return each window's logits or states, and then its array for each `ssl` feature."""
        # Whisper's decoder attends to the silence that fills a window too.
        size = _WINDOW_SECONDS * self._rate * self.is_whisper
        waves = [np.pad(one.samples, (0, max(0, size - len(one.samples)))) for one in windows]
        all_resources = [one.resources for one in (self._ssl, *self._ssl_members)]
        budget = self._rate * min(
            one.cpu_batch_seconds if self._on_cpu else one.gpu_batch_seconds for one in all_resources
        )
        waits, first, total = [], 0, 0
        for end, wave in enumerate(waves, 1):
            total += len(wave)
            if end == len(waves) or total + len(waves[end]) > budget:
                waits.append(self._ssl.start(waves[first:end]))
                first, total = end, 0
        outputs: list[Sequence[np.ndarray]] = []
        for wait in waits:
            outputs += zip(*wait(), strict=True)
        if not all(np.isfinite(arrays[0]).all() for arrays in outputs):
            raise ValueError("the model gives NaN or infinite values")
        return outputs

    def _ssl_arrays(self, item: Utterance, shared: Sequence[np.ndarray] | None) -> list[Any]:
        """An item of several windows needs a pass of its own, as `ssl` takes it whole."""
        waves = [wave for wave in item.for_ssl if not isinstance(wave, ItemError)]
        if not waves:
            return list(item.for_ssl)
        arrays = shared or [one[0] for one in self._ssl.start(waves[:1])()[1:]]
        frames = self._ssl.num_frames(len(waves[0])) if self.is_whisper else None
        return [
            own if isinstance(own, ItemError) else array[:frames]
            for own, array in zip(item.for_ssl, arrays, strict=True)
        ]


def has_ctc_head(checkpoint: Checkpoint) -> bool:
    return any("CTC" in name for name in checkpoint.config.get("architectures") or ())


def load_tokenizer(checkpoint: Checkpoint, adapter: str | None) -> Any:
    tokenizer = loading.load_tokenizer(checkpoint.folder)
    if adapter:
        try:
            tokenizer.set_target_lang(adapter)
        except ValueError:
            raise FeatshardError(
                f"the tokenizer in {checkpoint.folder} has no vocabulary for {adapter}. Correct `adapter`."
            ) from None
    return tokenizer


def score(total: float, count: float) -> np.ndarray:
    return np.array(max(LOWEST_SCORE, total / count) if count else LOWEST_SCORE, np.float32)
