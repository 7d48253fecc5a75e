"""The base of extractors that read audio of any length, and give several features in one pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from featshard.extractors.base import Context, Example, Extractor, Wait
from featshard.extractors.raw import streaming
from featshard.extractors.records import Output
from featshard.util.files import digest
from featshard.util.settings import Settings

NUMBER = Output(frame_shape=(), framed=False)


class WithParts(Extractor):
    """The feature itself is the part with the empty name."""

    def __init__(
        self, settings: Settings, context: Context, outputs: Mapping[str, Output], *deciding: object
    ) -> None:
        self.output, self._parts = outputs[context.part], [context.part]
        self.shares, self.fingerprint = settings, digest(context.part, *deciding)

    def join(self, other: Self) -> None:
        self._parts += other._parts

    def prepare(self, example: Example) -> Any:
        return streaming.checked_wave(self, example)

    def compute(self, values: Sequence[Any]) -> list[dict[str, Any]]:
        """Return all parts of each input."""
        raise NotImplementedError

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self.start(values)()[0]

    def start(self, values: Sequence[Any]) -> Wait:
        results = self.compute(values)
        return lambda: [[result[part] for result in results] for part in self._parts]
