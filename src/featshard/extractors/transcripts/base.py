"""Extractors that read the transcript, or the text of the feature that `from` names."""

from collections.abc import Sequence
from typing import Any

from featshard.extractors.base import Context, Example, Extractor
from featshard.extractors.records import Input, Resources


class OfText(Extractor):
    """`prepare` does the work: it alone can warn about an item."""

    resources = Resources(gpu="never", extras=True, pads=False, cpu_batch_seconds=1000.0, start_seconds=2.0)

    def __init__(self, settings: Any, context: Context) -> None:
        self.input = Input(arrays=1, kinds=("text",)) if context.inputs else Input(text=True)

    def text_of(self, example: Example) -> str:
        text: str = example.text if self.input.text else example.arrays[0]
        if not text.strip():
            example.warnings.append("it has no transcript, so its text features are those of empty text")
        return text

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return list(values)
