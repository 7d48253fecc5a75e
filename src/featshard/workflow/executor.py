"""What featshard adds to any executor that submits jobs: no futile retries, and a stop at a refused job.

Jobs of a workflow that imports this one are left as Snakemake treats them.
"""

import threading
from typing import Any

from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from featshard.workflow.submissions import Job, Submissions, submissions_of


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
