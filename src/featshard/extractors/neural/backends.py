"""The backends that can run a model, the preferred one first."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from featshard.extractors.neural import runtime
from featshard.extractors.neural.ops import cpu, plain

TRITON_SWITCH = "FEATSHARD_TRITON"


class Backend(NamedTuple):
    name: str  # "triton", "plain", "cpu" or "stock"
    precision: str

    def __str__(self) -> str:
        names = {"triton": "Triton kernels", "stock": "transformers"}
        return f"{names.get(self.name, 'plain PyTorch')} in {self.precision}"


# The last resort shares no code with the others: items run one by one, and every copy blocks.
STOCK = Backend("stock", "float32")


def backends_for(device: torch.device, precision: str) -> list[Backend]:
    """Return those to try before `STOCK`. The last is in float32."""
    precisions = dict.fromkeys([precision, "float32"])
    if device.type == "cpu":  # it has no TF32
        return [Backend("cpu", name) for name in precisions if name != "tf32"]
    with_triton = precision.endswith("16") and os.environ.get(TRITON_SWITCH) != "0"
    return [Backend("triton", precision)] * with_triton + [Backend("plain", name) for name in precisions]


def runs_triton(device: torch.device) -> bool:
    return device.type != "cuda" or not (
        torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)
    )


def ops_for(backend: Backend, device: torch.device) -> plain.Plain:
    dtype = runtime.dtype_of(backend.precision)
    if backend.name == "triton":
        if not runs_triton(device):
            raise RuntimeError("they need an NVIDIA card from Ampere on")
        from featshard.extractors.neural.ops.fused import Fused

        return Fused(device, dtype)
    if backend.name == "plain":
        return plain.Plain(device, dtype)
    tests = {torch.float16: "_is_mkldnn_fp16_supported", torch.bfloat16: "_is_mkldnn_bf16_supported"}
    is_native = dtype not in tests or (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, tests[dtype])()
    )
    return (cpu.Cpu if is_native else cpu.Widened)(device, dtype)


def fast_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the precision's type, or float32 on a CPU that would only emulate it."""
    is_emulated = device.type == "cpu" and isinstance(ops_for(Backend("cpu", precision), device), cpu.Widened)
    return torch.float32 if is_emulated else runtime.dtype_of(precision)


class SwitchableOps:
    """Stands for one backend's ops. All take the same weights, so a loaded model can change between them."""

    def __init__(self, ops: plain.Plain) -> None:
        self.current = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    @contextmanager
    def plain(self) -> Iterator[None]:
        before = self.current
        if not _is_too_slow_in_plain(before):
            self.current = plain.Plain(before.device, before.dtype)
        try:
            yield
        finally:
            self.current = before


def _is_too_slow_in_plain(ops: plain.Plain) -> bool:
    return ops.device.type == "cpu" and ops.dtype != torch.float32
