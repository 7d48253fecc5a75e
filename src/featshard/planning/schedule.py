"""Turns a source's plan into jobs. A shard's stale features share a job where their resources are alike."""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import structs

from featshard.cache.history import History
from featshard.config import Config
from featshard.config.features import lineage
from featshard.errors import FeatshardError
from featshard.extraction.gpus import local_gpus
from featshard.extraction.spec import JobSpec, Needs, Rule, TarSpec
from featshard.features.feature import Feature, with_inputs
from featshard.kmeans.fits import PendingFit
from featshard.planning.record import FitSpec, Machine
from featshard.planning.source_plan import SourcePlan

_THREADS = 8  # of a job on a cluster, and the most that a model on CPU gains from
_GPU_THREADS = 16
_START_SHARE = 0.1  # of a job's time, under `shards_per_job: auto`
_COMPARE_SPEED = 3000.0  # times real time, for jobs that run no extractor
Jobs = dict[str, dict[str, JobSpec]]  # a job's first feature -> its name -> the job


class _Kind(NamedTuple):
    """Tars of one kind may share a job."""

    rule: Rule
    shards_per_job: int | str
    alone: str = ""  # a feature that was under way when a job was killed, which it may have caused
    fits: tuple[str, ...] = ()  # that it waits for
    stage: int = (
        0  # how many jobs come before it, one after another. -1: the source is planned again after it.
    )


class _Placement(NamedTuple):
    kind: _Kind
    computed: frozenset[str]  # the feature, and those of its inputs that its job may compute
    read: frozenset[str]  # the inputs that it takes from their tars


class Scheduler:
    def __init__(self, plan: SourcePlan, config: Config, history: History, machine: Machine) -> None:
        self._plan, self._config, self._history, self._machine = plan, config, history, machine
        wanted = {name for name in plan.configs if self._wants_gpu(name)}
        self.gpus = local_gpus() if (wanted or plan.fits) and not machine.cluster else []
        required = {name for name in wanted if plan.configs[name].common.device == "cuda"}
        self._on_gpu = wanted if machine.cluster or self.gpus else required
        self._pace, self._fits_of = cache(self._measured_pace), cache(self._awaited_fits)
        self._placements: dict[tuple[str, int], _Placement] = {}

    def _wants_gpu(self, name: str) -> bool:
        device = self._plan.configs[name].common.device
        prefers = name in self._plan.unavailable or self._plan.features[name].resources.gpu == "prefers"
        return device == "cuda" or (device == "auto" and prefers)

    def on_gpu(self) -> list[str]:
        """With the units that use a GPU where their job has one. On CPU they would hold up the model."""
        beside = {
            name
            for name, feature in self._plan.features.items()
            if feature.centroids and feature.common.device == "auto" and self._on_gpu & feature.lineage.keys()
        }
        return sorted(self._on_gpu | beside)

    def jobs(self, shards_per_job: int | str | None = None) -> Jobs:
        """The name of a job that planning waits for ends in `c`."""
        groups: dict[_Kind, dict[int, list[TarSpec]]] = {}
        for name, tasks in self._plan.tasks.items():
            for number, task in tasks.items():
                kind = self._place(name, number).kind
                kind = kind._replace(shards_per_job=shards_per_job or kind.shards_per_job)
                groups.setdefault(kind, {}).setdefault(number, []).append(
                    TarSpec(name, task.afresh, task.same_items)
                )
        named: dict[tuple[str, str], JobSpec] = {}
        for kind, shards in groups.items():
            whole = self._job(kind, dict(sorted(shards.items())))
            for numbers in self._split(whole, kind.shards_per_job):
                first = shards[numbers[0]][0].feature
                named[first, f"{numbers[0]:06d}{'c' * (kind.stage < 0)}"] = self._job(
                    kind, {n: shards[n] for n in numbers}
                )
        self._link(named)
        jobs: Jobs = {}
        for (first, name), job in named.items():
            job.threads = self._threads(job, max(len(named), len(self._config.sources)))
            jobs.setdefault(first, {})[name] = job
        return jobs

    def require_gpu_for(self, jobs: Jobs, fits: dict[str, FitSpec]) -> None:
        names = [name for name, fit in fits.items() if fit.rule == "fit_gpu"]
        names += [
            n
            for own in jobs.values()
            for job in own.values()
            if job.rule == "extract_gpu"
            for n in job.features
        ]
        if names and not (self._machine.cluster or self.gpus):
            name = min(self._on_gpu & {made for name in names for made in lineage(self._plan.configs, name)})
            raise FeatshardError(
                f"feature {name!r} has `device: cuda`, but this machine shows no GPU. "
                "Use `--profile slurm`, check CUDA_VISIBLE_DEVICES, or set `device: cpu`."
            )

    def _job(self, kind: _Kind, shards: dict[int, list[TarSpec]]) -> JobSpec:
        job = JobSpec(kind.rule, shards)
        if inputs := {made for name in job.features for made in lineage(self._plan.configs, name)[1:]}:
            for number, tars in shards.items():
                inputs -= {made for tar in tars for made in self._place(tar.feature, number).computed}
            job.needs = Needs(tuple(sorted(inputs)), fits=kind.fits)
        return job

    def _link(self, named: dict[tuple[str, str], JobSpec]) -> None:
        """Make each job wait for those that write the tars which it reads."""
        if not any(self._plan.configs[name].common.inputs for name in self._plan.tasks):
            return
        tars = {
            key: [(tar.feature, n) for n, own in job.shards.items() for tar in own]
            for key, job in named.items()
        }
        writers = {tar: key for key in named for tar in tars[key]}
        for key, job in named.items():
            read = [(other, number) for name, number in tars[key] for other in self._place(name, number).read]
            job.needs = structs.replace(
                job.needs, jobs=tuple(sorted({writers[t] for t in read if t in writers}))
            )

    def _place(self, name: str, shard: int) -> _Placement:
        if (name, shard) in self._placements:
            return self._placements[name, shard]
        placement = self._placement(name, shard)
        if len(self._plan.configs) > 1:
            self._placements[name, shard] = placement
        return placement

    def _placement(self, name: str, shard: int) -> _Placement:
        """A feature joins the job that computes its inputs, unless it alone needs a GPU or a fit."""
        plan, task = self._plan, self._plan.tasks[name][shard]
        computed, read, earlier = [name], set(), []
        for made in computed if task.action == "extract" else ():
            for other in plan.configs[made].common.inputs:
                if other not in plan.tasks and plan.inherits_all(other, shard):
                    read.add(other)
                elif other not in plan.tasks or shard in plan.put_off[other]:  # it gets no tar in this run
                    computed += [other] * (other not in computed)
                elif other not in read:
                    read.add(other)
                    if shard in plan.tasks[other] and plan.tasks[other][shard].action == "extract":
                        earlier.append((other, self._place(other, shard)))
        size = plan.configs[computed[-1]].common.shards_per_job or self._config.run.shards_per_job
        rule: Rule = "extract_gpu" if self._on_gpu.intersection(computed) else "extract"
        if task.action != "extract":
            rule = rule if task.action == "adopt" else task.action
            return _Placement(_Kind(rule, size, stage=-task.is_in_doubt), frozenset(computed), frozenset())
        kinds, fits = {placement.kind for _, placement in earlier}, self._fits_of(name)
        if len(kinds) == 1 and (kind := min(kinds)).fits == fits and rule in ("extract", kind.rule):
            read -= {other for other, _ in earlier}
            return _Placement(
                kind, frozenset(computed).union(*(one.computed for _, one in earlier)), frozenset(read)
            )
        alone = computed[-1] if self._history.was_killed(plan.name, name, shard) else ""
        stage = max((kind.stage + 1 for kind in kinds), default=0)
        return _Placement(_Kind(rule, size, alone, fits, stage), frozenset(computed), frozenset(read))

    def fit(self, fit: PendingFit, jobs: Jobs) -> FitSpec:
        """A fit reads its sample from tars where the source stores its input, and else computes it."""
        plan, name = self._plan, fit.features[0]
        inputs, computed, read = lineage(plan.configs, name)[1:], [name], set()
        for made in computed:
            for other in plan.configs[made].common.inputs:
                read.add(other)
                if other not in computed and (other not in plan.tasks or plan.put_off[other]):
                    computed.append(other)
        awaited = [
            (first, n) for first, own in jobs.items() for n, job in own.items() if read & set(job.features)
        ]
        needs = Needs(
            tuple(one for one in inputs if one not in computed), tuple(awaited), self._fits_of(inputs[0])
        )
        # Not every cluster has GPUs, and not every install has PyTorch.
        has_gpu = self._on_gpu.intersection(inputs) or (self.gpus and importlib.util.find_spec("torch"))
        if (has_gpu and plan.configs[name].common.device == "auto") or self._on_gpu.intersection(computed):
            return FitSpec("fit_gpu", self._threads(JobSpec("extract_gpu", {}), 1), needs)
        return FitSpec("fit", min(_THREADS, self._machine.cores), needs)

    def _awaited_fits(self, name: str) -> tuple[str, ...]:
        made = set(lineage(self._plan.configs, name))
        return tuple(fit.features[0] for fit in self._plan.fits if made & set(fit.features))

    def _split(self, whole: JobSpec, size: int | str) -> Iterator[Sequence[int]]:
        numbers = list(whole.shards)
        if isinstance(size, int):
            return (numbers[first : first + size] for first in range(0, len(numbers), size))
        start, work = self.costs(whole)
        least = math.ceil(start * (1 - _START_SHARE) / _START_SHARE / (work / len(numbers)))
        count = max(1, len(numbers) // max(1, least))
        if not self._machine.cluster:  # whole rounds of jobs, so that no GPU or core idles at the end
            slots = self._slots(whole)
            count = min(len(numbers), max(slots, count // slots * slots))
        return (
            numbers[len(numbers) * job // count : len(numbers) * (job + 1) // count] for job in range(count)
        )

    def costs(self, job: JobSpec) -> tuple[float, float]:
        """Return the seconds of a job's start and of its work: as measured, or else as guessed."""
        sizes, item_seconds = self._plan.scan.sizes, self._plan.scan.seconds / self._plan.scan.items or 10.0
        if not job.computes:
            return 1.0, sum(sizes[number] for number in job.shards) * item_seconds / _COMPARE_SPEED
        start, work = 0.5, 0.0
        for name in job.features:
            items = sum(
                sizes[n] for n, tars in job.shards.items() if any(tar.feature == name for tar in tars)
            )
            own_start, speed = self._pace(name)
            start, work = max(start, own_start), work + items * item_seconds / speed
        return start, work

    def _measured_pace(self, name: str) -> tuple[float, float]:
        if (feature := self._plan.features.get(name)) is None:
            return 15.0, 5000.0
        if timings := self._history.timings_of(feature.recipe):
            working = sum(max(timing.wall - timing.startup, 1e-3) for timing in timings)
            return max(timing.startup for timing in timings), sum(t.audio for t in timings) / working
        made = [
            other
            for other in feature.lineage.values()
            if other is feature or other.name not in self._plan.tasks
        ]
        speeds = [f.resources.gpu_speed if f.name in self._on_gpu else f.resources.cpu_speed for f in made]
        return max(other.resources.start_seconds for other in made), min(speeds)

    def _features(self, job: JobSpec) -> list[Feature]:
        known = (self._plan.features[name] for name in job.features if name in self._plan.features)
        return [made for name, made in with_inputs(known).items() if name not in job.needs.stored]

    def _is_light(self, job: JobSpec) -> bool:
        """Say whether threads each take an item, so that any number of them gives the same values."""
        return not job.computes or all(feature.resources.itemwise for feature in self._features(job))

    def _slots(self, job: JobSpec) -> int:
        if job.rule == "extract_gpu":
            return max(1, len(self.gpus))
        return self._machine.cores if self._is_light(job) else math.ceil(self._machine.cores / _THREADS)

    def _threads(self, job: JobSpec, all_jobs: int) -> int:
        cores = self._machine.cores
        if self._machine.cluster:
            return _THREADS if job.rule == "extract_gpu" or not self._is_light(job) else _THREADS // 2
        if job.rule == "extract_gpu":
            return max(1, min(_GPU_THREADS, cores // self._slots(job)))
        if self._is_light(job):
            return max(1, min(_THREADS * len(job.shards), cores // all_jobs))
        # Never by the number of jobs: a model's last bits depend on it.
        return max(1, cores // self._slots(job))
