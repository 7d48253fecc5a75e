"""The planning step: one round of one source. It runs where the run starts, or later as a job."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import yaml

from featshard import config
from featshard.cache.history import load_history
from featshard.format.manifest import open_manifest
from featshard.kmeans.fits import AtStart
from featshard.planning import forecast
from featshard.planning.plan import MustWait, Planner
from featshard.planning.record import Changes, Machine, PlanRecord, Wait, reasons
from featshard.planning.schedule import Scheduler
from featshard.planning.source_plan import SourcePlan
from featshard.runs.run import Run
from featshard.util.files import write_json


class _Frozen(msgspec.Struct):
    """What a planning job needs, as it was when the run began."""

    config: str
    config_path: str | None
    machine: Machine
    at_start: AtStart


def freeze(run: Run, planner: Planner, machine: Machine) -> None:
    values, path = planner.config.given
    frozen = _Frozen(
        yaml.safe_dump(values, sort_keys=False), str(path) if path else None, machine, planner.at_start
    )
    write_json(run.folder / "start.json", frozen, sync=False)


def plan_as_job(run: Run, source: str, number: int) -> None:
    """`number` counts the rounds. One that was planned at once is left as it is."""
    if (before := run.plan(source)) and before.round >= number:
        return
    frozen = msgspec.json.decode((run.folder / "start.json").read_bytes(), type=_Frozen)
    values: Any = yaml.safe_load(frozen.config)
    settings = config.parse(values, Path(frozen.config_path) if frozen.config_path else None)
    planner = Planner(
        settings, load_history(run.output), run.folder, frozen.at_start, False, lambda other: False
    )
    run.save(plan_round(planner, frozen.machine, source, before)[0])


def plan_round(
    planner: Planner, machine: Machine, source: str, before: PlanRecord | None = None
) -> tuple[PlanRecord, SourcePlan | None]:
    record = PlanRecord(source=source, round=before.round + 1 if before else 0)
    record.was_compared = bool(before and (before.was_compared or Wait("comparison") in before.waits))
    history, settings = planner.history, planner.config
    try:
        plan = planner.plan(source, record.was_compared)
    except MustWait as waiting:
        record.features = waiting.features
        return with_waits(record, waiting.waits), None
    scheduler = Scheduler(plan, settings, history, machine)
    record.jobs = scheduler.jobs()
    record.fits = {
        fit.features[0]: scheduler.fit(fit, record.jobs) for fit in plan.fits if fit.source == source
    }
    record.fit_sources = {fit.features[0]: fit.source for fit in plan.fits}
    if not planner.dry:
        scheduler.require_gpu_for(record.jobs, record.fits)
    if any(task.is_in_doubt for tasks in plan.tasks.values() for task in tasks.values()):
        record.waits = [Wait("comparison")]
    record.waits += map(Wait.for_probe, plan.probes)
    record.features, record.on_gpu, record.local_gpus = plan.features, scheduler.on_gpu(), scheduler.gpus
    record.folders = {name: str(folder) for name, folder in plan.folders.items()}
    record.check_audio, record.skip = plan.policy.check_audio, plan.policy.skip
    record.known_roots = {tar: root for tar, root in history.roots.items() if root != plan.policy.here}
    record.parents = list(plan.parents.parents)
    record.max_skipped, record.discarded = settings.run.max_skipped, frozenset(history.discarded)
    record.to_publish, record.held, record.matched = plan.to_publish, plan.held, plan.matched
    record.is_whole, record.sizes = not any(plan.put_off.values()), plan.scan.sizes
    record.may_publish_part = not (plan.has_readers and plan.manifest_changed)
    record.changes = replace(
        _changes(plan),
        revisions=history.revisions,
        aliases=history.aliases,
        roots=history.roots,
        classes=history.classes,
        made_from=history.made_from,
        to_redo=plan.to_redo,
    )
    record.forecast = forecast.of_source(plan, record, settings, history, scheduler)
    return record, plan


def with_waits(record: PlanRecord, waits: list[Wait]) -> PlanRecord:
    record.waits, record.forecast = waits, forecast.of_waiting(record.source, reasons(waits))
    return record


def _changes(plan: SourcePlan) -> Changes:
    """The manifest of a store that has readers, or another root, changes only with its index."""
    before = None if plan.has_readers else open_manifest(plan.store)
    is_same_root = before is None or before.source.root == plan.scan.source.root
    return Changes(
        plan.manifest_changed and not plan.has_readers and is_same_root, list(map(str, plan.superseded))
    )
