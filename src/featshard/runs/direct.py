"""A run's steps one after another in this process, in place of Snakemake: for tests and benchmarks."""

from functools import cache

from featshard.config import Config
from featshard.errors import FeatshardError
from featshard.extraction.job import Allocation, run_job
from featshard.extraction.spec import Needs
from featshard.kmeans.job import fit_centroids
from featshard.planning.record import Machine, PlanRecord
from featshard.runs import planning, stages, status
from featshard.runs.lifecycle import Lifecycle


def build(config: Config, threads: int = 1, *, may_fork: bool = False) -> None:
    """Bring the stores up to date, or raise FeatshardError."""
    life, succeeded = Lifecycle(config, Machine(cluster=False, cores=threads), dry=False), False
    try:
        life.start(lambda source: not config.parents(source))
        life.plan_now(life.selected)
        steps = _Steps(life, may_fork)
        for source in life.selected:
            steps.build(source)
        succeeded = True
    finally:
        life.finish(succeeded=succeeded)


class _Steps:
    """Runs each job once, after those that it needs."""

    def __init__(self, life: Lifecycle, may_fork: bool) -> None:
        self._life, self._run, self._may_fork = life, life.run, may_fork
        self._job, self._fit, self.build = cache(self._run_job), cache(self._run_fit), cache(self._build)

    def _build(self, source: str) -> None:
        plan = self._plan(source)
        self._run_all(plan, "")
        if plan.to_publish:
            stages.publish_store(self._run, source, stages.validate_source(self._run, source))

    def _plan(self, source: str) -> PlanRecord:
        for parent in self._life.config.parents(source):
            self.build(parent)
        self._life.plan_now([source])
        while (plan := self._life.plans[source][-1]).waits:
            for other in (wait.name for wait in plan.waits if wait.kind == "source"):
                self._plan(other)
            self._run_all(plan, "c")
            for name in (wait.name for wait in plan.waits if wait.probe):
                stages.fetch(self._run, source, name)
                stages.probe(self._run, source, name, self._life.machine.cores)
            planning.plan_as_job(self._run, source, plan.round + 1)
            self._life.take_plan(source)
        return plan

    def _run_all(self, plan: PlanRecord, ending: str) -> None:
        made = [
            self._job(plan.source, first, name) for first, name, _ in plan.all_jobs() if name.endswith(ending)
        ]
        if not all(made):
            raise FeatshardError(status.failures(self._run.folder))

    def _run_job(self, source: str, first: str, name: str) -> bool:
        plan, target = self._run.planned(source)
        job = plan.jobs[first][name]
        is_ready = not job.computes or self._prepare(plan, job.features, job.needs)
        return is_ready and run_job(
            job, target, Allocation(self._life.machine.cores, owns_process=self._may_fork)
        )

    def _run_fit(self, source: str, name: str) -> bool:
        fit = self._plan(source).fits[name]
        plan, target = self._run.planned(source)
        if is_ready := self._prepare(plan, [name], fit.needs):
            fit_centroids(target, name, self._life.machine.cores, fit.rule == "fit_gpu", fit.needs.stored)
        return is_ready

    def _prepare(self, plan: PlanRecord, features: list[str], needs: Needs) -> bool:
        for name in plan.models(features, needs):
            stages.fetch(self._run, plan.source, name)
        has_inputs = all(self._job(plan.source, *job) for job in needs.jobs)
        return has_inputs and all(self._fit(plan.fit_sources[name], name) for name in needs.fits)
