"""The plan in words: items, hours, shards, jobs, bytes and files, and what is reused, leaves or is held."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from featshard.cache import timing
from featshard.errors import listed, plural
from featshard.extractors.kmeans import FitSettings, KmeansSettings
from featshard.items import Item
from featshard.kmeans.fits import PendingFit
from featshard.planning.plan import Plan
from featshard.planning.source_plan import SourcePlan
from featshard.publishing import keeping
from featshard.runs.orders import Orders
from featshard.runs.schedule import Machine, Scheduler
from featshard.util import units

LARGE_TAR = 10e9
_WRAPPING = 2100  # bytes per item: two tar headers, padding, KEY.json and the record's entry
_FILES_PER_STORE = 4
_OUTGROWN = 3  # times the audio that a fit saw
_WORTH_SAVING = 10.0  # seconds of start-up
_JOB_NAMES = {
    "extract": "CPU job",
    "extract_gpu": "GPU job",
    "repack": "repack job",
    "compare": "compare job",
}
Sample = Sequence[tuple[Item, float]]


def describe(plan: Plan, orders: Orders, machine: Machine) -> str:
    lines, warnings, to_write = [f"Plan for {plan.config.output}"], [], 0.0
    for source in plan.sources:
        found = source.scan
        counts = [plural(found.items, "item"), found.describe_length(), plural(len(found.shards), "shard")]
        lines.append(f"  {source.name}: {', '.join(counts)}")
        lines += [f"    | {line}" for line in found.account.lines()]
        lines += [f"    {_fit(plan, orders, fit)}" for fit in plan.fits if fit.source == source.name]
        sizes = found.sizes
        for name, tasks in source.tasks.items():
            item_bytes = _item_bytes(plan, name, found.durations, found.source.channels)
            to_write += (size := item_bytes * sum(sizes[number] for number in tasks))
            to_compute = sum(sizes[number] - task.reused for number, task in tasks.items())
            left = _time_left(plan, name, found.seconds * to_compute / found.items)
            lines.append(f"    {name}: {_work(source, name, orders, size)}{left}")
            if tasks and (largest := item_bytes * max(sizes.values())) > LARGE_TAR:
                warnings.append(
                    f"a tar of {source.name}/{name} would be about {units.size(largest)}, over 10 GB. "
                    "Lower `shard_size`, or store fewer layers or `dtype: float16`."
                )
        lines += [f"    {line}" for line in _afterwards(source, plan.config.run.keep_days)]
        warnings += [*_source_warnings(source), *_too_long(plan, source)]
    totals, disk_warnings = _totals(plan, orders, to_write)
    warnings += [*disk_warnings, *_outgrown_fits(plan)]
    for name, feature in plan.features.items():
        warnings += [f"feature {name!r}: {warning}" for warning in feature.warnings]
    warnings += [f"feature {name!r}: {cause}" for name, cause in plan.unreachable.items()]
    return "\n".join([*lines, *totals, *_advice(plan, orders, machine), *(f"warning: {w}" for w in warnings)])


def _totals(plan: Plan, orders: Orders, to_write: float) -> tuple[list[str], list[str]]:
    output, lines, warnings = plan.config.output, [], []
    kept = keeping.kept_files(output)
    held = units.size(keeping.size_of(kept))
    if tars := sum(len(tasks) for source in plan.sources for tasks in source.tasks.values()):
        jobs = len(orders.fits) + sum(
            not job.if_different for source in orders.sources.values() for _, _, job in source.all_jobs()
        )
        files = sum(len(s.scan.shards) * len(s.tasks) + _FILES_PER_STORE for s in plan.sources)
        free = _free_bytes(output)
        lines.append(
            f"  total: {plural(jobs, 'job')} to write {plural(tars, 'tar')}, about "
            f"{units.size(to_write)} ({units.size(free)} free); {files:,} files in the finished output"
        )
        if to_write > free:
            replaced = sum(source.bytes_replaced for source in plan.sources)
            beside = f" The {units.size(replaced)} that they replace stay until then." if replaced else ""
            prune = f"Free {held} with `featshard prune`, choose" if kept else "Choose"
            warnings.append(
                f"the disk is too small: about {units.size(to_write)} to write, {units.size(free)} free."
                f"{beside} {prune} another `output`, or store less."
            )
    if kept:
        lines.append(
            f"  held for reuse: {plural(len(kept), 'replaced tar')}, {held}; `featshard prune` frees them"
        )
    return lines, warnings


def _fit(plan: Plan, orders: Orders, fit: PendingFit) -> str:
    name, upstream, *_ = plan.config.lineage(fit.features[0])
    settings, job = plan.config.features[name].own, orders.fits[name]
    assert isinstance(settings, KmeansSettings)
    way = "read from its tars" if upstream in job.needs.stored else "computed for that sample alone"
    return (
        f"fit for {name}: 1 {'GPU' if job.rule == 'fit_gpu' else 'CPU'} job learns {settings.clusters:,} "
        f"centroids from up to {(settings.fit or FitSettings()).hours:g} h of {upstream}, {way}"
    )


def _outgrown_fits(plan: Plan) -> Iterator[str]:
    """Centroids from a trial with `limit` would otherwise label the whole corpus in silence."""
    for name, feature in plan.features.items():
        settings = plan.config.features[name].own
        if feature.part or not (feature.centroids and isinstance(settings, KmeansSettings)):
            continue
        fit, seen = settings.fit or FitSettings(), feature.centroids.provenance.seconds
        source = fit.source or next(iter(plan.config.sources))
        offered = sum(each.scan.seconds for each in plan.sources if each.name == source)
        if seen and seen * _OUTGROWN < min(offered, fit.hours * 3600):
            yield (
                f"the centroids of {name!r} were fitted on {units.hours(seen)}, and {source!r} now has "
                f"{units.hours(offered)}. They stay; `--redo {name}` fits new ones."
            )


def _afterwards(source: SourcePlan, keep_days: float) -> Iterator[str]:
    if source.will_publish:
        part = f" {', '.join(source.to_publish)}" if len(source.to_publish) < len(source.tasks) else ""
        yield f"then: validate and index{part}"
    if source.blocking:
        yield f"not published: its items have changed, and {', '.join(source.blocking)} must follow first"
    if source.arrays_leaving or source.items_leaving:
        fate = f"are kept for {keep_days:g} days" if keep_days else "are deleted (`keep_days: 0`)"
        leaving = f"{plural(source.items_leaving, 'item')} and {plural(source.arrays_leaving, 'array')}"
        yield f"leaving the store: {leaving}; their tars (up to {units.size(source.bytes_replaced)}) {fate}"


def _item_bytes(plan: Plan, name: str, sample: Sample, channels: int | None) -> float:
    """Return the mean bytes of an item; 0 where that cannot be known."""
    if (feature := plan.features.get(name)) is None:
        return 0
    if not sample or (shape := feature.with_channels(channels).output.shape) is None:
        return plan.item_bytes.get(feature.recipe, 0)
    frames = np.mean([feature.output.expected_frames(item.text, duration) for item, duration in sample])
    values = math.prod(float(frames) if size is None else size for size in shape)
    return float(values * np.dtype(feature.dtype).itemsize * feature.encoding.size_ratio + _WRAPPING)


def _time_left(plan: Plan, name: str, audio_seconds: float) -> str:
    feature = plan.features.get(name)
    spent = timing.summarise(plan.history.timings_of(feature.recipe)) if feature and audio_seconds else None
    return f", {units.span(audio_seconds / spent['speed'])} of job time at the speed so far" if spent else ""


def _work(source: SourcePlan, feature: str, orders: Orders, to_write: float) -> str:
    inputs = list(orders.lineage([feature]))[1:]
    tasks, put_off = source.tasks[feature], source.put_off[feature]
    parts = []
    if tasks:
        jobs = [
            j
            for _, _, j in orders.sources[source.name].all_jobs()
            if feature in j.features and not j.if_different
        ]
        reasons: dict[str, list[int]] = {}
        for number, task in tasks.items():
            reasons.setdefault(task.reason, []).append(number)
        counts = " and ".join(
            plural(n, _JOB_NAMES[rule]) for rule, n in Counter(j.rule for j in jobs).items()
        )
        why = "; ".join(f"{reason}: {units.ranges(numbers)}" for reason, numbers in reasons.items())
        parts.append(f"{counts} for {plural(len(tasks), 'shard')} ({why})")
        if others := {name: None for job in jobs for name in job.features if name != feature}:
            parts.append(f"shared with {listed(others)}")
        computed = {
            name for job in jobs if job.rule != "repack" for name in inputs if name not in job.needs.stored
        }
        if passing := [name for name in inputs if name in computed and name not in others]:
            parts.append(f"computing {listed(passing)} on the way")
        if reused := sum(task.reused for task in tasks.values()):
            in_doubt = any(
                task.action == "compare" or (task.action == "extract" and task.same_items)
                for task in tasks.values()
            )
            parts.append(f"{plural(reused, 'array')} reused{' if the audio is the same' * in_doubt}")
        parts.append(f"about {units.size(to_write)}" if to_write else "size unknown")
    if put_off:
        parts.append(f"{plural(len(put_off), 'stale shard')} outside `only`")
    return ", ".join(parts) or "up to date"


def _advice(plan: Plan, orders: Orders, machine: Machine) -> Iterator[str]:
    """Advise `auto` where jobs would spend more time starting than working."""
    scheduler = Scheduler(plan, machine, orders.on_gpu, len(orders.local_gpus))
    for source in plan.sources:
        jobs = [j for _, _, j in orders.sources[source.name].all_jobs() if j.rule.startswith("extract")]
        if len(jobs := [job for job in jobs if not job.if_different]) < 2:
            continue
        costs = [scheduler.costs(source, job) for job in jobs]
        slow = [(job, start) for job, (start, work) in zip(jobs, costs, strict=True) if start > work]
        grouped = sum(j.rule.startswith("extract") for j in scheduler.jobs(source, "auto")) if slow else 0
        if slow and min(len(slow), len(jobs) - grouped) * slow[0][1] >= _WORTH_SAVING:
            names = ", ".join({name: None for job, _ in slow for name in job.features})
            yield (
                f"advice: the jobs of {source.name} for {names} would spend most of their time starting. "
                f"`shards_per_job: auto` makes {plural(grouped, 'job')} of these {len(jobs):,}."
            )


def _too_long(plan: Plan, source: SourcePlan) -> Iterator[str]:
    stale = [plan.features[name] for name, tasks in source.tasks.items() if tasks and name in plan.features]
    for name, reads in {made.name: made.input for feature in stale for made in feature.lineage()}.items():
        item, seconds = source.scan.longest_known if reads.max_seconds else (None, 0.0)
        if item and reads.max_seconds and seconds > reads.max_seconds:
            fate = "be skipped" if plan.config.run.on_error == "skip" else "fail their jobs"
            yield (
                f"feature {name!r} takes at most {reads.max_seconds:.0f} s, and item {item.id!r} of source "
                f"{source.name!r} lasts {seconds:,.1f} s. Such items will {fate}: {reads.too_long}."
            )


def _source_warnings(source: SourcePlan) -> Iterator[str]:
    if (left_out := source.scan.left_out).count:
        yield f"source {source.name!r} leaves out {plural(left_out.count, 'file')}:\n{left_out.lines()}"
    for note in source.scan.notes:
        yield f"source {source.name!r}: {note}."
    for cause, count in source.scan.filtered.items():
        yield f"source {source.name!r} leaves out {plural(count, 'item')} {cause}."
    if source.items_leaving:
        shards = f", and with them {plural(len(source.emptied), 'shard')} ({units.ranges(source.emptied)})"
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
