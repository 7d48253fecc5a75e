"""The plan in words: items, hours, shards, jobs, bytes and files, and what is reused, leaves or is held."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from featshard.cache import timing
from featshard.cache.history import History
from featshard.config import Config
from featshard.config.selection import selections
from featshard.errors import listed, plural
from featshard.extractors.kmeans import FitSettings, KmeansSettings
from featshard.features.feature import with_inputs
from featshard.kmeans.fits import PendingFit
from featshard.planning.arrays import LARGE_SOURCE
from featshard.planning.record import Forecast, PlanRecord, reasons
from featshard.planning.schedule import Scheduler
from featshard.planning.source_plan import SourcePlan, Task
from featshard.publishing import retention
from featshard.util import units

LARGE_TAR = 10e9
_WRAPPING = 2100  # bytes per item: two tar headers, padding, KEY.json and the record's entry
_FILES_PER_STORE = 5
_SHOWN_FILES = 20
_OUTGROWN = 3  # times the audio that a fit saw
_WORTH_SAVING = 10.0  # seconds of start-up
_JOB_NAMES = {
    "extract": "CPU job",
    "extract_gpu": "GPU job",
    "repack": "repack job",
    "compare": "compare job",
}


def describe(output: Path, forecasts: Sequence[Forecast], title: str = "Plan for") -> str:
    """Put the forecasts of some sources together."""
    lines, remarks = [f"{title} {output}", *(line for one in forecasts for line in one.lines)], []
    kept = retention.kept_files(output)
    held, to_write = units.size(retention.size_of(kept)), sum(one.bytes_to_write for one in forecasts)
    if tars := sum(one.tars for one in forecasts):
        jobs, files, free = (
            sum(one.jobs for one in forecasts),
            sum(one.files for one in forecasts),
            _free_bytes(output),
        )
        size = f", about {units.size(to_write)}" if to_write else ""
        lines.append(
            f"  total: {plural(jobs, 'job')} to write {plural(tars, 'tar')}{size} ({units.size(free)} free); "
            f"{files:,} files in the finished output"
        )
        if to_write > free:
            replaced = sum(one.bytes_replaced for one in forecasts)
            beside = f" The {units.size(replaced)} that they replace stay until then." if replaced else ""
            prune = f"Free {held} with `featshard prune`, choose" if kept else "Choose"
            remarks.append(
                f"warning: the disk is too small: about {units.size(to_write)} to write, "
                f"{units.size(free)} free."
                f"{beside} {prune} another `output`, or store less."
            )
    if kept:
        lines.append(
            f"  held for reuse: {plural(len(kept), 'replaced tar')}, {held}; `featshard prune` frees them"
        )
    return "\n".join(
        [*lines, *dict.fromkeys([*(text for one in forecasts for text in one.remarks), *remarks])]
    )


def of_waiting(source: str, until: Sequence[str]) -> Forecast:
    return Forecast([f"  {source}: not known yet; it is planned once {listed(until)}"])


def of_source(
    plan: SourcePlan, record: PlanRecord, config: Config, history: History, scheduler: Scheduler
) -> Forecast:
    found, sizes, warnings = plan.scan, plan.scan.sizes, []
    counts = [plural(found.items, "item"), found.describe_length(), plural(len(found.shards), "shard")]
    forecast = Forecast([f"  {plan.name}: {', '.join(counts)}"], bytes_replaced=plan.bytes_replaced)
    lines = [] if record.was_compared else [f"| {line}" for line in found.account.lines()]
    lines += [*dict.fromkeys(plan.notes)]
    lines += [_fit(plan, record, fit) for fit in plan.fits]
    for name, tasks in plan.tasks.items():
        item_bytes = _item_bytes(plan, name)
        forecast.bytes_to_write += (size := item_bytes * sum(sizes[number] for number in tasks))
        to_compute = sum(sizes[number] - task.reused - task.skipped for number, task in tasks.items())
        left = _time_left(plan, history, name, found.seconds * to_compute / found.items)
        lines.append(f"{name}: {_work(plan, name, record, to_compute, size)}{left}")
        if tasks and (largest := item_bytes * max(sizes.values())) > LARGE_TAR:
            warnings.append(
                f"a tar of {plan.name}/{name} would be about {units.size(largest)}, over 10 GB. "
                "Lower `shard_size`, or store fewer layers or `dtype: float16`."
            )
    lines += dict.fromkeys(_tracked_files(plan))
    lines += dict.fromkeys(
        note for one in plan.features.values() for note in one.notes if plan.tasks.get(one.name)
    )
    forecast.lines += [f"    {line}" for line in (*lines, *_afterwards(plan, record, config.run.keep_days))]
    forecast.jobs, forecast.tars = (
        len(record.fits) + len(record.all_jobs()),
        sum(map(len, plan.tasks.values())),
    )
    forecast.files = len(found.shards) * len(plan.tasks) + _FILES_PER_STORE
    warnings += [*_source_warnings(plan), *_too_long(plan, config), *_outgrown_fits(plan, config)]
    warnings += _redone_in_vain(plan, config)
    warnings += [f"feature {name!r}: {text}" for name, one in plan.features.items() for text in one.warnings]
    warnings += [f"feature {name!r}: {cause}" for name, cause in plan.unavailable.items()]
    forecast.remarks = [*_advice(plan, record, scheduler), *(f"warning: {text}" for text in warnings)]
    return forecast


def _fit(plan: SourcePlan, record: PlanRecord, fit: PendingFit) -> str:
    name = fit.features[0]
    settings, (upstream,) = plan.configs[name].own, plan.configs[name].common.inputs
    assert isinstance(settings, KmeansSettings)
    if not (job := record.fits.get(name)):
        return f"the centroids of {name} are fitted on {fit.source} first"
    way = "read from its tars" if upstream in job.needs.stored else "computed for that sample alone"
    return (
        f"fit for {name}: 1 {'GPU' if job.rule == 'fit_gpu' else 'CPU'} job learns {settings.clusters:,} "
        f"centroids from up to {(settings.fit or FitSettings()).hours:g} h of {upstream}, {way}"
    )


def _redone_in_vain(plan: SourcePlan, config: Config) -> Iterator[str]:
    redo = selections(config)[1]
    for name in (name for name in plan.tasks if redo.has_some(plan.name, name)):
        holders = [Path(parent.store) for parent in plan.parents.parents if name in parent.names]
        stay = [
            str(one) for one in holders if one.parent != config.output or not redo.has_some(one.name, name)
        ]
        if stay:
            yield (
                f"source {plan.name!r} copies {name!r} from {listed(stay)}, so its redo computes none of "
                "those arrays. Redo the feature there, and this source follows."
            )


def _tracked_files(plan: SourcePlan) -> Iterator[str]:
    for name, feature in plan.features.items():
        if not (found := feature.dependencies):
            continue
        name, seen = plan.configs[name].part_of or name, found.observed
        imported = [one for one in seen.used.get(found.fingerprint, {}) if not Path(one).is_absolute()]
        yield f"{name} is redone when these change: {_some([*found.digests(), *imported])}"
        if seen.written:
            yield f"{name} writes these itself, so they do not count: {_some(list(seen.written))}"
        if folders := found.untracked_folders:
            yield (
                f"{name} does not track the folder{'s' * (len(folders) > 1)} {_some(folders)}: "
                "list what decides its values in `depends_on`"
            )


def _some(names: Sequence[str]) -> str:
    more = [f"{len(names) - _SHOWN_FILES:,} more"] * (len(names) > _SHOWN_FILES)
    return listed([*names[:_SHOWN_FILES], *more]) if names else "nothing"


def _outgrown_fits(plan: SourcePlan, config: Config) -> Iterator[str]:
    """Centroids from a trial with `limit` would otherwise label the whole corpus in silence."""
    for name, feature in plan.features.items():
        settings = plan.configs[name].own
        if feature.part or not (feature.centroids and isinstance(settings, KmeansSettings)):
            continue
        fit, seen, offered = (
            settings.fit or FitSettings(),
            feature.centroids.provenance.seconds,
            plan.scan.seconds,
        )
        is_its_source = plan.name == (fit.source or next(iter(config.sources)))
        if is_its_source and seen and seen * _OUTGROWN < min(offered, fit.hours * 3600):
            yield (
                f"the centroids of {name!r} were fitted on {units.hours(seen)}, and {plan.name!r} now has "
                f"{units.hours(offered)}. They stay; `--redo {name}` fits new ones."
            )


def _afterwards(plan: SourcePlan, record: PlanRecord, keep_days: float) -> Iterator[str]:
    if probes := reasons(wait for wait in record.waits if wait.probe):
        yield f"then: it is planned again, once {listed(probes)}"
    elif record.waits:
        yield "then: it is planned again, with what the comparison of its audio has found"
    elif plan.to_publish:
        part = f" {', '.join(plan.to_publish)}" if len(plan.to_publish) < len(plan.tasks) else ""
        yield f"then: validate and index{part}"
    if plan.blocking:
        yield f"not published: its items have changed, and {', '.join(plan.blocking)} must follow first"
    if plan.to_publish and (plan.arrays_leaving or plan.items_leaving):
        fate = f"are kept for {keep_days:g} days" if keep_days else "are deleted (`keep_days: 0`)"
        tasks = [task for own in plan.tasks.values() for task in own.values()]
        arrays = plural(plan.arrays_leaving, "array")
        if any(task.is_in_doubt or task.may_reuse_more for task in tasks) or plan.scan.items > LARGE_SOURCE:
            arrays = "a number of arrays that is not known yet"
        leaving = f"{plural(plan.items_leaving, 'item')} and {arrays}"
        yield f"leaving the store: {leaving}; their tars (up to {units.size(plan.bytes_replaced)}) {fate}"


def _item_bytes(plan: SourcePlan, name: str) -> float:
    """Return the mean bytes of an item; 0 where that cannot be known."""
    if (feature := plan.features.get(name)) is None:
        return 0
    sample = plan.scan.durations
    if not sample or (shape := feature.with_channels(plan.scan.source.channels).output.shape) is None:
        return plan.item_bytes.get(feature.recipe, 0)
    frames = np.mean([feature.output.expected_frames(item.text, duration) for item, duration in sample])
    values = math.prod(float(frames) if size is None else size for size in shape)
    return float(values * np.dtype(feature.dtype).itemsize * feature.encoding.size_ratio + _WRAPPING)


def _time_left(plan: SourcePlan, history: History, name: str, audio_seconds: float) -> str:
    feature = plan.features.get(name)
    spent = timing.summarise(history.timings_of(feature.recipe)) if feature and audio_seconds else None
    return f", {units.span(audio_seconds / spent['speed'])} of job time at the speed so far" if spent else ""


def _work(plan: SourcePlan, feature: str, record: PlanRecord, to_compute: int, to_write: float) -> str:
    tasks, put_off, parts = plan.tasks[feature], plan.put_off[feature], []
    if tasks:
        jobs = [job for _, _, job in record.all_jobs() if feature in job.features]
        reasons: dict[str, list[int]] = {}
        for number, task in tasks.items():
            reasons.setdefault(task.reason, []).append(number)
        counts = " and ".join(
            plural(n, _JOB_NAMES[rule]) for rule, n in Counter(j.rule for j in jobs).items()
        )
        why = "; ".join(f"{units.shards(numbers)}: {reason}" for reason, numbers in reasons.items())
        parts.append(f"{counts} for {plural(len(tasks), 'shard')} ({why})")
        if others := {name: None for job in jobs for name in job.features if name != feature}:
            parts.append(f"shared with {listed(others)}")
        inputs = [name for name in reversed(record.made_for([feature])) if name != feature]
        computed = {name for job in jobs if job.computes for name in inputs if name not in job.needs.stored}
        if passing := [name for name in inputs if name in computed and name not in others]:
            parts.append(f"computing {listed(passing)} on the way")
        parts += _counts(list(tasks.values()), to_compute)
        parts += [f"about {units.size(to_write)}"] if to_write else []
    if put_off:
        parts.append(f"{plural(len(put_off), 'stale shard')} outside `only`")
    return ", ".join(parts) or "up to date"


def _counts(tasks: Sequence[Task], to_compute: int) -> Iterator[str]:
    if to_compute:
        fewer = " (fewer if their audio is stored under other names, which is not known yet)"
        yield f"{plural(to_compute, 'array')} to compute{fewer * any(task.may_reuse_more for task in tasks)}"
    if reused := sum(task.reused for task in tasks):
        condition = " if the audio is the same" * any(task.is_in_doubt for task in tasks)
        yield f"{plural(reused, 'array')} reused{condition}"


def _advice(plan: SourcePlan, record: PlanRecord, scheduler: Scheduler) -> Iterator[str]:
    """Advise `auto` where jobs would spend more time starting than working."""
    jobs = [job for _, _, job in record.all_jobs() if job.computes]
    costs = [scheduler.costs(job) for job in jobs] if len(jobs) > 1 else []
    if slow := [(job, start) for job, (start, work) in zip(jobs, costs, strict=False) if start > work]:
        grouped = sum(job.computes for own in scheduler.jobs("auto").values() for job in own.values())
        if min(len(slow), len(jobs) - grouped) * slow[0][1] >= _WORTH_SAVING:
            names = ", ".join({name: None for job, _ in slow for name in job.features})
            yield (
                f"advice: the jobs of {plan.name} for {names} would spend most of their time starting. "
                f"`shards_per_job: auto` makes {plural(grouped, 'job')} of these {len(jobs):,}."
            )


def _too_long(plan: SourcePlan, config: Config) -> Iterator[str]:
    stale = [plan.features[name] for name, tasks in plan.tasks.items() if tasks and name in plan.features]
    for name, feature in with_inputs(stale).items():
        reads = feature.input
        item, seconds = plan.scan.longest_known if reads.max_seconds else (None, 0.0)
        if item and reads.max_seconds and seconds > reads.max_seconds:
            fate = "be skipped" if config.run.on_error == "skip" else "fail their jobs"
            yield (
                f"feature {name!r} takes at most {reads.max_seconds:.0f} s, and item {item.id!r} of source "
                f"{plan.name!r} lasts {seconds:,.1f} s. Such items will {fate}: {reads.too_long}."
            )


def _source_warnings(source: SourcePlan) -> Iterator[str]:
    if (left_out := source.scan.left_out).count:
        yield f"source {source.name!r} leaves out {plural(left_out.count, 'file')}:\n{left_out.lines()}"
    for note in source.scan.notes:
        yield f"source {source.name!r}: {note}."
    for cause, count in source.scan.filtered.items():
        yield f"source {source.name!r} leaves out {plural(count, 'item')} {cause}."
    if source.items_leaving:
        shards = f", and with them {plural(len(source.emptied), 'shard')} (#{units.ranges(source.emptied)})"
        yield (
            f"source {source.name!r} no longer has {source.items_leaving:,} of its items"
            f"{shards if source.emptied else ''}. If that is a slip, check its `path` and `limit`."
        )
    if source.scan.resharded:
        yield f"`shard_size`, `shard_hours` or `shuffle` has changed, so {source.name!r} gets new shards."
    for folder in sorted(source.store.glob("[!.]*/")):
        if folder.name not in source.tasks and any(folder.glob("*.tar")):
            yield (
                f"{folder} is no stored feature of this config. The index leaves its tars out; "
                "they stay until `featshard prune`."
            )


def _free_bytes(output: Path) -> int:
    return shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
