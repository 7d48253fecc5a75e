"""Copies between the host and a device. Outside `blocking`, none waits for the work that is queued there."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.base import Computed

WaitForItems = Callable[[], Computed]
_BLOCKING = ContextVar("blocking", default=False)


@contextmanager
def blocking() -> Iterator[None]:
    """Have this thread's copies use neither pinned memory nor streams."""
    token = _BLOCKING.set(True)
    try:
        yield
    finally:
        _BLOCKING.reset(token)


def _is_pinned(device: torch.device) -> bool:
    return device.type == "cuda" and not _BLOCKING.get()


@functools.cache
def _stream(device: torch.device, direction: str) -> Any:
    """Large copies have streams of their own, so that they overlap the computing."""
    return torch.cuda.Stream(device)


def table(values: Any, device: torch.device) -> Tensor:
    """Return a few integers on the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if _is_pinned(device) else tensor.to(device)


def tape(waves: Sequence[np.ndarray], starts: np.ndarray, size: int, device: torch.device) -> Tensor:
    """Return `size` samples on the device, in float32: each wave from its start, and zeros between them."""
    host = torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=_is_pinned(device))
    # Not `torch.cat`: its OpenMP threads would compete with those that decode.
    filled, end = host.numpy(), 0
    for start, wave in zip(starts.tolist(), waves, strict=True):
        filled[end:start] = 0
        filled[start : (end := start + len(wave))] = wave
    filled[end:] = 0
    if not _is_pinned(device):
        return host.to(device)
    computing, copying = torch.cuda.current_stream(device), _stream(device, "up")
    with torch.cuda.stream(copying):
        samples = host.to(device, non_blocking=True)
    computing.wait_stream(copying)
    samples.record_stream(computing)
    return samples


def download(*tensors: Tensor) -> Callable[[], list[np.ndarray]]:
    """Start copies to the host, and return a function that waits for them. Any thread may call it."""
    tensors = tuple(tensor.contiguous() for tensor in tensors)
    device = tensors[0].device
    if not _is_pinned(device):
        tensors = tuple(tensor.cpu() if tensor.is_cuda else tensor for tensor in tensors)
        return lambda: [tensor.numpy() for tensor in tensors]
    hosts = [torch.empty(one.shape, dtype=one.dtype, device="cpu", pin_memory=True) for one in tensors]
    copying, copied = _stream(device, "down"), torch.cuda.Event(blocking=True)  # it sleeps, and spins no core
    copying.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(copying):
        for host, tensor in zip(hosts, tensors, strict=True):
            host.copy_(tensor, non_blocking=True)
            tensor.record_stream(copying)
    copied.record(copying)

    def wait() -> list[np.ndarray]:
        copied.synchronize()
        return [host.numpy() for host in hosts]

    return wait


def download_items(rows: Tensor, packing: Any) -> WaitForItems:
    """Start to fetch packed rows. The wait gives each item's."""
    wait = download(rows)

    def items() -> Computed:
        (values,) = wait()
        return [values[first:end] for first, end in itertools.pairwise(packing.starts.tolist())]

    return items
