"""Loads a model with the fastest backend that gives the stock model's values."""

import functools
import logging
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from featshard.errors import FeatshardError
from featshard.extractors.base import DeviceError
from featshard.extractors.neural import backends, reference, runtime, timing, verdicts
from featshard.extractors.neural.backends import STOCK, Backend, SwitchableOps
from featshard.extractors.neural.checkpoint import Unsupported
from featshard.extractors.neural.device import uuid_of
from featshard.extractors.neural.network import Identity, Model, Network
from featshard.extractors.neural.ops import kernel_cache, plain
from featshard.extractors.neural.verdicts import Timing, Verdict
from featshard.util.files import digest, file_digest

_FAR = 1e9  # the error of values that are not finite, or have another shape
_KERNEL_FAULT = re.compile(r"illegal|misaligned|invalid (address|program counter)|launch failure|stack error")
_UNSTEADY_TIMING_SECONDS = 600.0  # how long one holds that was taken on a busy card
log = logging.getLogger("featshard")


class Loaded(NamedTuple):
    model: Model
    backend: Backend
    ops: SwitchableOps | None = None  # None for the stock model


class _Mismatch(Exception):
    pass


def card_of(device: torch.device) -> tuple[str, str]:
    """Return the kind of a device, and which one it is."""
    if device.type != "cuda":
        return device.type, device.type
    return torch.cuda.get_device_name(device), uuid_of(device)


class Selector:
    def __init__(
        self,
        network: Network,
        layers: Sequence[int],
        device: torch.device,
        precision: str,
        identity: Identity,
        batch_seconds: float,
    ) -> None:
        self._network, self._layers, self._device, self._identity = network, layers, device, identity
        self._batch_seconds, (self._kind, self._card) = batch_seconds, card_of(device)
        self._candidates = [
            backend
            for backend in backends.backends_for(device, precision)
            if network.has_kernels or backend.name != "triton"
        ]
        self._exact = self._candidates[-1]
        self._records = verdicts.Records(identity.state_folder)
        self._failures: dict[Backend, Verdict] = {}  # kept only once the card has shown that it works
        self._expected: list[np.ndarray] | None = None
        self._process: reference.ReferenceProcess | None = None

    def reject(self, backend: Backend) -> None:
        """Leave out a backend that gave wrong values for a real batch."""
        self._candidates.remove(backend)

    def load(self, cause: str | None = None) -> Loaded:
        """Where the backend is not the preferred one, say why. `cause` is that of an earlier `reject`."""
        name, loaded = self._identity.name, None
        with ExitStack() as self._cleanups:
            if any(backend.name == "triton" for backend in self._candidates):
                self._cleanups.enter_context(kernel_cache.kept_in(self._identity.state_folder))
            for backend in self._candidates:
                try:
                    loaded = self._load(backend)
                    break
                except torch.OutOfMemoryError:
                    raise FeatshardError(f"{name} does not fit in the GPU's free memory.") from None
                except (MemoryError, FeatshardError):
                    raise
                except Exception as error:  # Triton, its C compiler and each format of weights have their own
                    log.debug("%s failed", backend, exc_info=True)
                    cause = cause or _cause(backend, error)
                    self.require_working_device(backend)
            loaded = loaded or self._load_stock()
        self._process = None
        while self._failures:
            backend, verdict = self._failures.popitem()
            self._records.add(self._key(backend), verdict)
        if cause:
            log.warning("%s runs through %s, which is slower, because %s.", name, loaded.backend, cause)
        log.debug("%s runs through %s on %s", name, loaded.backend, self._device)
        return loaded

    def _load(self, backend: Backend) -> Loaded:
        # Float32 goes first: it shows that the card works, and a small fault could hide in 16 bits' rounding.
        for one in dict.fromkeys([self._exact, backend]):
            self._require_agreement(one)
        ops = SwitchableOps(backends.ops_for(backend, self._device))
        with runtime.computing(self._device, backend.precision):
            model = self._network.load(cast(plain.Plain, ops), self._layers)
            if backend.precision.endswith("16"):  # this centres the keys, and compiles each kernel now
                runtime.to_numpy(model(self._network.test_batch())[-1])
        if backend.name == "triton" and self._plain_is_faster(Loaded(model, backend, ops)):
            log.info("%s is faster in plain PyTorch than with Triton on this card", self._identity.name)
            self._candidates.remove(backend)
            backend = backend._replace(name="plain")
            ops.current = backends.ops_for(backend, self._device)
        return Loaded(model, backend, ops)

    def _load_stock(self) -> Loaded:
        model = self._network.load_stock(str(self._device), self._layers)
        if self._card != "cpu":
            with runtime.computing(self._device):
                found = dict(zip(self._layers, model(self._network.test_batch()), strict=True))
            if any(self._error(n, found[n]) > self._network.tolerance("float32", n) for n in found):
                raise DeviceError(
                    f"even the stock {self._identity.name} gives other values on {self._kind} ({self._card}) "
                    "than on the CPU, so the card may be faulty. Run again on another, or set `device: cpu`."
                )
        return Loaded(model, STOCK)

    def _require_agreement(self, backend: Backend) -> None:
        if backend == ("cpu", "float32") and not self._network.is_native:  # it is the stock model
            return
        key, agrees = self._key(backend), functools.partial(self._agrees, backend)
        if not (verdict := self._failures.get(backend) or self._records.verdict(key, self._card, agrees)):
            with self._noting_a_crash(backend, key):
                verdict = self._verdict(backend, self._compare(backend))
            if agrees(verdict):
                self._records.add(key, verdict)
            else:
                self._failures[backend] = verdict
        if verdict.crash:
            raise _Mismatch(f"{backend} stopped {verdict.card} in an earlier job ({verdict.crash})")
        if not agrees(verdict):
            worst = max(verdict.errors[layer] for layer in self._layers)
            how = "gives no usable values" if worst >= _FAR else f"is off by {worst:.2g}"
            raise _Mismatch(f"beside the stock model, a test batch through {backend} {how}")

    def _agrees(self, backend: Backend, verdict: Verdict) -> bool:
        tolerance = functools.partial(self._network.tolerance, backend.precision)
        return not verdict.crash and all(verdict.errors[n] <= tolerance(n) for n in self._layers)

    def _plain_is_faster(self, loaded: Loaded) -> bool:
        assert loaded.ops
        key = digest(self._key(loaded.backend), max(self._layers))
        if not (found := self._records.timing(key)) or found.expires < time.time():
            try:
                self._require_agreement(loaded.backend._replace(name="plain"))
            except _Mismatch:
                return False
            with (
                self._noting_a_crash(loaded.backend, key),
                runtime.computing(self._device, loaded.backend.precision),
            ):
                speeds = timing.speeds(self._network, loaded.model, loaded.ops, self._batch_seconds)
            if speeds is None:
                return False
            holds = verdicts.DAY if speeds.steady else _UNSTEADY_TIMING_SECONDS
            found = Timing(self._identity.name, self._kind, speeds.by_backend, time.time() + holds)
            self._records.add(key, found)
        return found.speeds["plain"] > found.speeds["triton"]

    @contextmanager
    def _noting_a_crash(self, backend: Backend, key: str) -> Iterator[None]:
        """Spare the next try a kernel that stops the card, unless some card has got through this step."""
        try:
            yield
        except RuntimeError:
            fault = self._device_fault()
            if fault is None or backend.name != "triton" or not _KERNEL_FAULT.search(fault):
                raise
            self._records.refresh()
            earlier = self._records.verdict(key, self._card, functools.partial(self._agrees, backend))
            if earlier or self._records.timing(key):
                raise
            self._records.add(self._key(backend), self._verdict(backend, [], fault))
            raise DeviceError(
                f"{backend} stopped the GPU ({fault}). Run again: they will be left out."
            ) from None

    def require_working_device(self, backend: Backend) -> None:
        """After a fault on a GPU, this process cannot use it again."""
        if fault := self._device_fault():
            kernels = f", or go without the kernels with {backends.TRITON_SWITCH}=0" * (
                backend.name == "triton"
            )
            raise DeviceError(
                f"the GPU {self._card} stopped working ({fault}). "
                f"Run again. If it happens again, leave that node out{kernels}."
            ) from None

    def _device_fault(self) -> str | None:
        try:
            torch.get_device_module(self._device).synchronize(self._device)
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]
        return None

    def _key(self, backend: Backend) -> str:
        return digest(self._identity.revision, self._network.variant, self._kind, list(backend), _software())

    def _verdict(self, backend: Backend, errors: list[float], crash: str = "") -> Verdict:
        return Verdict(self._identity.name, self._kind, str(backend), errors, self._card, time.time(), crash)

    def _compare(self, backend: Backend) -> list[float]:
        network = self._network
        if self._device.type == "cuda" and "transformers" not in sys.modules and network.is_native:
            self._start_reference()
        with runtime.computing(self._device, backend.precision):
            model = network.load(backends.ops_for(backend, self._device), network.all_layers())
            return [self._error(layer, state) for layer, state in enumerate(model(network.test_batch()))]

    def _start_reference(self) -> None:
        if self._expected is None and not self._process:
            self._process = reference.ReferenceProcess(self._network)
            self._cleanups.callback(self._process.close)

    def _error(self, layer: int, state: torch.Tensor) -> float:
        found = runtime.to_numpy(state)
        if self._expected is None:
            self._expected = (
                self._process.values() if self._process else reference.stock_values(self._network)
            )
        expected = self._expected[layer]
        with np.errstate(all="ignore"):
            error = self._network.error(found, expected) if found.shape == expected.shape else _FAR
        return float(f"{error:.3g}") if math.isfinite(error) else _FAR


def _cause(backend: Backend, error: Exception) -> str:
    if isinstance(error, Unsupported | _Mismatch):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{backend} failed ({type(error).__name__}: {last_line:.200})"


@functools.cache
def _software() -> list[str]:
    """Return all that a verdict depends on, beside the model and the card."""
    versions = [str(torch.__version__)]
    for library in ("transformers", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(library))
    return versions + [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
