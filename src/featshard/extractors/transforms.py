"""`torchaudio`: one of its transforms by name, with that transform's own arguments."""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from featshard.errors import FeatshardError, suggest
from featshard.extractors.base import Context, Example, Extractor
from featshard.extractors.records import FLOAT_DTYPES, TOKEN_DTYPES, Clock, Input, Output, Resources
from featshard.util.extras import optional
from featshard.util.settings import OpenSettings

# The other transforms draw random numbers, take several inputs, or turn spectra back into audio.
_TO_FRAMES = ("Spectrogram", "MelSpectrogram", "MFCC", "LFCC", "SpectralCentroid")
_TO_SAMPLES = ("Preemphasis", "Deemphasis", "PitchShift", "MuLawEncoding")
_OF_AUDIO = (*_TO_FRAMES, *_TO_SAMPLES, "Vad", "Loudness")
_OF_FEATURES = ("ComputeDeltas", "SlidingWindowCmn", "AmplitudeToDB", "MelScale")
_NAN_IN_SILENCE = ("SpectralCentroid", "Loudness")
_WINDOWS = ("hann_window", "hamming_window", "blackman_window", "bartlett_window", "kaiser_window")
_RATE = 16_000
_LOUDNESS_BLOCK = 0.4  # seconds
_FRAMES_PER_SECOND = 100  # a guess, for the budget of a batch of arrays


class TransformSettings(OpenSettings, frozen=True, kw_only=True):
    transform: str

    def __post_init__(self) -> None:
        if self.transform not in (known := (*_OF_AUDIO, *_OF_FEATURES)):
            raise ValueError(f"`transform` is {self.transform!r}. {suggest(self.transform, known)}")


class Transform(Extractor):
    """Items run one by one: in a batch, some transforms take their floor from the loudest item."""

    Settings = TransformSettings
    resources = Resources(extras=True, start_seconds=4.0, cpu_speed=1000.0)

    def __init__(self, settings: TransformSettings, context: Context) -> None:
        self._torch = optional("torch", "torchaudio", "`extractor: torchaudio`")
        self._name, self._device = settings.transform, "cpu"
        rate = settings.options.get("sample_rate", _RATE)
        if not (isinstance(rate, int) and 1000 <= rate <= 768_000):
            raise FeatshardError(f"`sample_rate` is {rate!r}. Give a number of hertz, such as 16000.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self._module = self._made(dict(settings.options), rate)
        self.warnings = [str(each.message) for each in caught if each.category is UserWarning]
        if self._name in _OF_FEATURES:
            self._describe_derived(context.upstream)
        else:
            self._describe(rate)

    def _made(self, options: dict[str, Any], rate: int) -> Any:
        kind = getattr(optional("torchaudio.transforms", "torchaudio", "this feature"), self._name)
        known = inspect.signature(kind).parameters
        options.pop("sample_rate", None)
        if unknown := [key for key in options if key not in known]:
            raise FeatshardError(f"{self._name} has no argument `{unknown[0]}`. {suggest(unknown[0], known)}")
        try:
            return kind(
                **self._arguments(options), **({"sample_rate": rate} if "sample_rate" in known else {})
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refused(error) from None

    def _arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A config names a `window_fn`, also inside `melkwargs` or `speckwargs`. YAML reads `1e3` as text."""
        found = dict(options)
        for key, value in options.items():
            if isinstance(value, Mapping):
                found[key] = self._arguments(value)
            elif isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value):
                found[key] = float(value)
        if "window_fn" in found:
            name = str(found["window_fn"]).removeprefix("torch.").removesuffix("_window") + "_window"
            if name not in _WINDOWS:
                raise FeatshardError(f"`window_fn` is {found['window_fn']!r}. {suggest(name, _WINDOWS)}")
            found["window_fn"] = getattr(self._torch, name)
        return found

    def _describe(self, rate: int) -> None:
        clock, shortest = None, 1
        if self._name in _TO_FRAMES:
            clock, shortest = _frames_of(self._module, rate)
        elif self._name in _TO_SAMPLES:
            clock, shortest = Clock(rate, 1, 0), getattr(self._module, "n_fft", 0) // 2 + 1
        elif self._name == "Loudness":
            shortest = round(_LOUDNESS_BLOCK * rate)
        self.input = Input(sample_rate=rate, min_samples=shortest)
        probe = self._probe((max(rate, shortest),))
        self.output = Output(
            frame_shape=probe.shape[1:],
            framed=probe.ndim > 0,
            clock=clock,
            dtypes=FLOAT_DTYPES if probe.dtype.kind == "f" else TOKEN_DTYPES,
            allow_nan=self._name in _NAN_IN_SILENCE,
            frames_per_second=rate if self._name == "Vad" else 0.0,
        )

    def _describe_derived(self, upstream: Extractor | None) -> None:
        shape = upstream.output.frame_shape if upstream else None
        if not upstream or not upstream.output.framed or (shape is not None and len(shape) != 1):
            raise FeatshardError(f"{self._name} needs `from`, with a feature of shape (frames, dim).")
        self.input = Input(arrays=1)
        shape = shape and self._probe((10, *shape)).shape[1:]
        self.output = structs.replace(upstream.output, frame_shape=shape, dtypes=FLOAT_DTYPES, pad_value=0.0)

    def _probe(self, shape: tuple[int, ...]) -> np.ndarray:
        try:
            (probe,) = self([np.random.default_rng(0).random(shape, np.float32)])
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refused(error) from None
        if probe.dtype.kind == "c":
            raise FeatshardError(f"{self._name} would give complex numbers. Set `power` to 1 or 2.")
        return probe

    def _refused(self, error: Exception) -> FeatshardError:
        cause = str(error).strip().partition("\n")[0]
        return FeatshardError(f"torchaudio's {self._name} refuses these keys ({cause}). Correct them.")

    def load(self, device: str, threads: int) -> None:
        if threads:
            self._torch.set_num_threads(threads)
        self._module, self._device = self._module.to(device), device

    def prepare(self, example: Example) -> Any:
        return example.array if self.input.arrays else super().prepare(example)

    def seconds(self, value: Any) -> float:
        return len(value) / (self.input.sample_rate or _FRAMES_PER_SECOND)

    def __call__(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        from featshard.extractors.neural import runtime

        with runtime.computing(self._device):
            return [self._of(np.asarray(value, np.float32)) for value in values]

    def _of(self, value: np.ndarray) -> np.ndarray:
        """torchaudio has a channel first and time last; a store has time first."""
        time_last = self._name != "SlidingWindowCmn"
        given = self._torch.tensor(value.T if time_last else value, device=self._device)[None]
        result = self._module(given).cpu().numpy()
        if self._name == "Loudness":
            return np.asarray(result if np.isfinite(result) else np.nan, np.float32)
        result = result[0] if result.ndim > value.ndim else result
        return result.T if time_last else result


def _frames_of(module: Any, rate: int) -> tuple[Clock, int]:
    """Return the clock of a transform's STFT, and the fewest samples that it takes."""
    stft = [part for part in module.modules() if hasattr(part, "hop_length")][-1]
    center, size, hop = getattr(stft, "center", True), stft.n_fft, stft.hop_length
    offset = 2 * (stft.pad + size // 2 * center) - size + hop
    mirrored = (
        size // 2 + 1 - 2 * stft.pad if center and getattr(stft, "pad_mode", "reflect") == "reflect" else 1
    )
    return Clock(rate, hop, offset, centred=center), max(1, hop - offset, mirrored)
