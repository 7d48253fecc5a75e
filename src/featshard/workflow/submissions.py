"""What has become of a run's jobs on a cluster. Our executors write it down, for the run's last lines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featshard.cache.history import TarStatus, read_status
from featshard.planning.record import PlanRecord
from featshard.runs.run import LINKS, Run
from featshard.runs.slurm_queue import job_name

Job = Any  # Snakemake's


@dataclass
class Submissions:
    run: Run
    plans: Mapping[str, Sequence[PlanRecord]]
    say: Callable[[str], None]
    endings: list[str] = field(default_factory=list)  # of the jobs that were given up
    refusal: str = ""
    accepted_rules: set[str] = field(default_factory=set)

    def name(self, job: Job) -> str:
        return job_name(Path(job.log[0] if job.log else job.output[0]).relative_to(LINKS, self.run.id))

    def unmade(self, job: Job) -> list[TarStatus | None]:
        """Return the job's status of each tar that it has still to make, or None where it has left none."""
        names = job.wildcards_dict
        if "job" not in names:  # it makes no tars
            return []
        source, log = names["source"], str(Path(job.log[0]).resolve())
        shards = self.plans[source][-1].jobs[names["feature"]][names["job"]].shards
        found = (
            read_status(self.run.folder, source, tar.feature, n) for n, tars in shards.items() for tar in tars
        )
        return [
            status
            if status and (status.log == log or status.final)
            else None  # a comparison may have written it
            for status in found
            if not (
                status and (status.state == "done" or (status.state == "different" and status.log == log))
            )
        ]

    def is_futile(self, job: Job) -> bool:
        """Say whether the job failed on nothing but bad input, which another try would meet again."""
        if Path(job.output[0]).with_suffix(".final").exists():
            return True
        unmade = self.unmade(job)
        return bool(unmade) and all(status and status.final for status in unmade)


WATCHED: dict[str, Submissions] = {}  # by the run's id


def submissions_of(job: Job) -> Submissions | None:
    return None if job.is_group() else WATCHED.get(job.wildcards_dict.get("run"))
