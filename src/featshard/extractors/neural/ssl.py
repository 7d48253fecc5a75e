"""Hidden states of speech encoders: as they are, pooled, as CTC logits, or as their nearest centroids."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from msgspec import Meta, structs

from featshard.errors import FeatshardError
from featshard.extractors.base import Computed, Context, Extractor, Wait
from featshard.extractors.neural import layers, speech_models
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.defaults import NATIVE_CODECS
from featshard.extractors.neural.generic.network import GENERIC, NO_RULE, Generic, run_probe
from featshard.extractors.neural.generic.record import Request
from featshard.extractors.neural.layers import Layers
from featshard.extractors.neural.pretrained import Pretrained, gpu_batch_seconds, pooled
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
    pooling: Literal["none", "mean"] = "none"
    logits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_layer = isinstance(self.layers, int) or (isinstance(self.layers, list) and len(self.layers) == 1)
        if self.kmeans and not one_layer:
            raise ValueError(
                "`kmeans` needs the one layer that its centroids were fitted on, as in `layers: [6]`"
            )
        if self.logits and (self.layers is not None or self.pooling != "none"):
            raise ValueError("`logits` are those of the last layer's frames. Remove `layers` and `pooling`.")
        if self.kmeans and self.pooling != "none":
            raise ValueError("`kmeans` labels frames. Remove `pooling`.")

    @property
    def request(self) -> Request:
        return Request("logits" if self.logits else "states", self.normalize, self.trust_remote_code)


class Ssl(Pretrained):
    Settings = SslSettings

    def __init__(self, settings: SslSettings, context: Context) -> None:
        self._settings = settings
        self.model = family = _family(settings, context)
        super().__init__(settings, context, family, family.choose_layers(settings.layers))
        self.warnings, self.notes, hop, clock = family.warnings, family.notes, family.hop, family.clock
        if clock.offset is None and (settings.window_seconds or settings.align):
            raise FeatshardError(f"{settings.model} {NO_RULE}. Remove `window_seconds` and `align`.")
        if family.longest and (settings.pooling == "none" or settings.window_seconds or settings.align):
            raise FeatshardError(
                f"the output of {settings.model} has one shape for any audio, so it has no frames in time. "
                "Set `pooling: mean` for one vector, with no `window_seconds` or `align`."
            )
        if settings.align:
            if 0 < (clock.offset or 0) < hop // 2:
                raise FeatshardError(
                    f"{settings.model} pads too little for `align` to set its count. Remove it."
                )
            clock = Clock(family.rate, hop, hop // 2)
        self._has_head, width = settings.logits and family.is_native, family.width
        shape: tuple[int, ...] | None = layers.frame_shape(self.layers, width)
        if self._has_head:  # each language of MMS has a vocabulary of its own
            width, shape = (size := family.checkpoint["vocab_size"]), None if settings.adapter else (size,)
        self.resources = structs.replace(
            MODEL if family.is_native else GENERIC,
            cpu_batch_seconds=family.cpu_batch_seconds,
            gpu_batch_seconds=gpu_batch_seconds(
                family.rate / hop * len(self.layers) * width, 1000 if family.is_native else 240
            ),
        )
        if family.is_native and settings.precision.endswith("16"):
            self.resources = structs.replace(self.resources, gpu_speed=15_000.0)
        self._windows = Windows(settings, family.rate, hop, family.field, family.num_frames)
        self._windows.seconds_at_once = min(self._windows.seconds_at_once, self.resources.gpu_batch_seconds)
        fewest = hop // 2 if settings.align else family.field * family.is_native
        self.input = self._windows.input(max(fewest, family.min_samples), family.max_seconds)
        if family.longest:
            way_out = "its model would drop the rest, so cut the item into segments"
            self.input = structs.replace(
                self.input, max_seconds=family.longest / family.rate, too_long=way_out
            )
        elif clock.offset is None:
            self.input = structs.replace(self.input, too_long="cut the item into segments")
        self._clock, self.fingerprint = clock, family.code
        is_pooled = settings.pooling != "none"
        self.output = Output(frame_shape=shape, framed=not is_pooled, clock=None if is_pooled else clock)
        # Windows and `align` cut frames on the host, so their mean is taken there too.
        self._pools_on_host = is_pooled and bool(settings.window_seconds or settings.align)
        logits = settings.logits and not family.is_native
        self.shares = (
            structs.replace(settings, layers=None, kmeans=None, pooling="none", logits=logits),
            clock,
        )
        self._centroids: np.ndarray | None = None
        self._linear: tuple[Tensor, Tensor] | None = None  # bias and weights of the head or the centroids
        if settings.kmeans:
            self._centroids, found = _read_centroids(Path(settings.kmeans), width)
            self.fingerprint = digest(family.code, found) if family.code else found
            self.output = Output(frame_shape=(1,), clock=clock, dtypes=TOKEN_DTYPES)
        if context.model_is_local and (file := family.adapter_file()):  # a folder's revision leaves these out
            adapter = file_digest(file)
            self.fingerprint, family.variant = digest(self.fingerprint, adapter), [family.variant, adapter]

    @classmethod
    def probe(cls, settings: SslSettings, model: Path, threads: int) -> dict[str, Any]:
        return run_probe(settings.model, settings.request, model, threads)

    def attach(self, member: Extractor, reader: Extractor) -> bool:
        return member.output.framed and super().attach(member, reader)

    def _start(self, waves: Sequence[np.ndarray]) -> Wait:
        inputs = [self._aligned(wave) for wave in waves] if self._settings.align else waves
        wait_for_frames = self._windows.start(self.runner.start, inputs, self.runner.device.type != "cpu")

        def wait() -> list[Computed]:
            computed = wait_for_frames()
            if self._settings.align and self.model.pads_itself:
                counts = [self._clock.frames(len(wave)) for wave in waves]
                computed = [
                    [array[:count] for array, count in zip(arrays, counts, strict=True)]
                    for arrays in computed
                ]
            for place, member in enumerate(self._members):
                if isinstance(member, Ssl) and member._pools_on_host:
                    computed[place] = [array.mean(0, np.float32, keepdims=True) for array in computed[place]]
            return computed

        return wait

    def _aligned(self, wave: np.ndarray) -> np.ndarray:
        """Mirror both ends, as `snip_edges: false` does, so that frame n is centred on hop n."""
        hop, field = self.model.hop, self.model.field
        if self.model.pads_itself:
            return wave
        size = ((self._clock.frames(len(wave)) or 0) - 1) * hop + field
        return np.pad(wave, ((field - hop) // 2, field), "symmetric")[:size]

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        import torch

        rows = self.stacked(states)
        if self._centroids is None and not self._has_head:
            return pooled(rows, packing, "none" if self._pools_on_host else self._settings.pooling)
        bias, weight = self._linear = self._linear or self._load_linear(rows.device)
        if self._has_head:
            return torch.addmm(bias, rows.float(), weight.T), packing
        return torch.addmm(bias, rows.float(), weight.T, alpha=-2).argmin(1, keepdim=True).int(), packing

    def _load_linear(self, device: Any) -> tuple["Tensor", "Tensor"]:
        import torch

        from featshard.extractors.neural import weights

        if self._has_head:
            return weights.ctc_head(self.model.checkpoint.folder, self.model.adapter_file(), device)
        centroids = torch.as_tensor(self._centroids, device=device)
        return centroids.square().sum(1), centroids


def _family(settings: SslSettings, context: Context) -> speech_models.Family:
    checkpoint, name = Checkpoint(context.model), settings.model
    classes = checkpoint.config.get("architectures") or []
    if checkpoint.model_type in NATIVE_CODECS:
        raise FeatshardError(f"{name} is of type {checkpoint.model_type}. Use `extractor: codec`.")
    has_own_code = settings.trust_remote_code and "auto_map" in checkpoint.config
    if settings.logits and not has_own_code and not any("CTC" in one for one in classes):
        saved_as = ", ".join(classes) or "not stated"
        raise FeatshardError(f"{name} has no CTC head (its class is {saved_as}). Remove `logits`.")
    if speech_models.is_native(checkpoint) and not has_own_code:
        family = speech_models.family_of(checkpoint, name, settings.normalize, settings.adapter)
    elif settings.adapter:
        raise FeatshardError(
            f"`adapter` is for MMS, and {name} is of type {checkpoint.model_type}. Remove it."
        )
    else:
        family = Generic(checkpoint, name, settings.request, context)
    if heads := [head for head in classes if head.endswith("ForXVector")]:
        family.warnings.append(
            f"the model is a {heads[0]}, and `ssl` leaves out its head. "
            "For speaker embeddings, use `extractor: speaker`"
        )
    return family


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
