"""The extractor interface. An extractor only computes: decoding, batching and writing are done for it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta

from featshard.audio import Audio
from featshard.errors import FeatshardError, ItemError
from featshard.extractors.records import Input, Output, Resources
from featshard.extractors.user.dependencies import Dependencies
from featshard.format.centroids import Centroids
from featshard.items import MarkFile
from featshard.util import settings

_CHARACTERS_PER_SECOND = 15


class DeviceError(FeatshardError):
    """The GPU is at fault, and no item. This process cannot go on with it; another try may."""


class NeedsProbe(FeatshardError):
    """What the extractor gives is known only once `Extractor.probe` has run, and `Context` has its record."""

    def __init__(self, key: str) -> None:
        super().__init__("its frame rate, shape and size are not known until a job has probed its model")
        self.key = key  # of all that decides the record


class NamedModel(settings.Settings, frozen=True, kw_only=True):
    """Settings with a `model`, which the plan pins to a revision and a job fetches."""

    locators: ClassVar[tuple[str, ...]] = ("model", "revision")
    needs_weights: ClassVar[bool] = True
    needs_tokenizer: ClassVar[bool] = False

    model: Annotated[str, Meta(min_length=1)]
    revision: str | None = None


class ModelSettings(NamedModel, frozen=True, kw_only=True):
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"


@dataclass(frozen=True)
class Context:
    """What a feature's settings name, found."""

    model: Path | None = None  # the folder of the model that the settings name
    inputs: "tuple[Extractor, ...]" = ()  # of the features that `from` names
    like: "Extractor | None" = None  # of the feature that a setting `like` names
    part: str = ""  # which of an extractor's several arrays this feature is
    centroids: Centroids | None = None
    model_revision: str = field(default="", kw_only=True)
    model_is_local: bool = field(default=False, kw_only=True)
    probed: Mapping[str, Any] | None = field(default=None, kw_only=True)  # see `NeedsProbe`
    dependencies: Dependencies | None = field(default=None, kw_only=True)  # of a user's class, as planned

    @property
    def upstream(self) -> "Extractor | None":
        return self.inputs[0] if self.inputs else None


class Example(msgspec.Struct):
    """One item, with what the extractor's `Input` asks for. Other features share its arrays: change none."""

    audio: Audio | None = None
    sources: Sequence[Audio] = ()  # of a mixture
    text: str = ""
    columns: Mapping[str, Any] = {}
    mark_file: MarkFile | None = None
    arrays: list[Any] = []  # of the features in `from`: each an array, str or marks
    warnings: list[str] = []  # an extractor may add to them
    resampled: dict[int, np.ndarray] = {}
    channels: int | None = None  # of `channel: all`. The engine splits them, so an extractor sees one.

    @property
    def array(self) -> np.ndarray:
        return self.arrays[0]

    def wave(self, rate: int) -> np.ndarray:
        """Return the samples at `rate`. An item is resampled once for all features."""
        assert self.audio is not None
        if rate not in self.resampled:
            self.resampled[rate] = self.audio.at(rate)
        return self.resampled[rate]


# One feature's arrays for a batch: or strs, or lists of marks, as its `Output` says.
# An ItemError in place of one refuses its item.
Computed = list[Any]
Wait = Callable[[], list[Computed]]  # the extractor's own, those that joined it, and then those attached


class Extractor:
    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    version: ClassVar[int] = 1  # raise it when the values change, so that stores are redone

    input: Input
    output: Output
    resources: Resources = Resources()
    fingerprint: str | None = None  # of all that decides the values, beside the settings and the model
    shares: Hashable | None = None  # where it is equal, extractors take one input, and `join` in one pass
    warnings: Sequence[str] = ()  # about the settings; shown with the plan
    notes: Sequence[str] = ()  # how it runs, where the user cannot know; shown with the plan too
    # Samples on each side, beyond which nothing touches a frame. With it, long audio is computed in blocks.
    reach: int | None = None
    stored_dtype = "float32"  # set before `load`; an extractor may cast to it early, on its device
    state_folder: Path | None = None  # set before `load`: where a job may leave files for later jobs

    def __init__(self, settings: Any, context: Context) -> None:
        """Work out the attributes above, from the model's config files but not its weights."""

    @classmethod
    def parts(cls, settings: Any) -> tuple[str, ...]:
        """Name what it gives beside its own feature. Each is a feature NAME_PART, built with `context.part`.

        The part belongs in the `fingerprint`. With `shares` and `join`, one pass computes them all.
        """
        return ()

    @classmethod
    def probe(cls, settings: Any, model: Path, threads: int) -> dict[str, Any]:
        """Run the model on CPU, and return, in JSON's types, what `__init__` raised NeedsProbe for."""
        raise NotImplementedError

    def can_join(self, other: "Extractor") -> bool:
        return self.shares is not None and (type(self), self.shares) == (type(other), other.shares)

    def join(self, other: Self) -> None:
        """Compute `other`'s arrays too. This comes before `load`, and `other` is never loaded."""
        raise NotImplementedError

    def attach(self, member: "Extractor", reader: "Extractor") -> bool:
        """Offer to compute `reader`, which is made from `member`'s arrays, while those are on the device.

        `member` is this extractor or one that joined it. This comes before `load`. After True, `reader` is
        never loaded, and each `Wait` gives its arrays too, after the members' and in the order of the calls.
        """
        return False

    def load(self, device: str, threads: int) -> None:
        """Get ready to compute on "cpu" or a CUDA device."""

    def num_frames(self, num_samples: int) -> int | None:
        """Predict the first axis's length; None if it cannot be known."""
        return self.output.clock.frames(num_samples) if self.output.clock else None

    def prepare(self, example: Example) -> Any:
        """Return the input for an item, or raise ItemError. This runs in many threads, after `load`."""
        wave = example.wave(self.input.sample_rate or 0)
        self.check(wave)
        return wave

    def check(self, wave: np.ndarray) -> None:
        """Raise ItemError for a waveform that cannot be computed, before it joins a batch."""
        if len(wave) < self.input.min_samples:
            raise ItemError(
                f"the audio is too short: {len(wave)} samples at {self.input.sample_rate} Hz, "
                f"where one frame needs {self.input.min_samples}"
            )
        if (most := self.input.max_seconds) and (seconds := self.seconds(wave)) > most:
            limit = f"this feature takes at most {most:.0f} s"
            raise ItemError(f"it lasts {seconds:.1f} s, and {limit}; {self.input.too_long}")

    def seconds(self, value: Any) -> float:
        """Return what an input counts in a batch's budget."""
        return len(value) / (self.input.sample_rate or _CHARACTERS_PER_SECOND)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """Return one array, str or list of marks per input, in order, each as if it were computed alone."""
        raise NotImplementedError

    def start(self, values: Sequence[Any]) -> Wait:
        """Start a batch, and return a function that waits for it. A GPU works while the next is built."""
        computed = [self(values)]
        return lambda: computed
