"""What a job asks Slurm for: its GPU, and more memory or time once it has run out of that."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from snakemake.iocontainers import ResourceList

from featshard.runs import slurm_queue
from featshard.runs.slurm_queue import SlurmJob
from featshard.workflow.submissions import Job

Lack = Literal["memory", "time"]
_LACK_OF: dict[str, Lack] = {"mem_mb": "memory", "mem_mb_per_cpu": "memory", "runtime": "time"}


def gpu_arguments(resources: Mapping[str, Any]) -> str:
    """Return sbatch's words for `gres`, `gpu` and `gpu_model`.

    The plugin would refuse a type with a `-`, and send `--gpus` beside a GPU in `gres`, which Slurm refuses.
    """
    gres, model, count = str(resources.get("gres") or ""), resources.get("gpu_model"), resources.get("gpu")
    words = [f"--gres={gres}"] if gres else []
    if count and not any(part.partition(":")[0] == "gpu" for part in gres.split(",")):
        words.append(f"--gpus={model}:{count}" if model else f"--gpus={count}")
    return "".join(f" {shlex.quote(word)}" for word in words)


@dataclass
class Growth:
    """How often one job has run out of each thing, and the most that its partition gives."""

    times: Counter[Lack] = field(default_factory=Counter)
    ceilings: dict[str, int] = field(default_factory=dict)

    def ran_out_of(self, lack: Lack, job: Job, ended: SlurmJob) -> None:
        self.times[lack] += 1
        self.ceilings = self.ceilings or ceilings(ended, job.threads)

    def hold_at(self, accepted: Mapping[str, Any]) -> None:
        """Slurm has refused more, for a limit that `sinfo` does not show."""
        self.ceilings = {key: accepted[key] for key in _LACK_OF if isinstance(accepted.get(key), int)}

    def resources(self, job: Job) -> ResourceList:
        """In a profile's formula for memory or time, `attempt` counts only the lacks of that."""
        resources, first = dict(job.resources.items()), _evaluate(job, attempt=1)
        for key, lack in _LACK_OF.items():
            if isinstance(first.get(key), int):
                attempt = 1 + self.times[lack]
                by_formula = _evaluate(job, attempt)[key] if attempt > 1 else first[key]
                wanted = by_formula if by_formula != first[key] else first[key] * attempt
                resources[key] = max(first[key], min(wanted, self.ceilings.get(key, wanted)))
        return ResourceList(fromdict=resources)


def _evaluate(job: Job, attempt: int) -> dict[str, Any]:
    resources = job.rule.expand_resources(job.wildcards_dict, job.input, attempt, skip_evaluation={"tmpdir"})
    return dict(resources.items())


def ceilings(job: SlurmJob, threads: int) -> dict[str, int]:
    query = ("--noheader", "--exact", f"--partition={job.partition}", "--format=%m|%l")
    rows = [line.split("|") for line in slurm_queue.ask("sinfo", job.cluster, *query) or () if "|" in line]
    most: dict[str, int] = {}
    if memory := max((int(size) for size, _ in rows if size.isdigit()), default=0):
        most |= {"mem_mb": memory, "mem_mb_per_cpu": memory // threads}
    if rows and all(":" in limit for _, limit in rows):  # and not "infinite"
        most["runtime"] = max(minutes(limit) for _, limit in rows)
    return most


def minutes(limit: str) -> int:
    """Read `[[DAYS-]HOURS:]MINUTES:SECONDS`."""
    parts = reversed(limit.replace("-", ":").split(":")[:-1])
    return sum(int(part) * size for part, size in zip(parts, (1, 60, 24 * 60), strict=False))
