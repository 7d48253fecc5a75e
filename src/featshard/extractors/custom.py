"""A user's extractor, named as `module:Class`. See docs/extractors.md."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
from msgspec import UNSET, Meta, UnsetType, structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Context, Example, Extractor, Wait
from featshard.extractors.records import MARKS, TEXT, Clock, Input, Output, Resources
from featshard.extractors.user import dependencies, loading, options, released, syntax
from featshard.extractors.user.monitor import Monitor
from featshard.extractors.user.observed import Observed
from featshard.extractors.user.watch import Watch
from featshard.format.encodings import Dtype, Kind
from featshard.util.files import digest
from featshard.util.settings import Settings, parse

_ARRAY = "from"  # in a list of inputs: the array of the feature that `from` names
_KINDS: dict[str, Kind] = {name: name for name in get_args(Kind)}
_FRAMES_PER_SECOND = 50  # a guess, for the budget of a batch of arrays


class CustomSettings(Settings, frozen=True, kw_only=True):
    locators = ("target", "options", "folder", "as_stored")  # `Dependencies` stands for them

    target: str
    options: dict[str, Any]  # the class's keyword arguments, and `depends_on`
    folder: str  # of the config
    as_stored: dependencies.AsStored = dependencies.AsStored()


class Declared(Settings, frozen=True, kw_only=True):
    """One of the arrays that a class `returns`. What is not set here is the class's."""

    gives: Kind | None = None
    dtype: Dtype | None = None
    frame_shift: Annotated[float, Meta(gt=0)] | UnsetType | None = UNSET
    pad_value: float | UnsetType = UNSET
    allow_nan: bool | UnsetType = UNSET


def declared_arrays(kind: type) -> dict[str, Declared]:
    """Return the arrays that a class names in `returns`; none where it returns just one."""
    given = getattr(kind, "returns", None)
    if not isinstance(given, Mapping | list | tuple):
        return {}
    arrays = given if isinstance(given, Mapping) else {str(name): {} for name in given}
    declared = {
        str(name): parse(Declared, own, f"{kind.__name__}.returns.{name}") for name, own in arrays.items()
    }
    return {name: structs.replace(one, gives=one.gives or _gives(kind)) for name, one in declared.items()}


def _gives(user: object) -> Kind:
    gives = getattr(user, "gives", None)
    return "array" if not isinstance(gives, str) else _KINDS.get(gives, "array")


class Custom(Extractor):
    Settings = CustomSettings

    def __init__(self, settings: CustomSettings, context: Context) -> None:
        self._monitor = Monitor(context.dependencies) if context.dependencies else None
        self._settings, self._loaded = settings, loading.load_class(settings.target)
        self._released_files = released.files_of(self._loaded.module)
        self._watch, self._root = Watch(self._loaded.file), syntax.import_root(self._loaded.file)
        kind = self._loaded.kind
        self._arguments = options.arguments_for(kind, settings.options)
        try:
            with self._watch:  # with a copy, which it may change
                self._user = user = kind(**options.from_text(options.to_text(self._arguments)))
        except Exception as error:
            raise FeatshardError(
                f"{kind.__name__} cannot be made with the keys {list(self._arguments)} "
                f"({type(error).__name__}: {error}). Correct the class, or the feature's keys."
            ) from None
        self._version = str(getattr(user, "version", ""))
        self._reads = _inputs_of(user, len(context.inputs))
        self._part, self._members = context.part, [self]
        self._declared = declared_arrays(kind).get(context.part, Declared())
        self.fingerprint = digest(self._version, context.part)
        if context.part:
            self.shares = (settings.target, options.to_text(settings.options))
        rate = getattr(user, "sample_rate", None)
        if "audio" in self._reads and (not isinstance(rate, int) or rate <= 0):
            raise FeatshardError(f"{kind.__name__} needs a `sample_rate` attribute, such as 16000.")
        self.input = Input(
            sample_rate=rate if "audio" in self._reads else None,
            min_samples=int(getattr(user, "min_samples", 1)),
            text="text" in self._reads,
            columns=tuple(name for name in self._reads if name not in ("audio", "text", _ARRAY)),
            arrays=len(context.inputs),
            kinds=get_args(Kind),
        )
        self._kind = self._declared.gives or _gives(user)
        self.output = {"text": TEXT, "marks": MARKS}.get(self._kind) or Output(
            frame_shape=None,
            clock=self._clock(context.inputs),
            dtypes=get_args(Dtype),
            pad_value=float(self._stated("pad_value", 0.0)),
            allow_nan=bool(self._stated("allow_nan", False)),
        )
        on_gpu = bool(getattr(user, "prefers_gpu", False))
        self.resources = Resources(
            gpu="prefers" if on_gpu else "able",
            start_seconds=15.0 if on_gpu else 0.5,
            cpu_speed=20.0 if on_gpu else 500.0,
        )

    def find_dependencies(self, known: Mapping[str, Observed]) -> dependencies.Dependencies:
        own = self._settings
        return dependencies.find(
            self._loaded, self._watch, own.options, Path(own.folder), known, own.as_stored
        )

    def as_released(self) -> tuple[released.ReleasedSettings, list[str]]:
        """Return the settings and the fingerprints that the recipes of 0.2 and 0.1 were made from."""
        fingerprints = [digest(code, self._version) for code in released.code_digests(self._released_files)]
        if self._part or self._reads not in (["audio"], ["text"]):
            fingerprints = [f"{fingerprints[0]} {self._part}".strip()]
        settings = released.ReleasedSettings(options=self._arguments)
        # Their jobs were given other values than such options.
        return settings, fingerprints if options.fit_json(self._arguments) else []

    def _run(self, function: Any, *arguments: Any) -> Any:
        loading.prefer(self._root)
        with self._watch:
            result = function(*arguments)
            return list(result) if isinstance(result, Iterator) else result

    def _stated(self, name: str, default: Any = None) -> Any:
        own = getattr(self._declared, name)
        return getattr(self._user, name, default) if own is UNSET else own

    @property
    def _is_counted(self) -> bool:
        """`num_frames` is that of the class's own `frame_shift`."""
        is_array = self._kind == "array"
        return is_array and hasattr(self._user, "num_frames") and self._declared.frame_shift is UNSET

    def _clock(self, inputs: Sequence[Extractor]) -> Clock | None:
        inherited = ((other.output.clock or other.input).sample_rate for other in inputs)
        rate = self.input.sample_rate or next(filter(None, inherited), None)
        if not (rate and (shift := self._stated("frame_shift"))):
            return None
        hop = float(shift) * rate
        counts_itself = self._is_counted and self.input.sample_rate
        clock = Clock(rate, round(hop) if abs(hop - round(hop)) < 1e-6 else hop)
        return Clock(rate, clock.hop, slack=None) if counts_itself else clock

    def join(self, other: "Custom") -> None:
        self._members.append(other)

    def load(self, device: str, threads: int) -> None:
        if hasattr(self._user, "load"):
            self._run(self._user.load, device)

    def num_frames(self, num_samples: int) -> int | None:
        return self._user.num_frames(num_samples) if self._is_counted else None

    def prepare(self, example: Example) -> list[Any]:
        """Arrays are copied: other features share them, and the user's code may write to them."""
        values = []
        for value in example.arrays:
            values.append(np.array(value) if isinstance(value, np.ndarray) else value)
        for name in self._reads[len(values) :]:
            if name == "audio":
                values.append(super().prepare(example).copy())
            else:
                values.append(example.text if name == "text" else example.columns[name])
        return values

    def seconds(self, values: list[Any]) -> float:
        if self.input.sample_rate or self.input.text:
            return super().seconds(values[self._reads.index("audio" if self.input.sample_rate else "text")])
        return len(np.atleast_1d(values[0])) / _FRAMES_PER_SECOND

    def __call__(self, inputs: Sequence[list[Any]]) -> list[Any]:
        return self.start(inputs)()[0]

    def start(self, inputs: Sequence[list[Any]]) -> Wait:
        lists = [list(values) for values in zip(*inputs, strict=True)]
        lengths = list(map(len, lists[self._reads.index("audio")])) if self.input.sample_rate else []
        if isinstance(returned := self._run(self._user, *lists), Mapping | str):
            raise TypeError(
                f"it returned one {type(returned).__name__}; return a list, with a result for each input"
            )
        if self._monitor:
            self._monitor.check(self._watch, self.state_folder)
        computed = [list(map(member._array_in, returned)) for member in self._members]
        if len(computed[0]) != len(inputs):
            raise ValueError(f"it returned {len(computed[0])} arrays for {len(inputs)} inputs")
        for member, arrays in zip(self._members, computed, strict=True):
            for array, length in zip(arrays, lengths, strict=False):
                if (count := member.num_frames(length)) is not None and array.shape[:1] != (count,):
                    raise ValueError(f"its shape is {array.shape}, where `num_frames` says {count} frames")
        return lambda: computed

    def _array_in(self, value: Any) -> Any:
        names = list(value) if isinstance(value, Mapping) else None
        if names is not None and not self._part:
            raise TypeError(f"it returned a dict; give the class the attribute `returns = {names}`")
        if self._part and self._part not in (names or ()):
            found = type(value).__name__ if names is None else f"the keys {names}"
            raise TypeError(f"it returned {found}, where `returns` asks for a dict with {self._part!r}")
        value = value[self._part] if self._part else value
        return _as_array(value) if self._kind == "array" else copy.deepcopy(value)


def _inputs_of(user: object, derived: int) -> list[str]:
    """Return what `__call__` takes, one list for each."""
    reads = getattr(user, "reads", () if derived else "audio")
    if isinstance(reads, list | tuple) and (reads or derived):
        names = [str(name) for name in reads]
    else:
        names = ["audio", "text"] if reads == "both" else ["text"] if reads == "text" else ["audio"]
    return [_ARRAY] * derived + names


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor; NumPy has no bfloat16
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    array = np.array(value)  # a copy: the user's code may reuse its buffer
    if array.dtype.kind not in "biuf":
        way_out = 'for a str, set `gives = "text"`, and for time marks, `gives = "marks"`'
        raise TypeError(f"it returned {array.dtype} values, not real numbers; {way_out}")
    return array
