"""How many processes a job has the cores and the memory for."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from featshard.cache.target import Target
from featshard.extraction.spec import JobSpec
from featshard.features.feature import with_inputs

_CORES_BESIDE_A_GPU = 4  # of each process: they decode about as much as one interpreter can launch
_MARGIN = 1.5  # later batches may take more memory than the first
_CUDA_CONTEXT = 1 << 30


def most_processes(job: JobSpec, target: Target, cores: int) -> int:
    """Return the number that the cores allow, before anything has been measured."""
    if job.rule == "extract_gpu":
        return min(len(job.shards), math.ceil(cores / _CORES_BESIDE_A_GPU))
    made = with_inputs([target.features[name] for name in job.features]).values() if job.computes else ()
    # A model on CPU has threads of its own, and its last bits depend on their number.
    has_model = any(
        one.model and not one.resources.itemwise and one.name not in job.needs.stored for one in made
    )
    return 1 if has_model else min(len(job.shards), cores)


def processes_in_memory(cores: int, granted: int | None) -> int:
    """Return how many processes like this one fit, with this one. `granted` is the job's limit in bytes."""
    import psutil

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    # Other jobs on this machine have a claim to what is free, as they have to its cores.
    ours = peak + psutil.virtual_memory().available * min(1.0, cores / (os.cpu_count() or 1))
    count = min(ours, granted or math.inf, *_cgroup_limits()) // (_MARGIN * peak)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        held = torch.cuda.memory_reserved() + _CUDA_CONTEXT
        needed = _MARGIN * (torch.cuda.max_memory_reserved() + _CUDA_CONTEXT)
        count = min(count, (torch.cuda.mem_get_info()[0] + held) // needed)
    return max(1, int(count))


def _cgroup_limits() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    yield int(Path(f"/sys/fs/cgroup/{controllers}/{level}/{name}").read_text())
