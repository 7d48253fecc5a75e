"""Reads a checkpoint's tensors by name, without transformers. Only those asked for leave the disk."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from featshard.errors import FeatshardError
from featshard.extractors.neural.checkpoint import WEIGHT_FILES, Unsupported
from featshard.extractors.neural.ops.parts import Convolution, Linear, Norm
from featshard.extractors.neural.ops.plain import Plain

_FORMER_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}


def tensors_in(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a function for each tensor in a file of weights, or in the files that an index lists."""
    if path.suffix == ".json":
        parts = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {name: read for part in parts for name, read in tensors_in(path.with_name(part)).items()}
    if path.suffix == ".safetensors":
        file = safe_open(path, "pt")
        return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: partial(loaded.get, name) for name in loaded}


class Weights:
    def __init__(self, folder: Path, prefix: str, ops: Plain, adapter: Path | None = None) -> None:
        """`prefix` starts the names where the model was saved with a head."""
        self._device, self._dtype = ops.device, ops.dtype
        files = [path for name in WEIGHT_FILES if (path := folder / name).exists()][:1]
        self._tensors = {
            _usual(name.removeprefix(f"{prefix}.")): read
            for path in [*files, *([adapter] if adapter else [])]
            for name, read in tensors_in(path).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def exact(self, name: str) -> Tensor:
        """Return a tensor on the device, in float32. It may be the file's own memory: do not change it."""
        if name not in self._tensors:
            raise Unsupported(f"it has no weight {name}")
        return self._tensors[name]().to(self._device).float().contiguous()

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype).contiguous()

    def bias(self, name: str, size: int) -> Tensor:
        if f"{name}.bias" in self:
            return self.exact(f"{name}.bias")
        return torch.zeros(size, dtype=torch.float32, device=self._device)

    def linear(self, *names: str, scale: float = 1) -> Linear:
        """Several layers with one input become one, with their outputs side by side."""
        weights = [self.exact(f"{name}.weight").flatten(1) for name in names]
        weight = torch.cat(weights) if len(names) > 1 else weights[0]
        bias = torch.cat([self.bias(name, len(part)) for name, part in zip(names, weights, strict=True)])
        return Linear(self.cast(weight if scale == 1 else weight * scale), self.cast(bias * scale))

    def norm(self, name: str, eps: float = 1e-5) -> Norm:
        return Norm(self.cast(self.exact(f"{name}.weight")), self.cast(self.exact(f"{name}.bias")), eps)

    def convolution(self, name: str, stride: int = 1, groups: int = 1, left: int = 0) -> Convolution:
        if f"{name}.weight_g" in self:  # a length for each tap, and a direction
            direction = self.exact(f"{name}.weight_v")
            lengths = direction.square().sum((0, 1), keepdim=True).sqrt()
            weight = direction * (self.exact(f"{name}.weight_g") / lengths)
        else:
            weight = self.exact(f"{name}.weight")
        return Convolution(weight, self.cast(self.bias(name, len(weight))), stride, groups, left)


def _usual(name: str) -> str:
    for ending, usual in _FORMER_NAMES.items():
        if name.endswith(ending):
            return name.removesuffix(ending) + usual
    return name


def ctc_head(folder: Path, adapter: Path | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return its bias and weight, in float32. A language's adapter has its own."""
    weights = Weights(folder, "", Plain(device, torch.float32), adapter)
    if "lm_head.weight" not in weights:
        raise FeatshardError(f"the model in {folder} lacks the weights of its CTC head. Remove `logits`.")
    return weights.exact("lm_head.bias"), weights.exact("lm_head.weight")
