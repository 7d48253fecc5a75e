"""What featshard adds to any executor that submits jobs: no futile retries, and a stop at a refused job.

Jobs of a workflow that imports this one are left as Snakemake treats them.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from featshard.cache.history import Note
from featshard.runs.orders import LINKS, Run
from featshard.runs.slurm_queue import job_name

Job = Any  # Snakemake's


@dataclass
class Submissions:
    """What became of one run's jobs on the cluster."""

    run: Run
    say: Callable[[str], None]
    endings: list[str] = field(default_factory=list)  # of the jobs that were given up
    refusal: str = ""
    accepted_rules: set[str] = field(default_factory=set)

    def name(self, job: Job) -> str:
        return job_name(Path(job.log[0] if job.log else job.output[0]).relative_to(LINKS, self.run.id))

    def unmade(self, job: Job) -> list[Note | None]:
        """Return the job's note on each tar that it has still to make, or None where it has left none."""
        names = job.wildcards_dict
        if "job" not in names:  # it makes no tars
            return []
        source, log = names["source"], str(Path(job.log[0]).resolve())
        shards = self.run.orders.sources[source].jobs[names["feature"]][names["job"]].shards
        notes = (self.run.read_note(source, o.feature, n) for n, orders in shards.items() for o in orders)
        return [
            note if note and (note.log == log or note.final) else None  # a comparison may have written it
            for note in notes
            if not (note and (note.state == "done" or (note.state == "different" and note.log == log)))
        ]

    def is_futile(self, job: Job) -> bool:
        """Say whether the job failed on nothing but bad input, which another try would meet again."""
        if Path(job.output[0]).with_suffix(".final").exists():
            return True
        unmade = self.unmade(job)
        return bool(unmade) and all(note and note.final for note in unmade)


WATCHED: dict[str, Submissions] = {}  # by the run's id


def submissions_of(job: Job) -> Submissions | None:
    return None if job.is_group() else WATCHED.get(job.wildcards_dict.get("run"))


class Supervised(RemoteExecutor):
    """Stands before the plugin's executor. Snakemake retries a failed job while `attempt` allows it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.stopping = threading.Event()
        super().__init__(*arguments, **options)

    def run_job(self, job: Job) -> None:
        if (ours := submissions_of(job)) and ours.refusal:
            self.give_up(job)
        else:
            super().run_job(job)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        job = job_info.job
        if (ours := submissions_of(job)) is None:
            super().report_job_error(job_info, msg, **details)
            return
        self.print_job_error(job_info, msg, **details)
        if job_info.external_jobid is None and msg:
            self.handle_refusal(ours, job, msg)
        else:
            self.handle_failure(ours, job_info, msg or "")

    def handle_refusal(self, ours: Submissions, job: Job, words: str) -> None:
        if job.rule.name in ours.accepted_rules:  # its settings are right, so this may pass
            self.retry_or_give_up(ours, job, f"could not be submitted: {words.strip()}")
        else:
            advice = "The submit command's own message is above. Correct it in the profile, and run again."
            self.stop_submitting(ours, f"{ours.name(job)} could not be submitted. {words.strip()}\n{advice}")
            self.give_up(job)

    def handle_failure(self, ours: Submissions, job_info: Any, words: str) -> None:
        if ours.is_futile(job_info.job):
            self.give_up(job_info.job)
        else:
            self.retry_or_give_up(
                ours, job_info.job, f"failed as job {job_info.external_jobid}. {words}".strip()
            )

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        if ours := submissions_of(job_info.job):
            ours.accepted_rules.add(job_info.job.rule.name)
        super().report_job_submission(job_info, register_job)

    def retry_or_give_up(self, ours: Submissions, job: Job, ending: str, advice: str = "") -> None:
        if ours.refusal or job.attempt > job.restart_times:
            ours.endings.append(f"{ours.name(job)} {ending} {advice}".rstrip())
            self.give_up(job)
        else:
            ours.say(f"{ours.name(job)} {ending} It is tried again.")
            self.workflow.scheduler.error_callback(job)

    def retry_for_free(self, job: Job) -> None:
        job.attempt -= 1
        self.workflow.scheduler.error_callback(job)

    def give_up(self, job: Job) -> None:
        job.attempt = job.restart_times + 1
        self.workflow.scheduler.error_callback(job)

    def stop_submitting(self, ours: Submissions, refusal: str) -> None:
        ours.refusal = ours.refusal or refusal
        self.workflow.scheduler.keepgoing = False

    def pause(self) -> float:
        return float(self.next_seconds_between_status_checks)

    async def sleep(self) -> None:
        self.stopping.wait(self.pause())  # the plugin's own sleep would hold up the run's end

    def stop_polling(self) -> None:
        self.wait = False
        self.stopping.set()
        self.wait_thread.join()  # during a poll, `active_jobs` is empty

    def cancel(self) -> None:
        self.stop_polling()
        super().cancel()

    def shutdown(self) -> None:
        self.stop_polling()
        super().shutdown()
