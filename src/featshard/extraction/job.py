"""One job: confirms the tars that hold as they are, and makes the others, in as many processes as fit."""

import importlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from featshard import audio
from featshard.cache import history, upgrade
from featshard.cache.reuse import ArrayFinder
from featshard.cache.target import Target
from featshard.errors import FeatshardError, plural
from featshard.extraction import capacity, gpus
from featshard.extraction.confirm import confirm
from featshard.extraction.device_busy import DeviceBusy
from featshard.extraction.engines import Engines
from featshard.extraction.pipeline import Pipeline, Shard
from featshard.extraction.reporting import Reporter
from featshard.extraction.spec import JobSpec, TarSpec
from featshard.extraction.workers import Workers
from featshard.extraction.writer import Member, ShardWriter, Validated
from featshard.features.feature import Feature
from featshard.format.staging import STATE_FOLDER
from featshard.format.tar import Skip, Tar
from featshard.items import Item

Failures = dict[tuple[int, str], bool]  # see `Reporter.failed`
log = logging.getLogger("featshard")


@dataclass
class Allocation:
    """What a job has been given to run on."""

    cores: int = 1
    memory: int | None = None  # bytes, where a scheduler limits them
    owns_process: bool = False  # only then may it fork
    turn: gpus.Turn | None = None  # where jobs share the GPUs of one machine
    log_file: str = ""
    started: float = field(default_factory=time.perf_counter)


def run_job(job: JobSpec, target: Target, given: Allocation) -> bool:
    """Return whether all tars are made. One that fails stops no other."""
    log.debug("%s on %s, with %s", job.rule, socket.gethostname(), plural(given.cores, "core"))
    audio.use_seek_indexes("job", target.manifest.seek_index)
    statuses = {
        (shard, tar.feature): history.read_status(target.run_folder, target.source, tar.feature, shard)
        for shard, tars in job.shards.items()
        for tar in tars
    }
    hopeless = [status for status in statuses.values() if status and status.final]
    for status in hopeless:
        log.error("%s failed, and is not tried again:\n%s", status.label, status.cause)
    left = [
        key for key, status in statuses.items() if not (status and (status.final or status.state == "done"))
    ]
    failed: Failures = {}
    if any(status and status.state == "started" for status in statuses.values()):
        # An earlier try was killed. Each feature runs alone, since one of them may have caused that.
        for name in sorted(job.features, key=lambda name: ":" in target.features[name].common.extractor):
            failed |= _run(_part(job, [key for key in left if key[1] == name]), target, given, 1)[0]
    else:
        most = (
            capacity.most_processes(job := _part(job, left), target, given.cores) if given.owns_process else 1
        )
        failed, processes = _run(job, target, given, most)
        if processes > 1 and (crowded := [key for key, lacked_memory in failed.items() if lacked_memory]):
            log.info("memory ran out in %d processes, so one of them makes those tars again", processes)
            failed = {key: False for key in failed if key not in crowded}
            failed |= _run(_part(job, crowded), target, given, 1)[0]
    return not (failed or hopeless)


def _part(job: JobSpec, keys: Iterable[tuple[int, str]]) -> JobSpec:
    wanted = set(keys)
    shards = {n: [tar for tar in tars if (n, tar.feature) in wanted] for n, tars in job.shards.items()}
    return JobSpec(job.rule, {shard: tars for shard, tars in shards.items() if tars}, job.threads, job.needs)


def _run(job: JobSpec, target: Target, given: Allocation, most: int) -> tuple[Failures, int]:
    """Return what failed, and how many processes were at work."""
    if not job.shards:
        return {}, 0
    further = partial(_work_beside, job, target, given)
    with closing(Workers(job.shards, most - 1, further)) as workers, ExitStack() as exits:
        reporter = exits.enter_context(Reporter(job, target, given.log_file).gathering_warnings())
        engines = _engines_in_turn(job, target, given, exits)
        pipeline = exits.enter_context(closing(Pipeline(engines, given.cores // most)))

        def scale_out() -> None:
            fitting = min(most, capacity.processes_in_memory(given.cores, given.memory)) if most > 1 else 1
            if job.rule != "extract_gpu":
                fitting = min(fitting, max(1, given.cores // engines.cores_in_use()))
            message = (fitting, os.environ.get("CUDA_VISIBLE_DEVICES"))
            engines.clock.processes = 1 + workers.wake(fitting - 1, message)
            pipeline.pool.grow(given.cores // engines.clock.processes)
            log.debug("%s at work", plural(engines.clock.processes, "worker"))
            if given.turn:
                given.turn.admit_next()

        reporter.under_way = scale_out
        failed = _make_tars(job, target, workers.shards(), pipeline, reporter)
        for report in workers.join():
            failed |= report
    given.started = time.perf_counter()
    return failed, engines.clock.processes


def _work_beside(
    job: JobSpec, target: Target, given: Allocation, message: tuple[int, str | None], shards: Iterator[int]
) -> Failures:
    """A further process takes no shard until it has loaded, so one that cannot does no harm."""
    processes, visible = message
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with ExitStack() as exits:
        reporter = exits.enter_context(Reporter(job, target, given.log_file).gathering_warnings())
        engines = _engines(job, target, given.cores, exits)
        if job.computes and not engines.load_all():
            return {}
        engines.clock.processes = processes
        engines.clock.start()
        pipeline = exits.enter_context(closing(Pipeline(engines, given.cores // processes)))
        return _make_tars(job, target, shards, pipeline, reporter)


def _engines_in_turn(job: JobSpec, target: Target, given: Allocation, exits: ExitStack) -> Engines:
    """Where jobs share a machine's GPUs, start up as far as possible while another has the card."""
    turn, engines, waited = given.turn, None, 0.0
    if turn and not turn.gpu:
        with suppress(ImportError):  # `find_gpu` says what to install
            importlib.import_module("torch")
        waited -= time.perf_counter()
        loads_early = not turn.queue() and turn.has_room()
        waited += time.perf_counter()
        if loads_early and not (engines := _engines(job, target, given.cores, exits)).load_all():
            engines = None  # it may load once the card is free
        waited -= time.perf_counter()
        turn.wait()
        waited += time.perf_counter()
    engines = engines or _engines(job, target, given.cores, exits)
    engines.clock.start(time.perf_counter() - given.started - waited)
    return engines


def _engines(job: JobSpec, target: Target, cores: int, exits: ExitStack) -> Engines:
    features = [target.features[name] for name in job.features] if job.computes else []
    return load_engines(features, target, cores, job.rule == "extract_gpu", job.needs.stored, exits)


def load_engines(
    features: Sequence[Feature],
    target: Target,
    cores: int,
    wants_gpu: bool,
    stored: Sequence[str],
    exits: ExitStack,
    beside: Sequence[Feature] = (),
) -> Engines:
    """The features `beside` get no engine, but may need the GPU too."""
    gpu, refused = gpus.find_gpu([*features, *beside], target.on_gpu) if wants_gpu else (None, {})
    engines = Engines(
        features, target.on_gpu if gpu else (), cores, target.output / STATE_FOLDER, stored, refused
    )
    exits.callback(engines.close)
    if gpu:
        engines.has_gpu = True
        engines.clock.device_seconds = exits.enter_context(closing(DeviceBusy(gpu))).seconds
    return engines


def _make_tars(
    job: JobSpec, target: Target, shards: Iterable[int], pipeline: Pipeline, reporter: Reporter
) -> Failures:
    def opened() -> Iterator[Shard]:
        for number in shards:
            tars = job.shards[number]
            try:
                for tar in tars:
                    reporter.began(number, tar.feature)
                items = target.manifest.items(number)
                if tars := _not_confirmed(target, number, items, tars, pipeline, reporter):
                    yield _open(target, number, items, tars)
            except (FeatshardError, OSError) as error:
                for tar in tars:
                    reporter.ended(number, tar.feature, error)

    pipeline.make_tars(opened(), reporter)
    return reporter.failed


def _open(target: Target, number: int, items: Sequence[Item], tars: Sequence[TarSpec]) -> Shard:
    writer = ShardWriter(target, number, items, [target.features[tar.feature] for tar in tars])
    afresh = {tar.feature for tar in tars if tar.afresh}
    return writer, {
        made.name: ArrayFinder(made, target.policy) if made.name in afresh else target.finder(made, [number])
        for made in writer.features
    }


def _not_confirmed(
    target: Target,
    number: int,
    items: Sequence[Item],
    tars: Sequence[TarSpec],
    pipeline: Pipeline,
    reporter: Reporter,
) -> list[TarSpec]:
    """Return the tars that must be written."""
    unsure = [target.features[tar.feature] for tar in tars if tar.same_items and not tar.afresh]
    for feature in unsure:
        for old, moved in target.finder(feature, [number]).to_adopt(items):
            recompute = partial(_compute, target, number, feature, pipeline)
            upgrade.adopt(
                old, moved, feature, target.policy.root, target.output, recompute, pipeline.pool.map
            )
    holding, stamps = confirm(target, number, items, unsure, pipeline.pool) if unsure else ({}, "")
    for name, tar in holding.items():
        reporter.confirmed(number, name, tar, stamps)
    return [tar for tar in tars if tar.feature not in holding]


def _compute(
    target: Target, number: int, feature: Feature, pipeline: Pipeline, items: Sequence[Item]
) -> list[np.ndarray | None]:
    rows = pipeline.compute(_open(target, number, items, [TarSpec(feature.name, afresh=True)]))
    return [
        got.array(feature) if isinstance(got := row.done.get(feature.name), Member) else None for row in rows
    ]


@dataclass
class _Outcome:
    value: Validated | Exception | None = None
    progressed: Callable[..., None] = lambda *_: None

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None:
        self.value = outcome


def repack_without(target: Target, feature: Feature, number: int, skips: Mapping[str, Skip]) -> Validated:
    """Write a current tar again, without the items that other features skip."""
    target = replace(target, policy=replace(target.policy, check_audio=False, discarded=()))
    writer = ShardWriter(target, number, target.manifest.items(number), [feature], skips)
    own, outcome = [Tar(target.newest(feature.name, number))], _Outcome()
    finders = {made.name: ArrayFinder(made, target.policy, own) for made in writer.features}
    for held in finders[feature.name].own:
        held.root = target.policy.here
    with closing(Engines()) as engines, closing(Pipeline(engines, 1)) as pipeline:
        pipeline.make_tars([(writer, finders)], outcome)
    if isinstance(outcome.value, Validated):
        return outcome.value
    assert outcome.value
    raise outcome.value
