"""Sets up torch. Import it only where work starts: it takes seconds."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from featshard.errors import FeatshardError

try:
    import torch
    from torch.nn import attention
except ImportError as error:
    raise FeatshardError(
        f"this feature needs PyTorch ({error}). Install featshard's `models` extra."
    ) from None

_SETTINGS_LOCK = threading.RLock()  # torch's switches belong to the whole process


def configured_torch(threads: int | None = None) -> Any:
    """With `threads`, the process is a job's own. Without, it is the caller's, and nothing is changed."""
    if threads:
        torch.set_num_threads(threads)
        with _SETTINGS_LOCK:
            _set_switches(tf32=False)
    return torch


class _Products:
    precision = property(
        lambda _: torch.get_float32_matmul_precision(),
        lambda _, name: torch.set_float32_matmul_precision(name),
    )


def _set_switches(tf32: bool) -> Callable[[], None]:
    """Return a function that sets them back.

    Since torch 2.9, TF32 has two sets of switches, and some code refuses to run where they disagree. The
    older ones also set the newer, so they go first, both ways.
    """
    backends = torch.backends
    switches = [
        (_Products(), "precision", "high" if tf32 else "highest"),
        (backends.cudnn, "allow_tf32", tf32),
        (backends.cudnn, "benchmark", False),
        (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
        (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    ]
    if hasattr(backends, "fp32_precision"):
        for owner in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            switches.append((owner, "fp32_precision", "tf32" if tf32 else "ieee"))
        switches += [
            (owner, "fp32_precision", "ieee") for owner in (backends.mkldnn.matmul, backends.mkldnn.conv)
        ]
    changes = []
    for owner, name, value in switches:
        with suppress(RuntimeError):  # an older switch cannot be read once the caller has used the newer
            changes.append((owner, name, getattr(owner, name), value))
    for owner, name, _, value in changes:
        setattr(owner, name, value)

    def set_back() -> None:
        for owner, name, before, _ in changes:
            setattr(owner, name, before)

    return set_back


class _InFloat32:
    """Threads may compute side by side: the first sets the switches, and the last sets them back."""

    _inside = 0

    def __enter__(self) -> None:
        with _SETTINGS_LOCK:
            if not self._inside:
                self._set_back = _set_switches(tf32=False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with _SETTINGS_LOCK:
            self._inside -= 1
            if not self._inside:
                self._set_back()


_IN_FLOAT32 = _InFloat32()


@contextmanager
def computing(device: Any, precision: str = "float32") -> Iterator[None]:
    """Let `precision` alone decide how work inside is computed. The caller's settings come back after it."""
    device = torch.device(device)
    with _IN_FLOAT32, torch.inference_mode(), ExitStack() as stack:
        if device.type == "cuda" or precision == "tf32":  # threads take turns, but only to queue their work
            stack.enter_context(_SETTINGS_LOCK)
            stack.callback(_set_switches(tf32=precision == "tf32"))
        if device.type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            ways = attention.SDPBackend  # not cuDNN's, which plans anew for each shape
            stack.enter_context(
                attention.sdpa_kernel([ways.FLASH_ATTENTION, ways.EFFICIENT_ATTENTION, ways.MATH])
            )
        yield


def device_of(name: str) -> Any:
    """Give a CUDA device its number: which one is current differs between threads."""
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise FeatshardError(f"PyTorch {torch.__version__} finds no CUDA device. Use the device `cpu`.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def dtype_of(precision: str) -> Any:
    return torch.float32 if precision == "tf32" else getattr(torch, precision)


def place(model: Any, device: str, precision: str) -> Any:
    return model.to(device, dtype_of(precision))


def to_numpy(tensor: Any) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().cpu().numpy()
