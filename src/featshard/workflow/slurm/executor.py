"""The Slurm plugin's executor, with featshard's own polling, retries, names and cancelling."""

import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import snakemake_executor_plugin_slurm as plugin

from featshard.runs import slurm_queue
from featshard.runs.slurm_queue import SlurmJob
from featshard.workflow.executor import Supervised
from featshard.workflow.slurm import refusals, requests, states
from featshard.workflow.submissions import WATCHED, Job, Submissions, submissions_of

_TRIES_WHILE_BUSY = 5
_LONGEST_PAUSE = 6  # times `seconds-between-status-checks`


class SlurmExecutor(Supervised, plugin.Executor):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._states = states.States()
        self._growth: dict[Job, requests.Growth] = defaultdict(requests.Growth)
        self._last_to_run: dict[Job, dict[str, Any]] = {}  # the resources of jobs that then ran out of some
        self._reasons: dict[str, str] = {}  # why each job waited at the last poll
        self._clusters: set[tuple[str, str]] = set()  # with the id of the run that uses each
        self._submitting = threading.Lock()  # one at a time, so that a refused job is the last
        self._refused_for: str | None = None
        self._queued: set[Job] = set()
        self._rules_that_ran: set[str] = set()
        self._is_abandoned = False
        self._changed_at = time.monotonic()
        super().__init__(*arguments, **options)

    def run_job_pre(self, job: Job) -> None:
        if ours := submissions_of(job):
            if job.attempt > 1 or job in self._growth:
                job._resources = self._growth[job].resources(job)
            if (ours.run.id, _cluster(job)) not in self._clusters:
                self._clusters.add((ours.run.id, _cluster(job)))
                used = [cluster for run_id, cluster in self._clusters if run_id == ours.run.id]
                slurm_queue.record_clusters(ours.run.folder, used)
        super().run_job_pre(job)

    def run_job(self, job: Job) -> None:
        with self._submitting:
            tries = 0
            while not self.stopping.is_set():
                self._refused_for = None
                super().run_job(job)
                if (words := self._refused_for) is None:
                    return
                tries += not self._queued  # while jobs of ours are out, there is reason to wait
                if tries == _TRIES_WHILE_BUSY:
                    self._refuse(job, words)
                    return
                self.stopping.wait(self.pause())

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        self._changed_at = time.monotonic()
        self._queued.update([job_info.job] if submissions_of(job_info.job) else [])
        super().report_job_submission(job_info, register_job)

    def handle_refusal(self, ours: Submissions, job: Job, words: str) -> None:
        words = refusals.slurms_words(words)
        may_pass = refusals.QUEUE_IS_FULL.search(words) or refusals.IS_BUSY.search(words)
        if may_pass:
            self._refused_for = words  # `run_job` tries again
        else:
            self._refuse(job, words)

    def _refuse(self, job: Job, words: str) -> None:
        ours = WATCHED[job.wildcards.run]
        if accepted := self._last_to_run.pop(job, None):
            ours.say(
                f"{ours.name(job)} may not ask for more ({words.splitlines()[0]}), so it asks as before."
            )
            self._growth[job].hold_at(accepted)
            self.retry_for_free(job)
            return
        is_first = not ours.refusal
        self.stop_submitting(ours, refusals.describe(ours.name(job), job, words))
        if is_first and job.rule.name in self._rules_that_ran:  # the site has changed, and not the profile
            ours.say(f"{ours.refusal}\nThe jobs that were submitted are left to finish.")
        elif is_first:
            self._is_abandoned = True
            self._cancel_our_jobs()
        self.give_up(job)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Replaces the plugin's, which waits for ever on a job that is cancelled, or preempted for good."""
        if others := [info for info in active_jobs if not submissions_of(info.job)]:
            async for info in super().check_active_jobs(others):
                yield info
        active_jobs = [info for info in active_jobs if submissions_of(info.job)]
        for cluster in {_cluster(info.job) for info in active_jobs}:
            infos = {info.external_jobid: info for info in active_jobs if _cluster(info.job) == cluster}
            known = self._states.read(cluster, infos)
            for id, info in infos.items():
                if id in known and self._settle(info, known[id]):
                    self._changed_at = time.monotonic()
                else:
                    yield info

    def pause(self) -> float:
        """Poll less often while nothing happens."""
        shortest = self.workflow.remote_execution_settings.seconds_between_status_checks
        return float(
            min(max(shortest, (time.monotonic() - self._changed_at) / 10), _LONGEST_PAUSE * shortest)
        )

    def _settle(self, info: Any, found: SlurmJob) -> bool:
        """Report a job that has ended or will never start, and say whether it was one."""
        job, log, ours = info.job, Path(info.aux["slurm_logfile"]), WATCHED[info.job.wildcards.run]
        if found.state in ("RUNNING", "COMPLETED"):
            self._rules_that_ran.add(job.rule.name)
        if not states.has_ended(found):
            return self._give_up_waiting(ours, job, found)
        self._queued.discard(job)
        if found.state == "NODE_FAIL" and found.nodes:
            self._failed_nodes.add(found.nodes)
        is_made = found.state == states.FORGOTTEN and all(Path(path).exists() for path in job.output)
        if found.state == "COMPLETED" or is_made:
            if not self.workflow.executor_settings.keep_successful_logs:
                with suppress(OSError):
                    log.unlink()
            self.report_job_success(info)
        else:
            self.print_job_error(info, f"Slurm job {found.id} ended as {found.state}. ", aux_logs=[str(log)])
            self._after_failure(ours, job, found, log)
        return True

    def _give_up_waiting(self, ours: Submissions, job: Job, found: SlurmJob) -> bool:
        if self._is_abandoned and found.state != "COMPLETING":  # it was on its way at the refusal
            slurm_queue.cancel([found])
        earlier, self._reasons[found.id] = self._reasons.get(found.id), found.reason
        if found.reason != earlier and refusals.NEEDS_A_PERSON.search(found.reason):
            ours.say(
                f"warning: {ours.name(job)} waits as Slurm job {found.id}, for the reason {found.reason}."
            )
        # Where a job lists several partitions, the reason is that of only one.
        if (
            found.reason != earlier
            or "," in found.partition
            or not refusals.NEVER_STARTS.fullmatch(found.reason)
        ):
            return False
        slurm_queue.cancel([found])
        self._queued.discard(job)
        self._refuse(job, f"squeue: job {found.id} cannot start: {found.reason}")
        return True

    def _after_failure(self, ours: Submissions, job: Job, ended: SlurmJob, log: Path) -> None:
        where = f"Slurm job {ended.id}; log: {log}"
        if ours.refusal or (ended.state in ("FAILED", states.FORGOTTEN) and ours.is_futile(job)):
            self.give_up(job)
        elif ended.state == "PREEMPTED":
            ours.say(f"{ours.name(job)} was preempted, and is submitted again.")
            self.retry_for_free(job)
        elif ended.state == "TIMEOUT":
            self._ask_for_more(ours, job, ended, "time", "runtime", where)
        elif states.ran_out_of_memory(ended, log):
            key = "mem_mb_per_cpu" if job.resources.get("mem_mb_per_cpu") else "mem_mb"
            self._ask_for_more(ours, job, ended, "memory", key, where)
        else:
            cause = "" if any(ours.unmade(job)) else states.first_error(log)
            self.retry_or_give_up(ours, job, f"ended as {ended.state} ({where}).", cause)

    def _ask_for_more(
        self, ours: Submissions, job: Job, ended: SlurmJob, lack: requests.Lack, key: str, where: str
    ) -> None:
        self._last_to_run[job] = dict(job.resources.items())
        self._growth[job].ran_out_of(lack, job, ended)
        ending = f"ran out of {lack} with `{key}` at {job.resources.get(key, 'the default')} ({where})."
        self.retry_or_give_up(
            ours, job, ending, f"Raise `{key}` for the rule {job.rule.name} in the profile."
        )

    def cancel(self) -> None:
        self.stopping.set()
        with self._submitting:  # a job may be on its way
            self._cancel_our_jobs()
        super().cancel()

    def _cancel_our_jobs(self) -> None:
        for ours in WATCHED.values():
            slurm_queue.cancel(slurm_queue.live_jobs(ours.run.folder) or ())

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        ours = [info for info in active_jobs if submissions_of(info.job)]
        slurm_queue.cancel(SlurmJob(_cluster(info.job), info.external_jobid, "") for info in ours)
        if others := [info for info in active_jobs if not submissions_of(info.job)]:
            super().cancel_jobs(others)


def _cluster(job: Job) -> str:
    return str(next(filter(None, map(job.resources.get, ("cluster", "clusters", "slurm_cluster"))), ""))


_submit_command, _gres_string = plugin.get_submit_command, plugin.set_gres_string


def _with_our_name(job: Job, params: dict[str, Any], settings: Any = None, **options: Any) -> str:
    # The plugin's efficiency report finds the jobs by the one name that it gives them all.
    if (ours := submissions_of(job)) and not settings.efficiency_report:
        params = params | {"run_uuid": "+".join(filter(None, [settings.jobname_prefix, ours.name(job)]))}
    return str(_submit_command(job, params, settings=settings, **options))


def _with_our_gpus(job: Job) -> str:
    return requests.gpu_arguments(job.resources) if submissions_of(job) else str(_gres_string(job))


plugin.get_submit_command, plugin.set_gres_string = _with_our_name, _with_our_gpus
