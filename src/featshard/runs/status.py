"""What a run says at its end, and what `featshard status` says at any time."""

from pathlib import Path
from typing import Any

from featshard.cache import timing
from featshard.cache.history import History, TarStatus, read_statuses, run_folders, status_folder
from featshard.config import Config
from featshard.errors import SHOWN_PROBLEMS, plural
from featshard.format.tar import damage_mark
from featshard.planning.record import Machine, reasons
from featshard.planning.source_plan import SourcePlan
from featshard.runs.lifecycle import Lifecycle
from featshard.runs.liveness import Liveness
from featshard.util import units

_KILLED = "  the job was killed before it could say why: out of memory, out of time, or with its run."


def failures(run_folder: Path, with_killed: bool = True) -> str:
    """Describe what failed in a run that has ended. Tars that failed alike are named together."""
    alike: dict[str, list[TarStatus]] = {}
    for found in read_statuses(run_folder):
        if found.state == "failed" or (found.state == "started" and with_killed):
            alike.setdefault(found.cause, []).append(found)
    lines = [
        _failure(found[0].source, found[0].feature, _failed(found[0])) + _likewise(found[1:])
        for found in alike.values()
    ]
    if (hidden := len(lines) - SHOWN_PROBLEMS) > 0:
        lines[SHOWN_PROBLEMS:] = [f"... and {hidden:,} more; `featshard status` lists all"]
    lines += _step_errors(run_folder, "*")
    lines += [
        f"fit/{path.stem} failed:\n{_KILLED}"
        for path in status_folder(run_folder).glob("*.fit")
        if with_killed
    ]
    return "\n".join([*lines, "Finished shards are kept. The same command redoes only what failed."])


def _likewise(others: list[TarStatus]) -> str:
    named = ", ".join(found.label for found in others[:5]) + ", ..." * (len(others) > 5)
    return f"\n  {plural(len(others), 'other tar')} failed in the same way: {named}" if others else ""


def _step_errors(run_folder: Path, source: str) -> list[str]:
    paths = sorted(run_folder.glob(f"sources/{source}/**/*.error"))
    return [f"{path.parent.name}/{path.stem} failed: {path.read_text(encoding='utf-8')}" for path in paths]


def _failed(last: TarStatus) -> dict[str, Any]:
    return {
        "shard": last.shard,
        "cause": (last.cause or _KILLED).strip(),
        "items": last.items,
        "log": last.log,
    }


def _failure(source: str, feature: str, failed: dict[str, Any]) -> str:
    log = f"\n  log: {failed['log']}" if failed["log"] else ""
    return f"{source}/{feature}/{failed['shard']:06d} failed:\n  {failed['cause']}{log}"


def status(config: Config) -> dict[str, Any]:
    """Return the state of every shard. See docs/recovery.md for the layout."""
    output, life = config.output, Lifecycle(config, Machine(cluster=False, cores=1), dry=True)
    try:
        life.start()
        life.plan_now(life.selected)
    finally:
        life.finish()
    live, folders = Liveness(output), run_folders(output)
    reported = {
        (one.source, one.feature, one.shard): one for folder in folders for one in read_statuses(folder)
    }

    def of_source(name: str) -> dict[str, Any]:
        errors = [error for folder in folders for error in _step_errors(folder, name)]
        if not (plan := life.details.get(name)):
            waits = reasons(life.plans[name][0].waits)
            return {"complete": False, "items": None, "errors": errors, "features": {}, "waits_until": waits}
        features = {
            one: _feature_status(plan, one, reported, live) | {"time": _time(plan, life.planner.history, one)}
            for one in plan.tasks
        }
        return {
            "complete": plan.published,
            "items": plan.scan.items,
            "errors": [] if plan.published else errors,
            "features": features,
        }

    sources = {name: of_source(name) for name in life.selected}
    return {
        "output": str(output),
        "running": live.run_is_active,
        "in_slurm": live.in_slurm,
        "sources": sources,
    }


def _time(plan: SourcePlan, history: History, name: str) -> dict[str, Any] | None:
    feature = plan.features.get(name)
    return timing.summarise(history.timings_of(feature.recipe, plan.name)) if feature else None


def _feature_status(
    source: SourcePlan, feature: str, reported: dict[tuple[str, str, int], TarStatus], live: Liveness
) -> dict[str, Any]:
    states: dict[str, list[Any]] = {"done": [], "running": [], "waiting": [], "failed": []}
    stale = source.stale(feature)
    for number in (shard.number for shard in source.scan.shards):
        last, mark = (
            reported.get((source.name, feature, number)),
            damage_mark(source.store / feature, number),
        )
        if number not in stale:
            states["done"].append(number)
        elif last and last.state in ("started", "failed") and (state := live.of(last)):
            states[state].append(number)
        elif last and last.state in ("started", "failed"):
            states["failed"].append(_failed(last))
        elif mark.exists():
            states["failed"].append(
                _failed(TarStatus(source.name, feature, number, "failed", cause=mark.read_text()))
            )
        else:
            states["waiting"].append(number)
    return states


def describe_status(report: dict[str, Any]) -> str:
    lines, details = [f"{report['output']}{' (a run is active)' if report['running'] else ''}"], []
    if report["in_slurm"] and not report["running"]:
        left = plural(report["in_slurm"], "job")
        lines.append(f"  Its last run has died, and left {left} in Slurm. The next run cancels what is left.")
    for name, source in report["sources"].items():
        if waits := source.get("waits_until"):
            lines.append(f"  {name}: not complete; it is planned once {' and '.join(waits)}")
        else:
            lines.append(
                f"  {name}: {plural(source['items'], 'item')}, {'' if source['complete'] else 'not '}complete"
            )
        details += source["errors"]
        times: list[dict[str, Any]] = []  # features of one pass have equal shares of it
        for feature, states in source["features"].items():
            numbers = {state: states[state] for state in ("done", "running", "waiting")}
            numbers["failed"] = [failed["shard"] for failed in states["failed"]]
            counts = [
                f"{len(found):,} {state} ({units.shards(found)})" for state, found in numbers.items() if found
            ]
            lines.append(f"    {feature}: {', '.join(counts)}")
            if (spent := states["time"]) and spent not in times:
                times.append(spent)
                lines += _time_lines(spent)
            details += [_failure(name, feature, failed) for failed in states["failed"]]
    return "\n".join(lines + details)


def _time_lines(spent: dict[str, Any]) -> list[str]:
    stages = ", ".join(f"{stage} {units.span(seconds)}" for stage, seconds in spent["seconds"].items())
    lines = [f"      {units.speed(spent['speed'])} per job: {stages}"]
    if spent["device_busy"] is not None:
        lines.append(f"      the GPU was busy {spent['device_busy']:.0%} of the time")
    return [*lines, f"      the bottleneck is {spent['bottleneck']}: {spent['advice']}"]
