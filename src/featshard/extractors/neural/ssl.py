"""Hidden states of speech encoders, or their nearest centroids."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Computed, Context, Wait
from featshard.extractors.neural import layers, speech_models
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.layers import Layers
from featshard.extractors.neural.pretrained import Pretrained, gpu_batch_seconds
from featshard.extractors.neural.windows import Windows, WindowSettings
from featshard.extractors.records import MODEL, TOKEN_DTYPES, Clock, Output
from featshard.util.files import checksum, digest, file_digest

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.packing import Packing


class SslSettings(WindowSettings, frozen=True, kw_only=True):
    locators = (*WindowSettings.locators, "kmeans")

    layers: Layers = None
    normalize: bool | None = None  # None: as the checkpoint says
    align: bool = False
    kmeans: str | None = None
    adapter: Annotated[str, Meta(pattern=r"^[\w-]{1,64}$")] | None = None  # a language of MMS

    def __post_init__(self) -> None:
        super().__post_init__()
        one_layer = isinstance(self.layers, int) or (isinstance(self.layers, list) and len(self.layers) == 1)
        if self.kmeans and not one_layer:
            raise ValueError(
                "`kmeans` needs the one layer that its centroids were fitted on, as in `layers: [6]`"
            )


class Ssl(Pretrained):
    Settings = SslSettings

    def __init__(self, settings: SslSettings, context: Context) -> None:
        self._settings = settings
        self.model = family = speech_models.family_of(
            Checkpoint(context.model), settings.model, settings.normalize, settings.adapter
        )
        super().__init__(settings, context, family, layers.choose(settings.layers, family.depth))
        self.warnings, hop = family.warnings, family.hop
        self.resources = structs.replace(
            MODEL,
            cpu_batch_seconds=family.cpu_batch_seconds,
            gpu_speed=15_000.0 if settings.precision.endswith("16") else MODEL.gpu_speed,
            gpu_batch_seconds=gpu_batch_seconds(family.rate / hop * len(self.layers) * family.width, 1000),
        )
        self._windows = Windows(settings, family.rate, hop, family.field, family.num_frames)
        self._windows.seconds_at_once = min(self._windows.seconds_at_once, self.resources.gpu_batch_seconds)
        self.input = self._windows.input(hop // 2 if settings.align else family.field, family.max_seconds)
        clock = Clock(family.rate, hop, hop // 2 if settings.align else family.frame_offset)
        self.output = Output(frame_shape=layers.frame_shape(self.layers, family.width), clock=clock)
        self.shares = structs.replace(settings, layers=None, kmeans=None)
        self._centroids: np.ndarray | None = None
        self._codebook: tuple[Tensor, Tensor] | None = None
        if settings.kmeans:
            self._centroids, self.fingerprint = _read_centroids(Path(settings.kmeans), family.width)
            self.output = Output(frame_shape=(1,), clock=clock, dtypes=TOKEN_DTYPES)
        if context.model_is_local and (file := family.adapter_file()):  # a folder's revision leaves these out
            adapter = file_digest(file)
            self.fingerprint, family.variant = digest(self.fingerprint, adapter), [family.variant, adapter]

    def num_frames(self, num_samples: int) -> int:
        if self._settings.align:
            return (num_samples + self.model.hop // 2) // self.model.hop
        return self.model.num_frames(num_samples)

    def _start(self, waves: Sequence[np.ndarray]) -> Wait:
        inputs = [self._aligned(wave) for wave in waves] if self._settings.align else waves
        wait = self._windows.start(self.runner.start, inputs, self.runner.device.type != "cpu")
        if not (self._settings.align and self.model.pads_itself):
            return wait
        counts = [self.num_frames(len(wave)) for wave in waves]
        return lambda: [
            Computed([array[:count] for array, count in zip(arrays, counts, strict=True)])
            for arrays, _ in wait()
        ]

    def _aligned(self, wave: np.ndarray) -> np.ndarray:
        """Mirror both ends, as `snip_edges: false` does, so that frame n is centred on hop n."""
        hop, field = self.model.hop, self.model.field
        if self.model.pads_itself:
            return wave
        size = (self.num_frames(len(wave)) - 1) * hop + field
        return np.pad(wave, ((field - hop) // 2, field), "symmetric")[:size]

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        import torch

        rows = self.stacked(states)
        if self._centroids is None:
            return rows, packing
        if self._codebook is None:
            centroids = torch.as_tensor(self._centroids, device=rows.device)
            self._codebook = centroids.square().sum(1), centroids.T
        squares, columns = self._codebook
        return torch.addmm(squares, rows.float(), columns, alpha=-2).argmin(1, keepdim=True).int(), packing


def _read_centroids(path: Path, width: int) -> tuple[np.ndarray, str]:
    try:
        data = path.read_bytes()
        centroids = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except FileNotFoundError:
        raise FeatshardError(f"the centroids {path} do not exist. Correct `kmeans`.") from None
    except ValueError:
        raise FeatshardError(
            f"{path} is not a .npy array, and pickles are never loaded. "
            "Save the centroids with `numpy.save(FILE, kmeans.cluster_centers_)`."
        ) from None
    if centroids.shape[1:] != (width,) or not len(centroids) or centroids.dtype.kind != "f":
        raise FeatshardError(
            f"{path} holds {centroids.dtype} {centroids.shape}; it must be floats (units, {width})."
        )
    if not np.isfinite(centroids).all():
        raise FeatshardError(f"{path} holds NaN or infinite values. Fit the centroids again.")
    return centroids.astype(np.float32), f"{checksum(data):016x}"
