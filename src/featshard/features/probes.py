"""A probe runs a model once, to learn what its config files do not say: its frames, and how to batch it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from featshard import extractors
from featshard.features import hub

Probed = dict[str, Any]  # what a probe found, with its `key`


class ProbeSpec(msgspec.Struct, frozen=True):
    key: str  # equal for features that one probe serves
    feature: str
    extractor: str
    settings: dict[str, Any]
    model: hub.Model

    def run(self, threads: int) -> Probed:
        hub.require_unchanged(self.model)
        kind = extractors.find(self.extractor)
        settings = msgspec.convert(self.settings, kind.Settings)
        return {"key": self.key} | kind.probe(settings, Path(self.model.folder), threads)


@dataclass
class Probes:
    """Answers for the features of one plan, and notes the probes that it lacks."""

    find: Callable[[str], Probed | None]
    lacking: dict[str, ProbeSpec] = field(default_factory=dict)

    def result(self, spec: ProbeSpec) -> Probed | None:
        if (found := self.find(spec.key)) is None:
            self.lacking.setdefault(spec.key, spec)
        return found
