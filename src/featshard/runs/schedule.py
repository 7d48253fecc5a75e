"""Turns a plan into jobs. The stale features of a shard share a job where they ask for the same resources."""

import importlib.util
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from featshard.errors import FeatshardError
from featshard.extraction.job import Order
from featshard.features.feature import Feature
from featshard.format.manifest import open_manifest
from featshard.kmeans.fits import PendingFit
from featshard.planning.plan import Plan
from featshard.planning.source_plan import SourcePlan
from featshard.planning.tasks import Action
from featshard.runs.gpus import local_gpus
from featshard.runs.orders import Fit, Job, Needs, Orders, Rule, SourceOrders

_THREADS = 8  # of a job on a cluster, and the most that a model on CPU gains from
_GPU_THREADS = 16
_START_SHARE = 0.1  # of a job's time, under `shards_per_job: auto`
_COMPARE_SPEED = 3000.0  # times real time, for jobs that run no extractor


@dataclass(frozen=True)
class Machine:
    cluster: bool
    cores: int


class _Kind(NamedTuple):
    """What a job asks for."""

    rule: Rule
    shards_per_job: int | str
    if_different: bool = False
    alone: str = ""  # a feature that was under way when a job was killed, which it may have caused
    fits: tuple[str, ...] = ()  # that it waits for


def make_orders(plan: Plan, machine: Machine, *, dry: bool) -> Orders:
    config = plan.config
    wanted = {name for name in config.features if _wants_gpu(plan, name)}
    gpus = local_gpus() if (wanted or plan.fits) and not machine.cluster else []
    required = {name for name in wanted if config.features[name].common.device == "cuda"}
    on_gpu = wanted if machine.cluster or gpus else required
    scheduler = Scheduler(plan, machine, on_gpu, len(gpus))
    sources = {source.name: _source_orders(source, scheduler) for source in plan.sources}
    jobs = [job for source in sources.values() for _, _, job in source.all_jobs()]
    for job in jobs:
        job.threads = scheduler.threads(job, len(jobs))
    orders = Orders(
        output=str(config.output),
        skip=config.run.on_error == "skip",
        max_skipped=config.run.max_skipped,
        features=plan.features,
        on_gpu=sorted(on_gpu | _labelled_beside(plan, on_gpu)),
        local_gpus=gpus,
        sources=sources,
        fits={fit.features[0]: scheduler.fit(fit, sources[fit.source]) for fit in plan.fits},
    )
    if not (dry or machine.cluster or gpus):
        names = [name for name, fit in orders.fits.items() if fit.rule == "fit_gpu"]
        names += [
            n for job in jobs if job.rule == "extract_gpu" and not job.if_different for n in job.features
        ]
        if names:
            raise FeatshardError(
                f"feature {min(required & set(orders.lineage(names)))!r} has `device: cuda`, but this "
                "machine shows no GPU. Use `--profile slurm`, check CUDA_VISIBLE_DEVICES, "
                "or set `device: cpu`."
            )
    return orders


def _wants_gpu(plan: Plan, name: str) -> bool:
    device = plan.config.features[name].common.device
    prefers = name in plan.unreachable or plan.features[name].resources.gpu == "prefers"
    return device == "cuda" or (device == "auto" and prefers)


def _labelled_beside(plan: Plan, on_gpu: set[str]) -> set[str]:
    """Return the units that use a GPU where their job has one. On CPU they would hold up the model."""
    return {
        name
        for name, feature in plan.features.items()
        if feature.centroids and feature.common.device == "auto" and on_gpu & set(plan.config.lineage(name))
    }


def _source_orders(source: SourcePlan, scheduler: "Scheduler") -> SourceOrders:
    jobs: dict[str, dict[str, Job]] = {name: {} for name in source.tasks}
    for job in scheduler.jobs(source):
        first, orders = next(iter(job.shards.items()))
        jobs[orders[0].feature][f"{first:06d}{'c' * (job.rule == 'compare')}"] = job
    scheduler.link(source, jobs)
    before = None if source.has_readers else open_manifest(source.store)
    is_same_root = before is None or before.source.root == source.scan.source.root
    return SourceOrders(
        folders={name: str(folder) for name, folder in source.folders.items()},
        check_audio=source.scan.stamps is not None,
        former_roots=source.former_roots,
        store_manifest=source.manifest_changed and not source.has_readers and is_same_root,
        to_publish=source.to_publish,
        held=source.held,
        jobs=jobs,
    )


def _is_stored_whole(source: SourcePlan, name: str) -> bool:
    """Say whether all of a feature's tars are there once its certain jobs have ended."""
    if name not in source.tasks or source.put_off[name]:
        return False
    return all(task.action != "compare" for task in source.tasks[name].values())


@dataclass
class Scheduler:
    plan: Plan
    machine: Machine
    on_gpu: Collection[str]
    gpus: int  # of a local run
    _paces: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict, init=False)

    def jobs(self, source: SourcePlan, shards_per_job: int | str | None = None) -> Iterator[Job]:
        groups: dict[_Kind, dict[int, list[Order]]] = {}
        for name, tasks in source.tasks.items():
            for number, task in tasks.items():
                for kind in self._kinds(source, name, number):
                    kind = kind._replace(shards_per_job=shards_per_job or kind.shards_per_job)
                    order = Order(name, task.afresh, task.same_items and not kind.if_different)
                    groups.setdefault(kind, {}).setdefault(number, []).append(order)
        for kind, shards in groups.items():
            whole = self._job(source, kind, dict(sorted(shards.items())))
            for numbers in self._split(source, whole, kind.shards_per_job):
                yield self._job(source, kind, {n: shards[n] for n in numbers})

    def _job(self, source: SourcePlan, kind: _Kind, shards: dict[int, list[Order]]) -> Job:
        job = Job(kind.rule, shards, if_different=kind.if_different)
        if inputs := {made for name in job.features for made in self.plan.config.lineage(name)[1:]}:
            for number, orders in shards.items():
                inputs -= {made for o in orders for made in self._computed(source, o.feature, number)[0]}
            job.needs = Needs(tuple(sorted(inputs)), fits=kind.fits)
        return job

    def link(self, source: SourcePlan, jobs: dict[str, dict[str, Job]]) -> None:
        """Make each job wait for those that write the tars which it reads."""
        config = self.plan.config
        if not any(config.features[name].common.upstream for name in source.tasks):
            return
        named = {(first, name): job for first, own in jobs.items() for name, job in own.items()}
        writers = {
            (order.feature, number): key
            for key, job in named.items()
            if not job.if_different
            for number, orders in job.shards.items()
            for order in orders
        }
        for job in (job for job in named.values() if job.rule.startswith("extract")):
            read = [
                (
                    config.features[self._computed(source, order.feature, number)[0][-1]].common.upstream,
                    number,
                )
                for number, orders in job.shards.items()
                for order in orders
            ]
            awaited = {writers[name, n] for name, n in read if name and (name, n) in writers}
            job.needs = structs.replace(job.needs, jobs=tuple(sorted(awaited)))

    def fit(self, fit: PendingFit, orders: SourceOrders) -> Fit:
        """A fit reads its sample from tars where the source stores its input, and else computes it."""
        config, source = self.plan.config, next(s for s in self.plan.sources if s.name == fit.source)
        name, *inputs = config.lineage(fit.features[0])
        computed = list(takewhile(lambda made: not _is_stored_whole(source, made), inputs))
        read = set(inputs[: len(computed) + 1])
        jobs = [
            (f, n) for f, n, job in orders.all_jobs() if read & set(job.features) and not job.if_different
        ]
        needs = Needs(tuple(inputs[len(computed) :]), tuple(jobs), self._fits_of(inputs[0]))
        # Not every cluster has GPUs, and not every install has PyTorch.
        has_gpu = any(made in self.on_gpu for made in inputs) or (
            self.gpus and importlib.util.find_spec("torch")
        )
        may_use_it = has_gpu and config.features[name].common.device == "auto"
        if may_use_it or any(made in self.on_gpu for made in [name, *computed]):
            return Fit("fit_gpu", fit.source, self.threads(Job("extract_gpu", {}), 1), needs)
        return Fit("fit", fit.source, min(_THREADS, self.machine.cores), needs)

    def _fits_of(self, name: str) -> tuple[str, ...]:
        lineage = set(self.plan.config.lineage(name)) if self.plan.fits else set()
        return tuple(fit.features[0] for fit in self.plan.fits if lineage & set(fit.features))

    def _computed(self, source: SourcePlan, name: str, shard: int) -> tuple[list[str], Action]:
        """Return a feature with those of its inputs that its job may compute, and what the job must do."""
        config, action = self.plan.config, source.tasks[name][shard].action
        computed = [name]
        while action != "repack" and (upstream := config.features[computed[-1]].common.upstream):
            task = source.tasks.get(upstream, {}).get(shard) or source.put_off.get(upstream, {}).get(shard)
            if upstream in source.tasks and (task is None or task.action == "repack"):
                break
            if task and task.action == "extract":
                action = "extract"
                if shard in source.tasks[upstream] and self._comes_earlier(source, upstream, shard, computed):
                    break
            computed.append(upstream)
        return computed, action

    def _comes_earlier(self, source: SourcePlan, upstream: str, shard: int, readers: list[str]) -> bool:
        """Say whether an input has a job of its own: its readers wait for a fit, or alone need a GPU."""
        (kind,) = self._kinds(source, upstream, shard)
        needs_gpu = any(name in self.on_gpu for name in readers)
        return kind.fits != self._fits_of(readers[0]) or (needs_gpu and kind.rule != "extract_gpu")

    def _kinds(self, source: SourcePlan, name: str, shard: int) -> list[_Kind]:
        config, (computed, action) = self.plan.config, self._computed(source, name, shard)
        size = config.features[computed[-1]].common.shards_per_job or config.run.shards_per_job
        if action == "repack":
            return [_Kind("repack", size)]
        # A feature on CPU joins the job that makes its input.
        rule: Rule = "extract_gpu" if any(other in self.on_gpu for other in computed) else "extract"
        alone = computed[-1] if self.plan.history.was_killed(source.name, name, shard) else ""
        extracting = _Kind(rule, size, action == "compare", alone, self._fits_of(name))
        return [_Kind("compare", size), extracting] if action == "compare" else [extracting]

    def _split(self, source: SourcePlan, whole: Job, size: int | str) -> list[Sequence[int]]:
        numbers = list(whole.shards)
        if isinstance(size, int):
            return [numbers[first : first + size] for first in range(0, len(numbers), size)]
        start, work = self.costs(source, whole)
        least = math.ceil(start * (1 - _START_SHARE) / _START_SHARE / (work / len(numbers)))
        count = max(1, len(numbers) // max(1, least))
        if not self.machine.cluster:  # whole rounds of jobs, so that no GPU or core idles at the end
            slots = self._slots(whole)
            count = min(len(numbers), max(slots, count // slots * slots))
        return [
            numbers[len(numbers) * job // count : len(numbers) * (job + 1) // count] for job in range(count)
        ]

    def costs(self, source: SourcePlan, job: Job) -> tuple[float, float]:
        """Return the seconds of a job's start and of its work: as measured, or else as guessed."""
        sizes, item_seconds = source.scan.sizes, source.scan.seconds / source.scan.items or 10.0
        if job.rule in ("repack", "compare"):
            return 1.0, sum(sizes[number] for number in job.shards) * item_seconds / _COMPARE_SPEED
        start, work = 0.5, 0.0
        for name in job.features:
            items = sum(
                sizes[n] for n, orders in job.shards.items() if any(o.feature == name for o in orders)
            )
            if (source.name, name) not in self._paces:  # it goes through the times of all shards
                self._paces[source.name, name] = self._pace(source, name)
            own_start, speed = self._paces[source.name, name]
            start, work = max(start, own_start), work + items * item_seconds / speed
        return start, work

    def _pace(self, source: SourcePlan, name: str) -> tuple[float, float]:
        if (feature := self.plan.features.get(name)) is None:
            return 15.0, 5000.0
        if timings := self.plan.history.timings_of(feature.recipe):
            working = sum(max(timing.wall - timing.startup, 1e-3) for timing in timings)
            return max(timing.startup for timing in timings), sum(t.audio for t in timings) / working
        made = [feature, *(other for other in list(feature.lineage())[1:] if other.name not in source.tasks)]
        speeds = [f.resources.gpu_speed if f.name in self.on_gpu else f.resources.cpu_speed for f in made]
        return max(other.resources.start_seconds for other in made), min(speeds)

    def _features(self, job: Job) -> list[Feature]:
        known = (self.plan.features[name] for name in job.features if name in self.plan.features)
        return [made for feature in known for made in feature.lineage() if made.name not in job.needs.stored]

    def _is_light(self, job: Job) -> bool:
        """Say whether threads each take an item, so that any number of them gives the same values."""
        return job.rule in ("repack", "compare") or all(f.resources.itemwise for f in self._features(job))

    def _slots(self, job: Job) -> int:
        if job.rule == "extract_gpu":
            return max(1, self.gpus)
        return self.machine.cores if self._is_light(job) else math.ceil(self.machine.cores / _THREADS)

    def threads(self, job: Job, all_jobs: int) -> int:
        cores = self.machine.cores
        if self.machine.cluster:
            return _THREADS if job.rule == "extract_gpu" or not self._is_light(job) else _THREADS // 2
        if job.rule == "extract_gpu":
            return max(1, min(_GPU_THREADS, cores // self._slots(job)))
        if self._is_light(job):
            return max(1, min(_THREADS, cores // all_jobs))
        return max(
            1, cores // self._slots(job)
        )  # never by the number of jobs: a model's last bits depend on it
