"""Which part of the batches is this process's."""

import gc
import math
import os
import sys
import warnings

import numpy as np

from featshard.training.options import require_count
from featshard.util.extras import optional

# Processes that differ only along such dimensions of a DeviceMesh hold parts of one model, and share batches.
_MODEL_DIMENSIONS = {"tp", "tensor_parallel", "cp", "context_parallel", "pp", "pipeline_parallel"}


class Ranks:
    """What the user leaves open is looked up at each use, until an epoch begins under torch.distributed.

    Lightning and `Trainer` start it, and make their device mesh, only after the user has made the loader.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._is_settled = rank is not None or world_size is not None
        self._known = _completed(rank, world_size) if self._is_settled else _data_parallel()
        self._has_warned = False

    def get(self) -> tuple[int, int]:
        """Return the rank and the world size."""
        if not self._is_settled:
            self._known = _data_parallel() or self._known
        return self._known or (0, 1)

    @property
    def are_known(self) -> bool:
        return bool(self._known or _started())

    def settle(self) -> None:
        self.get()
        self._is_settled = self._known is not None
        if not (self._is_settled or self._has_warned) and os.environ.get("WORLD_SIZE", "1") != "1":
            self._has_warned = True
            warnings.warn(
                "WORLD_SIZE is set but torch.distributed has not started, so every process will load all "
                "items. Call init_process_group first, or pass `rank` and `world_size`.",
                stacklevel=5,
            )


def _data_parallel() -> tuple[int, int] | None:
    """Return this process's rank among the model's replicas, and their number."""
    started, module = _started(), sys.modules.get("torch.distributed.device_mesh")
    if started is None or started[1] == 1 or module is None:
        return started
    candidates = [started]
    # PyTorch lists its meshes nowhere, and each trainer keeps its own somewhere else.
    for mesh in gc.get_referrers(module.DeviceMesh):
        if type(mesh) is module.DeviceMesh and mesh.mesh_dim_names and mesh.size() == started[1]:
            of_data = [name not in _MODEL_DIMENSIONS for name in mesh.mesh_dim_names]
            sizes, own = np.where(of_data, mesh.shape, 1), np.where(of_data, mesh.get_coordinate(), 0)
            candidates.append((int(np.ravel_multi_index(tuple(own), sizes)), int(math.prod(sizes))))
    return min(candidates, key=lambda pair: pair[1])


def _started() -> tuple[int, int] | None:
    distributed = optional("torch.distributed", "torch", "the loader")
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _completed(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if started := _started():
        world_size = started[1] if world_size is None else world_size
        rank = (started[0] if world_size != 1 else 0) if rank is None else rank
    world_size = 1 if world_size is None else world_size
    require_count("world_size", world_size, 1)
    if rank is None and world_size > 1:
        raise ValueError("`world_size` needs `rank`, unless torch.distributed has started")
    require_count("rank", rank := 0 if rank is None else rank, 0)
    if rank >= world_size:
        raise ValueError(f"`rank` is {rank}, but must be below `world_size`, which is {world_size}")
    return int(rank), int(world_size)
