"""What the Snakefile's rules ask: which files each needs, and with what it runs.

A job's output is a receipt in the run's own folder, asked for only where the plan has that job. So the stores
decide what runs, and not the times of files. A source is planned in this process where nothing has to come
first, and else by the checkpoint `manifest`. A plan that must wait for other work is made again by the
checkpoint `replan`.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake.exceptions import IncompleteCheckpointException

from featshard.config import NAME_PATTERN
from featshard.errors import FeatshardError
from featshard.extraction.gpus import cores_to_book
from featshard.extraction.spec import JobSpec, Needs
from featshard.format.dataset import DATASET_FILE
from featshard.planning.record import FitSpec, PlanRecord
from featshard.runs import tidy
from featshard.runs.run import LINKS, Run
from featshard.util import process
from featshard.util.files import digest
from featshard.workflow import internals, launch, resources
from featshard.workflow.session import Session, plain_errors

if TYPE_CHECKING:
    from featshard.runs.lifecycle import Lifecycle

SOURCE = f"{LINKS}/{{run}}/sources/{{source}}"
NAME = NAME_PATTERN
Wildcards = Any  # Snakemake's


def needs_example_config(workflow: Any, values: Mapping[str, Any]) -> bool:
    """Snakemake merges config files, and a user's config must not inherit the example's."""
    mode = internals.mode(workflow, while_parsing=True)
    return mode.is_main and not (launch.LAUNCHED or mode.config_files or "sources" in values)


class Rules:
    def __init__(self, workflow: Any, values: Mapping[str, Any], checkpoints: Any) -> None:
        process.end_start_up()
        self._workflow, self._checkpoints = workflow, checkpoints
        mode = internals.mode(workflow, while_parsing=True)
        values = launch.LAUNCHED.merged(values) if launch.LAUNCHED else values
        output = Path(str(values.get("output", "results"))).expanduser()
        self._run_id = tidy.new_run_id(output.absolute())
        self._session = Session(workflow, values, self._run_id, mode) if mode.is_main else None
        self._in_jobs: dict[str, PlanRecord] = {}
        self._has_done_files = not re.search(r"[{}]", str(output))  # Snakemake would take those for wildcards
        self.on_submitting_host = values.get("submit_all") is not True
        self.marker = f"{LINKS}/stores-{digest(str(values.get('output')))}.done"
        self.done = f"{output if self._has_done_files else self.marker}/{{source}}.done"
        # With an output that is new in each run, Snakemake compares nothing with what it noted of the last.
        self.done_receipt = f"{self._folder('{source}')}/store.done"

    def resources(self, rule: str) -> dict[str, Any]:
        return resources.of_rule(self._workflow, rule)

    def started(self) -> None:
        if self._session:
            self._session.listen_for_signals()  # the scheduler has just set a handler of its own

    def ended(self) -> None:
        if self._session:
            self._session.end()

    # What is wanted

    def targets(self, wildcards: Wildcards) -> list[str]:
        """Of `all` and `stores`."""
        if not self._session:  # a job of the workflow that imports this one
            return []
        life, session = self._life, self._session
        self._plan_now([source for source in life.selected if self._is_at_hand(source)])
        targets = []
        for source in life.selected:
            session.wanted.setdefault(source, None)
            with suppress(IncompleteCheckpointException):
                self._wanted(source)
            receipts, plan = session.wanted[source], life.plans.get(source, [None])[-1]
            if receipts == [] and plan:
                targets += self._finished(plan)
            elif self._has_done_files and (not life.only or (receipts and plan and plan.is_whole)):
                targets.append(self.done.format(source=source))
            else:
                targets += [f"{self._folder(source)}/extracted.done"] if receipts is None else receipts
                targets.append(self._started)
        session.announce()
        if not any(receipts != [] for receipts in session.wanted.values()) and not life.dry:
            session.end()
        # With no inputs at all, Snakemake would run the target and not say that nothing is to be done.
        return targets or [str(Path(__file__))]

    def _finished(self, plan: PlanRecord) -> list[str]:
        """A store of an earlier release has no such file yet, and gets it with no job."""
        done = Path(self.done.format(source=plan.source))
        dataset = self._life.config.output / plan.source / DATASET_FILE
        if not (self._has_done_files and plan.is_whole):
            return []
        if not done.exists() or done.stat().st_mtime_ns < dataset.stat().st_mtime_ns:
            if self._life.dry:
                return []
            done.touch()
        return [str(done)]

    def store_inputs(self, wildcards: Wildcards) -> list[str]:
        if not self._session:
            return []
        source, life = wildcards.source, self._life
        dataset = str(life.config.output / source / DATASET_FILE)
        with plain_errors():
            if source not in life.config.sources:
                raise FeatshardError(
                    f"{source!r} is no source. Choose from: {', '.join(life.config.sources)}."
                )
            receipts = self.wanted(wildcards) if source in life.selected else []
            if source in life.selected and not life.plans[source][-1].is_whole:
                raise FeatshardError(f"`only` leaves {source!r} unfinished, so {source}.done cannot be made.")
        # Snakemake passes over missing receipts while a later output exists, unless some input is newer.
        return [*receipts, self._started] if receipts else [dataset]

    def wanted(self, wildcards: Wildcards) -> list[str]:
        assert self._session
        try:
            return self._wanted(wildcards.source)
        finally:
            self._session.announce()

    def _wanted(self, source: str) -> list[str]:
        assert self._session
        self._session.wanted.setdefault(source, None)
        plan = self._planned(source)
        receipts = [f"{self._folder(source)}/index.done"] if plan.to_publish else self._job_receipts(plan)
        self._session.wanted[source] = receipts
        return receipts

    # Planning

    def _planned(self, source: str) -> PlanRecord:
        """Return the source's final plan, or raise Snakemake's exception for a checkpoint that has to run."""
        assert self._session
        life, names = self._life, {"run": self._run_id, "source": source}
        if source not in life.plans:
            upstream = self._upstream(source)
            if life.config.run.submit_all or upstream:
                # With its output in place, Snakemake runs the checkpoint only if an input is to be remade.
                is_first = source not in self._session.waiting
                if is_first and not life.config.run.submit_all and all(map(os.path.exists, upstream)):
                    self._mark_as_planned(source)
                self._session.waiting[source] = list(upstream.values()) or ["its job has run (`submit_all`)"]
                self._checkpoints.manifest.get(**names)
            life.take_plan(source) if life.run.plan(source) else self._plan_now([source])
        while (plan := life.plans[source][-1]).waits:
            self._checkpoints.replan.get(**names, round=str(plan.round + 1))
            life.take_plan(source)
        return plan

    def _plan_now(self, sources: list[str]) -> None:
        with plain_errors():
            self._life.plan_now(sources)
            for source in sources:
                self._mark_as_planned(source)

    def _mark_as_planned(self, source: str) -> None:
        receipt = Path(self._folder(source), "manifest.done")
        receipt.parent.mkdir(exist_ok=True)
        os.close(os.open(receipt, os.O_CREAT | os.O_WRONLY, 0o666))

    def _is_at_hand(self, source: str) -> bool:
        settings = self._life.config
        return not (settings.run.submit_all or settings.parents(source) or self._made_by_rules(source))

    def _upstream(self, source: str) -> dict[str, str]:
        """Return the files that must be made before a source is read, each with the words for that."""
        found = {path: f"{path} is made" for path in self._made_by_rules(source)}
        for parent in self._life.config.parents(source):
            assert self._session
            self._session.waiting.setdefault(parent, [])
            try:
                found |= dict.fromkeys(self._wanted(parent), f"{parent} is finished")
            except IncompleteCheckpointException:  # the parent waits too
                self._session.waiting[source] = [f"{parent} is finished"]
                raise
        return found

    def _made_by_rules(self, source: str) -> list[str]:
        paths: list[str] = []
        self._life.config.sources[source].with_paths(lambda path: paths.append(path) or path)  # type: ignore[func-returns-value]
        return list(dict.fromkeys(filter(None, map(self._output_holding, paths))))

    def _output_holding(self, path: str) -> str | None:
        """Return another rule's output that is this path or a folder round it, as that rule spells it."""
        for place in (Path(path), *Path(path).parents[:-1]):
            if Path.cwd().is_relative_to(place):
                break
            for spelled in (os.path.relpath(place), str(place)):
                if internals.is_made_by_a_rule(self._workflow, spelled):
                    return spelled
        return None

    def source_inputs(self, wildcards: Wildcards) -> list[str]:
        is_waiting = self._session and wildcards.source in self._session.waiting
        return [self._started, *self._upstream(wildcards.source)] if is_waiting else []

    def awaited(self, wildcards: Wildcards) -> Iterator[str]:
        if not self._session:
            return
        source, number = wildcards.source, int(wildcards.round)
        yield self._started
        for wait in self._life.plans[source][number - 1].waits:
            if wait.kind == "comparison":
                yield f"{self._folder(source)}/compared.done"
            elif wait.kind == "probe":
                yield f"{self._folder(source)}/probe/{wait.name}.done"
            else:
                if wait.name not in self._life.plans:
                    self._planned(wait.name)
                yield f"{self._folder(wait.name)}/manifest.done"

    # The jobs of a plan

    def comparison_receipts(self, wildcards: Wildcards) -> list[str]:
        return self._job_receipts(self._plan(wildcards), "c")

    def validation_inputs(self, wildcards: Wildcards) -> list[str]:
        receipts = self._job_receipts(self._plan(wildcards)) if self._session else []
        return [f"{SOURCE.format(**wildcards)}/manifest.done", *receipts]

    def _job_receipts(self, plan: PlanRecord, ending: str = "") -> list[str]:
        folder = self._folder(plan.source)
        return [
            f"{folder}/{job.rule}/{first}/{name}.done"
            for first, name, job in plan.all_jobs()
            if name.endswith(ending)
        ]

    def job_inputs(self, wildcards: Wildcards) -> list[str]:
        job = self._job(wildcards)
        return self._inputs(wildcards, job.features if job.computes else [], job.needs)

    def fit_inputs(self, wildcards: Wildcards) -> list[str]:
        return self._inputs(wildcards, [wildcards.feature], self._fit(wildcards).needs)

    def _inputs(self, wildcards: Wildcards, names: list[str], needs: Needs) -> list[str]:
        plan, folder = self._plan(wildcards), SOURCE.format(**wildcards)
        fits = [(plan.fit_sources[name], name) for name in needs.fits if self._session]
        receipts = [f"{self._folder(s)}/{self._planned(s).fits[name].rule}/{name}.done" for s, name in fits]
        if fits and self._session:
            self._session.announce()
        return [
            f"{folder}/manifest.done",
            *(f"{folder}/models/{name}.done" for name in plan.models(names, needs)),
            *(f"{folder}/{plan.jobs[first][name].rule}/{first}/{name}.done" for first, name in needs.jobs),
            *receipts,
        ]

    def job_threads(self, wildcards: Wildcards) -> int:
        job = self._job(wildcards)
        shares_a_card = job.rule == "extract_gpu" and self._plan(wildcards).local_gpus
        return cores_to_book(job.threads) if shares_a_card else job.threads

    def fit_threads(self, wildcards: Wildcards) -> int:
        return self._fit(wildcards).threads

    def planning_environment(self, wildcards: Wildcards) -> None:
        """None of its own: the Python that runs Snakemake makes every plan, as it does at the start."""

    def job_environment(self, wildcards: Wildcards) -> str:
        return _environment(self._plan(wildcards), self._job(wildcards).features)

    def fit_environment(self, wildcards: Wildcards) -> str:
        return _environment(
            self._plan(wildcards), [wildcards.feature], self._fit(wildcards).rule == "fit_gpu"
        )

    def _job(self, wildcards: Wildcards) -> JobSpec:
        return self._plan(wildcards).jobs[wildcards.feature][wildcards.job]

    def _fit(self, wildcards: Wildcards) -> FitSpec:
        return self._plan(wildcards).fits[wildcards.feature]

    def _plan(self, wildcards: Wildcards) -> PlanRecord:
        """Return the round that a job belongs to."""
        source = wildcards.source
        if self._session:
            rounds = self._life.plans[source]
            is_comparing = wildcards.get("job", "").endswith("c")
            return next(plan for plan in rounds if plan.jobs) if is_comparing else rounds[-1]
        if source not in self._in_jobs:
            with plain_errors():
                self._in_jobs[source] = Run.linked(wildcards.run).planned(source)[0]
        return self._in_jobs[source]

    @property
    def _life(self) -> "Lifecycle":
        assert self._session
        return self._session.life(self._is_at_hand)

    @property
    def _started(self) -> str:
        return f"{LINKS}/{self._run_id}/started"

    def _folder(self, source: str) -> str:
        return SOURCE.format(run=self._run_id, source=source)


def _environment(plan: PlanRecord, names: list[str], needs_torch: bool = False) -> str:
    needs_torch |= any(name not in plan.features for name in names) or any(
        feature.model
        or feature.resources.extras
        or name in plan.on_gpu
        or feature.common.encoding != "npy"
        or ":" in feature.common.extractor
        for name, feature in plan.made_for(names).items()
    )
    return f"../../envs/{'models' if needs_torch else 'base'}.yaml"
