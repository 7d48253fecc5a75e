"""An item's audio, read once for all features of a job, and only when one asks for it."""

import numpy as np
from msgspec.structs import replace

from featshard import audio
from featshard.audio import Audio
from featshard.errors import ItemError
from featshard.extractors.base import Example
from featshard.features.feature import Feature, column
from featshard.format.tar import Entry
from featshard.items import Item, mark_file
from featshard.util.files import checksum

AUDIO_IS_GONE = (
    "the audio is not where it was, and the store has no `audio` feature to read it from. "
    "Name its new folder with `root`; if it comes from commands, set `allow_commands`"
)


class ItemAudio:
    """Its methods raise ItemError where the audio is at fault."""

    __slots__ = (
        "_audio",
        "_contents",
        "_fault",
        "_item",
        "_levels",
        "_resampled",
        "_root",
        "_sources",
        "known_duration",
    )

    def __init__(self, item: Item, root: str) -> None:
        self._item, self._root = item, root
        self._audio: Audio | None = None
        self._sources: list[Audio] | None = None
        self._resampled: dict[int, np.ndarray] = {}
        self._contents: dict[bool, int] = {}
        self._levels: tuple[float, float] | None = None
        self._fault: Exception | None = None
        self.known_duration: float | None = item.stored.duration if item.stored else None

    @property
    def is_decoded(self) -> bool:
        return self._audio is not None

    def decode(self, feature: Feature) -> float:
        """Decode now, and return the seconds. A fault is raised by the call that needs the samples."""
        try:
            return sum([one.duration for one in self.decoded(feature)])
        except Exception as error:
            self._fault = error
            return 0.0

    def decoded(self, feature: Feature) -> list[Audio]:
        """Return the item's audio or, for a feature that reads those, the sources of its mixture."""
        if self._fault:
            fault, self._fault = self._fault, None
            raise fault
        if self._reads_sources(feature):
            if self._item.stored and self._item.stored.is_gone:
                raise ItemError("the sources of its mixture are not where they were. Name that with `root`")
            if self._sources is None:
                self._sources = [audio.load(part.item, self._root) for part in self._item.sources or ()]
            return self._sources
        if self._audio is None:
            self._audio = self._load()
            self.known_duration = self._audio.duration
        return [self._audio]

    def _load(self) -> Audio:
        """Arrays of other audio must never join those that an item has from its parent."""
        if not (stored := self._item.stored):
            return audio.load(self._item, self._root)
        if stored.copy:
            return replace(audio.load(stored.copy, self._root), known_duration=stored.duration)
        if stored.is_gone:
            raise ItemError(AUDIO_IS_GONE)
        loaded = audio.load(self._item, self._root)
        if loaded.duration != stored.duration or (stored.content and loaded.checksum() != stored.content):
            raise ItemError(
                "the audio has changed since the store that it comes from was made. "
                "Restore the file, or bring that store up to date"
            )
        return loaded

    def duration(self) -> float:
        if self.known_duration is None:
            self.known_duration = audio.measure(self._item, self._root)
        return self.known_duration

    def levels(self, feature: Feature) -> tuple[float, float] | None:
        if not feature.reads_audio or self._reads_sources(feature):
            return None
        if self._levels is None and self._audio:
            self._levels = self._audio.levels()
        return self._levels

    def learn_from(self, entry: Entry) -> None:
        """Take what a stored array's entry says of this audio, which may spare its decoding."""
        self.known_duration, self._levels = (
            self.known_duration or entry.duration,
            self._levels or entry.levels,
        )

    def content(self, feature: Feature) -> int:
        """Return a checksum of the samples, and of all else that the feature reads."""
        if (kind := self._reads_sources(feature)) not in self._contents:
            contents = [one.checksum() for one in self.decoded(feature)]
            self._contents[kind] = checksum(repr(contents).encode()) if kind else contents[0]
        return feature.key_with(self._item, self._contents[kind])

    def example(self, feature: Feature) -> Example:
        columns = {name: column(self._item, name) for name in feature.input.columns}
        example = Example(text=self._item.text, columns=columns, resampled=self._resampled)
        if feature.input.marks_path:
            example.mark_file = mark_file(self._item, feature.input.marks_path)
        if self._item.origin and feature.reads_audio:
            example.channels = self._item.origin.channels
        if feature.input.sample_rate:
            decoded = self.decoded(feature)
            example.audio, example.sources = (
                (None, decoded) if self._reads_sources(feature) else (decoded[0], ())
            )
            example.warnings += [warning for one in decoded for warning in one.warnings]
        return example

    def release(self) -> None:
        """Free the samples. What was worked out from them stays."""
        self._audio, self._sources, self._resampled = None, None, {}

    def _reads_sources(self, feature: Feature) -> bool:
        return bool(self._item.sources) and feature.reads_sources
