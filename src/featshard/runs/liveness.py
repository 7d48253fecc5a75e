"""Tells whether the job behind an unfinished status is still there. Jobs can outlive their run."""

from pathlib import Path
from typing import Literal

from featshard.cache.history import TarStatus, run_folders
from featshard.runs import lock, slurm_queue


class Liveness:
    def __init__(self, output: Path) -> None:
        self.run_is_active = lock.is_held(output)
        queues = {folder.resolve(): slurm_queue.live_jobs(folder) for folder in run_folders(output)}
        self._queues = {folder: jobs for folder, jobs in queues.items() if jobs is not None}
        self.in_slurm = sum(map(len, self._queues.values()))

    def of(self, status: TarStatus) -> Literal["running", "waiting"] | None:
        """Return None where the job has ended."""
        log, may_be_at_work = Path(status.log), self.run_is_active
        for folder, jobs in self._queues.items():
            if log.is_relative_to(folder):
                states = {job.name.rpartition("+")[2]: job.state for job in jobs}
                state = states.get(slurm_queue.job_name(log.relative_to(folder)))
                if state and not status.final:  # a status of failure is then that of an earlier try
                    return "running" if state in slurm_queue.AT_WORK else "waiting"
                may_be_at_work = any("." not in name for name in states)  # the plugin's names tell no shard
        return "running" if status.state == "started" and (may_be_at_work or lock.is_locked(log)) else None
