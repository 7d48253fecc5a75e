"""What the Snakefile asks: which receipts are wanted, and what each job needs.

Only the target rule's input function plans. Cluster jobs parse the Snakefile too, but never call it.
Receipts are asked for stale tars alone, under a name unique to the run, so the store decides what runs.
"""

import atexit
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from snakemake.io import IOFile

from featshard import config
from featshard.cache.history import History, read_notes
from featshard.config import file as config_file
from featshard.errors import FeatshardError, explain
from featshard.inspection import summary
from featshard.planning.plan import Plan
from featshard.runs import forecast, process, tidy
from featshard.runs.lifecycle import Lifecycle
from featshard.runs.orders import LINKS, Fit, Job, Needs, Orders, Run
from featshard.runs.progress import Progress
from featshard.runs.schedule import Machine
from featshard.store import Store
from featshard.util.files import digest
from featshard.workflow import config_copies, ending, leftovers
from featshard.workflow.cluster import supervise
from featshard.workflow.screen import Screen
from featshard.workflow.signals import STOP

SOURCE = f"{LINKS}/{{run}}/sources/{{source}}"
MODEL = f"{LINKS}/{{run}}/models/{{feature}}"
NAME = config.NAME_PATTERN
_EXTRACTING_RULES = {"extract", "extract_gpu"}
_FITTING_RULES = {"fit": "extract", "fit_gpu": "extract_gpu"}  # each with the rule whose resources it takes


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Leave with our own message. Snakemake would wrap it in a traceback."""
    try:
        yield
    except (FeatshardError, OSError) as error:
        print(ending.PREFIX + explain(error), file=sys.stderr)
        raise SystemExit(1) from None


class Session:
    def __init__(self, workflow: Any, values: Mapping[str, Any]) -> None:
        process.end_start_up()
        self._workflow, self._values = workflow, values
        self._run: Run | None = None
        self._plan: Plan | None = None  # set while a run is at work
        self._targets: list[str] | None = None
        self._needed: dict[str, list[str]] = {}
        self.marker = f"{LINKS}/stores-{digest(str(values.get('output')))}.done"
        _share_resources(workflow)
        if workflow.is_main_process:
            self._screen = Screen(workflow)
            self._last_words = ""
            atexit.register(self._close)

    def targets(self, wildcards: Any) -> list[str]:
        if not self._workflow.is_main_process:  # a job of the workflow that imports this one
            return []
        if self._targets is None:
            with _plain_errors():
                self._targets = self._start()
        return self._targets

    def job_inputs(self, wildcards: Any) -> list[str]:
        job = self._job(wildcards)
        return self._inputs(wildcards, job.features, job.needs)

    def fit_inputs(self, wildcards: Any) -> list[str]:
        return self._inputs(wildcards, [wildcards.feature], self._fit(wildcards).needs)

    def _inputs(self, wildcards: Any, names: list[str], needs: Needs) -> list[str]:
        orders, source, folder = self._orders(wildcards), wildcards.source, SOURCE.format(**wildcards)
        models, jobs = orders.models(source, names, needs), orders.sources[source].jobs
        models += [name for name in names if name not in orders.features]  # out of reach in a dry run
        return [
            f"{folder}/manifest.done",
            *(f"{MODEL}.done".format(run=wildcards.run, feature=name) for name in models),
            *(f"{folder}/{jobs[feature][name].rule}/{feature}/{name}.done" for feature, name in needs.jobs),
            *(
                f"{SOURCE.format(run=wildcards.run, source=fit.source)}/{fit.rule}/{name}.done"
                for name, fit in orders.fits.items()
                if name in needs.fits
            ),
        ]

    def job_environment(self, wildcards: Any) -> str:
        return self._environment(self._orders(wildcards), self._job(wildcards).features)

    def fit_environment(self, wildcards: Any) -> str:
        on_gpu = self._fit(wildcards).rule == "fit_gpu"
        return self._environment(self._orders(wildcards), [wildcards.feature], on_gpu)

    def _environment(self, orders: Orders, names: list[str], needs_torch: bool = False) -> str:
        needs_torch |= any(name not in orders.features for name in names) or any(
            feature.model
            or feature.resources.extras
            or name in orders.on_gpu
            or feature.common.encoding != "npy"
            or ":" in feature.common.extractor
            for name, feature in orders.lineage(names).items()
        )
        return f"../../envs/{'models' if needs_torch else 'base'}.yaml"

    def job_threads(self, wildcards: Any) -> int:
        return self._job(wildcards).threads

    def fit_threads(self, wildcards: Any) -> int:
        return self._fit(wildcards).threads

    def _fit(self, wildcards: Any) -> Fit:
        return self._orders(wildcards).fits[wildcards.feature]

    def comparison_receipts(self, wildcards: Any) -> list[str]:
        self._orders(wildcards)
        assert self._run
        return _job_receipts(self._run, wildcards.source, lambda job: job.rule == "compare")

    def job_receipts(self, wildcards: Any) -> list[str]:
        """Call it once the source's comparisons have ended. The answer then stays."""
        self._orders(wildcards)
        assert self._run
        if (source := wildcards.source) not in self._needed:
            self._needed[source] = _job_receipts(self._run, source, partial(self._run.is_needed, source))
        return self._needed[source]

    def _job(self, wildcards: Any) -> Job:
        return self._orders(wildcards).sources[wildcards.source].jobs[wildcards.feature][wildcards.job]

    def succeeded(self) -> None:
        _cancel_scheduler_timers()
        plan, self._plan = self._plan, None
        if self._run and plan:
            self._progress.stop()
            with _plain_errors():
                warnings = {text: None for note in read_notes(self._run.folder) for text in note.warnings}
                self._life.finish()
                for source in plan.sources:
                    if source.will_publish and (source.store / "dataset.yaml").exists():
                        self._screen.say(summary.of_store(Store(source.store)))
                for warning in warnings:
                    self._screen.say(f"warning: {warning}")

    def failed(self) -> None:
        _cancel_scheduler_timers()
        plan, self._plan = self._plan, None
        if self._run and plan:
            self._progress.stop()
            self._last_words = ending.of_failure(self._submissions, self._screen.full_disk)
            with suppress(OSError):  # the next run does it
                tidy.remove_partials(Path(self._run.orders.output))

    def _close(self) -> None:
        """Snakemake calls no hook after an error of its own, nor in a workflow that imports this one."""
        if self._plan:
            is_done = self._targets and all(Path(path).exists() for path in self._targets)
            self.succeeded() if is_done else self.failed()
        if STOP.was_asked:
            self._last_words = ending.STOPPED
        elif self._screen.full_disk and not self._last_words:
            self._last_words = explain(self._screen.full_disk)
        if self._last_words:
            self._screen.say(ending.PREFIX + self._last_words)

    def _orders(self, wildcards: Any) -> Orders:
        if self._run is None:
            with _plain_errors():
                self._run = Run.load(wildcards.run)
        return self._run.orders

    def _start(self) -> list[str]:
        workflow = self._workflow
        # --dag, --summary and the like have no executor.
        dry = workflow.executor_plugin is None or workflow.dryrun or workflow.touch
        if not dry:
            STOP.listen()
        self._settings = self._config()
        self._life = Lifecycle(self._settings, self._machine(), dry=dry, tidy_more=self._remove_leftovers)
        plan, run = self._life.start()
        self._run, targets = run, _wanted_receipts(plan, run)
        if run.orders.local_gpus and "gpu" not in workflow.global_resources:
            workflow.global_resources["gpu"] = len(run.orders.local_gpus)
        if workflow.dryrun:  # printed at exit, below Snakemake's table of jobs
            self._screen.shorten_dry_run()
            atexit.register(print, f"\n{forecast.describe(plan, run.orders, self._machine())}")
        elif not dry:
            self._screen.say(forecast.describe(plan, run.orders, self._machine()))
            if targets:
                self._begin_work(plan, run)
            else:
                self._life.finish()
        # The marker's record names an earlier run's receipts, which Snakemake would take for changed inputs.
        if not dry:
            workflow.persistence.cleanup_metadata(IOFile(self.marker, rule=None))
        if targets:  # Snakemake passes over missing receipts while a later output exists
            workflow.dag.forcefiles.add(self.marker)
        # With no inputs at all, Snakemake would run the target and not say that nothing is to be done.
        finished = [str(source.store / "dataset.yaml") for source in plan.sources if source.published]
        existing = [path for path in finished if "{" not in path] or [workflow.main_snakefile]
        return targets if targets and not workflow.touch else existing

    def _begin_work(self, plan: Plan, run: Run) -> None:
        self._life.prepare(run)
        Path(LINKS).mkdir(parents=True, exist_ok=True)
        Path(LINKS, run.id).symlink_to(run.folder)
        self._submissions = supervise(self._workflow.executor_plugin, run, self._screen.say)
        self._progress = Progress(plan, run.folder, interval=1 if self._workflow.local_exec else 5)
        self._screen.make_room = self._progress.make_room
        self._progress.start()
        self._plan = plan

    def _remove_leftovers(self, history: History) -> None:
        history.logs = leftovers.rotate_logs(history.logs, self._workflow.logger_manager.get_logfile())
        leftovers.remove(self._settings.output)

    def _config(self) -> config.Config:
        files = [config_copies.original(Path(path)) for path in self._workflow.configfiles]
        for path in filter(None, files):
            config_file.load(path)  # for its checks; Snakemake has already merged the values
        settings = config.parse(self._values, files[-1] if files else None)
        dag = self._workflow.dag_settings
        if dag.forceall or _EXTRACTING_RULES & set(dag.forcerun):
            return replace(settings, run=msgspec.structs.replace(settings.run, redo=settings.run.only or "*"))
        if _FITTING_RULES.keys() & set(dag.forcerun):
            fitted = [n for n, f in settings.features.items() if getattr(f.own, "clusters", 0) and not f.part]
            return replace(settings, run=msgspec.structs.replace(settings.run, redo=fitted))
        return settings

    def _machine(self) -> Machine:
        workflow, resources = self._workflow, self._workflow.resource_settings
        # A dry run hides its executor, but Snakemake gives default resources to remote ones alone.
        remote_dry_run = (
            workflow.dryrun and resources.nodes is not None and resources.default_resources is not None
        )
        cluster = workflow.non_local_exec or remote_dry_run
        return Machine(cluster, sys.maxsize if cluster else resources.cores or 1)


def _share_resources(workflow: Any) -> None:
    """Give the fits the partition, memory and time of extraction, where a profile sets none for them."""
    given = workflow.resource_settings._parsed_overwrite_resources
    for rule, other in _FITTING_RULES.items():
        rule, other = (workflow.modifier.modify_rulename(name) for name in (rule, other))
        if other in given:
            given.setdefault(rule, given[other])


def _wanted_receipts(plan: Plan, run: Run) -> list[str]:
    wanted = []
    for source in plan.sources:
        folder = SOURCE.format(run=run.id, source=source.name)
        certain = _job_receipts(run, source.name, lambda job: not job.if_different)
        compares = any(job.if_different for _, _, job in run.orders.sources[source.name].all_jobs())
        if compares:  # the other jobs need not wait for the comparisons
            wanted += [*certain, f"{folder}/{'index' if source.will_publish else 'extracted'}.done"]
        elif source.will_publish:
            wanted.append(f"{folder}/index.done")
        else:
            wanted += certain
            wanted += [f"{folder}/manifest.done"] if run.orders.sources[source.name].store_manifest else []
    return wanted


def _job_receipts(run: Run, source: str, is_wanted: Callable[[Job], bool]) -> list[str]:
    folder = SOURCE.format(run=run.id, source=source)
    return [
        f"{folder}/{job.rule}/{feature}/{name}.done"
        for feature, name, job in run.orders.sources[source].all_jobs()
        if is_wanted(job)
    ]


def _cancel_scheduler_timers() -> None:
    """Snakemake leaves them running, and Python would wait for them: one `max-jobs-per-timespan`."""
    for thread in threading.enumerate():
        owner = getattr(getattr(thread, "function", None), "__module__", None) or ""
        if isinstance(thread, threading.Timer) and owner.startswith("snakemake.scheduling"):
            thread.cancel()
