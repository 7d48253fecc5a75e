"""Discrete units: the nearest centroid of each frame of another feature."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError, ItemError
from featshard.extractors.base import Context, Example, Extractor, Wait
from featshard.extractors.records import ITEMWISE, TOKEN_DTYPES, Input, Output
from featshard.util.settings import Settings

RUNS = "runs"  # the part that holds the run lengths of deduplicated units
_FRAMES_PER_SECOND = 50  # a guess, where the input has no clock
_BLOCK = 2**21  # distances at a time
_ROUNDING = 2**-20  # float32's scores err by far less than this, times the root of dim and their terms' size


class FitSettings(Settings, frozen=True, kw_only=True):
    source: str | None = None  # None: the first
    hours: Annotated[float, Meta(gt=0, le=1e6)] = 10.0
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class KmeansSettings(Settings, frozen=True, kw_only=True):
    locators = ("clusters", "fit", "centroids")

    clusters: Annotated[int, Meta(ge=2, le=65_536)] | None = None
    fit: FitSettings | None = None
    centroids: Annotated[str, Meta(min_length=1)] | None = None
    dedup: bool = False

    def __post_init__(self) -> None:
        if self.centroids and (self.clusters or self.fit):
            raise ValueError("`centroids` takes the place of `clusters` and `fit`. Remove one or the other.")
        if not (self.centroids or self.clusters):
            raise ValueError("give `clusters`, such as 500, or a .npy file of `centroids`")


def as_frames(array: np.ndarray) -> np.ndarray:
    """Return one vector for each frame. Several layers are joined."""
    if not array.ndim:
        raise ItemError("its input is one number, and `kmeans` needs frames")
    if not np.isfinite(frames := np.asarray(array, np.float32)).all():
        raise ItemError("its input has NaN, which has no nearest centroid")
    return frames.reshape(len(frames), math.prod(frames.shape[1:]))


class Kmeans(Extractor):
    Settings = KmeansSettings
    input = Input(arrays=1)
    resources = ITEMWISE

    @classmethod
    def parts(cls, settings: KmeansSettings) -> tuple[str, ...]:
        return (RUNS,) if settings.dedup else ()

    def __init__(self, settings: KmeansSettings, context: Context) -> None:
        if context.upstream is None:
            raise FeatshardError("`kmeans` needs `from`, with the feature whose frames it labels.")
        assert context.centroids
        given, self._file = context.upstream.output, context.centroids
        if not given.framed or given.encoding:
            raise FeatshardError("`from` must name a feature with frames, such as `ssl` or `mfcc`.")
        dim = None if given.frame_shape is None else math.prod(given.frame_shape)
        if dim and self._file.dim not in (None, dim):
            raise FeatshardError(
                f"the centroids {settings.centroids} have {self._file.dim} values each, and the frames of "
                f"`from` have {dim}. Name the feature that they were fitted on."
            )
        self._upstream, self._dedup, self._is_runs = context.upstream, settings.dedup, context.part == RUNS
        self._members = [self]
        self.shares = self._file.provenance.id
        self.fingerprint = f"{self.shares} {context.part}"
        fitting = [
            name
            for name in TOKEN_DTYPES
            if name == "float32" or np.iinfo(name).max >= self._file.clusters - 1
        ]
        self.output = Output(
            frame_shape=() if self._is_runs else (1,),
            clock=None if settings.dedup else given.clock,
            dtypes=("int32",) if self._is_runs else tuple(fitting),
            frames_per_second=given.expected_frames("", 1.0),
        )
        self.resources = structs.replace(ITEMWISE, cpu_speed=1e9 / self._file.clusters / (dim or 768))

    def join(self, other: "Kmeans") -> None:
        self._members.append(other)

    def centroids(self) -> np.ndarray:
        return self._file.read()

    def load(self, device: str, threads: int) -> None:
        centroids = self.centroids()
        self._nearest = OnCpu(centroids) if device == "cpu" else OnDevice(centroids, device)
        self._dim = centroids.shape[1]

    def num_frames(self, num_samples: int) -> int | None:
        return None if self._dedup else self._upstream.num_frames(num_samples)

    def prepare(self, example: Example) -> np.ndarray:
        if (frames := as_frames(example.array)).shape[1] != self._dim:
            raise ItemError(f"its frames have {frames.shape[1]} values, and the centroids {self._dim}")
        return frames

    def seconds(self, frames: np.ndarray) -> float:
        return len(frames) / _FRAMES_PER_SECOND

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.start(inputs)()[0]

    def start(self, inputs: Sequence[np.ndarray]) -> Wait:
        frames = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
        blocks = np.array_split(frames, 1 + len(frames) * self._file.clusters // self._nearest.block)
        labels = np.concatenate([self._nearest(block) for block in blocks])
        by_item = np.split(labels, np.cumsum([len(frames) for frames in inputs[:-1]], dtype=int))
        computed = [[member.units(each) for each in by_item] for member in self._members]
        return lambda: computed

    def units(self, labels: np.ndarray) -> np.ndarray:
        """Return what is stored of an item's labels; NaN, which no tar takes, if a frame has none."""
        if not (labels >= 0).all():
            return np.full((len(labels), *(self.output.frame_shape or ())), np.nan, np.float32)
        if not self._dedup:
            return labels[:, None]
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        return np.diff(starts, append=len(labels)) if self._is_runs else labels[starts, None]


class OnCpu:
    """float32 finds the nearest centroid, and float64 decides where a second one is as near."""

    block = _BLOCK

    def __init__(self, centroids: np.ndarray) -> None:
        self._centre = centroids.mean(0)  # a large mean would cost float32's low bits
        centred = centroids.astype(np.float64) - self._centre
        self._weights, self._bias = np.ascontiguousarray(-2 * centred.T), np.square(centred).sum(1)
        self._rough_weights, self._rough_bias = (
            self._weights.astype(np.float32),
            self._bias.astype(np.float32),
        )
        self._radius = math.sqrt(self._bias.max())

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        centred, rows = frames - self._centre, np.arange(len(frames))
        scores = centred @ self._rough_weights
        scores += self._rough_bias
        labels = scores.argmin(1)
        lowest, scores[rows, labels] = scores[rows, labels], np.inf
        size = self._radius * (self._radius + 2 * np.sqrt(np.einsum("ij,ij->i", centred, centred)))
        unsure = ~(scores.min(1) - lowest > _ROUNDING * math.sqrt(frames.shape[1]) * size)
        if unsure.any():
            exact = (frames[unsure].astype(np.float64) - self._centre) @ self._weights + self._bias
            labels[unsure] = exact.argmin(1)
        return labels


class OnDevice:
    """In float64, which no setting of TF32 or autocast touches."""

    block = 16 * _BLOCK

    def __init__(self, centroids: np.ndarray, device: str) -> None:
        from featshard.extractors.neural import runtime

        self._torch: Any = runtime.torch
        self._centroids = self._torch.tensor(centroids, dtype=self._torch.float64, device=device)
        self._bias = self._centroids.square().sum(1)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        return np.asarray(self.of_rows(self._torch.tensor(frames, device=self._centroids.device)).cpu())

    def of_rows(self, rows: Any) -> Any:
        """Label a tensor's rows without waiting for the device; -1 for one that is not finite."""
        labels = []
        for block in rows.split(max(1, self.block // max(self._centroids.shape))):
            wide = block.double()
            nearest = self._torch.addmm(self._bias, wide, self._centroids.T, alpha=-2).argmin(1)
            labels.append(nearest.where(wide.sum(1).isfinite(), -1))
        return self._torch.cat(labels)
