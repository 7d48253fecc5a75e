"""What a run says at its end, and what `featshard status` says at any time."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from featshard.cache import timing
from featshard.cache.history import Note, load_history, read_notes, run_folders
from featshard.config import Config
from featshard.errors import SHOWN_PROBLEMS, plural
from featshard.format.tar import damage_mark
from featshard.planning.plan import Plan, make_plan
from featshard.planning.source_plan import SourcePlan
from featshard.runs.liveness import Liveness
from featshard.util import units

_KILLED = "  the job was killed before it could say why: out of memory, out of time, or with its run."


def failures(run_folder: Path) -> str:
    """Describe what failed in a run that has ended."""
    notes = [note for note in read_notes(run_folder) if note.state in ("started", "failed")]
    lines = [_failure(note.source, note.feature, _failed(note)) for note in notes[:SHOWN_PROBLEMS]]
    if len(notes) > SHOWN_PROBLEMS:
        lines.append(f"... and {len(notes) - SHOWN_PROBLEMS:,} more; `featshard status` lists all")
    lines += _step_errors(run_folder, "*")
    lines += [f"fit/{note.stem} failed:\n{_KILLED}" for note in run_folder.glob("notes/*.fit")]
    return "\n".join([*lines, "Finished shards are kept. The same command redoes only what failed."])


def _step_errors(run_folder: Path, source: str) -> list[str]:
    paths = sorted([*run_folder.glob(f"sources/{source}/**/*.error"), *run_folder.glob("models/*.error")])
    return [f"{path.parent.name}/{path.stem} failed: {path.read_text(encoding='utf-8')}" for path in paths]


def _failed(note: Note) -> dict[str, Any]:
    return {
        "shard": note.shard,
        "cause": (note.cause or _KILLED).strip(),
        "items": note.items,
        "log": note.log,
    }


def _failure(source: str, feature: str, failed: dict[str, Any]) -> str:
    log = f"\n  log: {failed['log']}" if failed["log"] else ""
    return f"{source}/{feature}/{failed['shard']:06d} failed:\n  {failed['cause']}{log}"


def status(config: Config) -> dict[str, Any]:
    """Return the state of every shard. See docs/recovery.md for the layout."""
    output = config.output
    with TemporaryDirectory(prefix="featshard-") as spool:
        plan = make_plan(config, load_history(output), Path(spool), dry=True)
    live, folders = Liveness(output), run_folders(output)
    notes = {
        (note.source, note.feature, note.shard): note for folder in folders for note in read_notes(folder)
    }
    return {
        "output": str(output),
        "running": live.run_is_active,
        "in_slurm": live.in_slurm,
        "sources": {
            source.name: {
                "complete": source.published,
                "items": source.scan.items,
                "errors": []
                if source.published
                else [e for f in folders for e in _step_errors(f, source.name)],
                "features": {
                    name: _feature_status(source, name, notes, live) | {"time": _time(plan, source, name)}
                    for name in source.tasks
                },
            }
            for source in plan.sources
        },
    }


def _time(plan: Plan, source: SourcePlan, name: str) -> dict[str, Any] | None:
    feature = plan.features.get(name)
    return timing.summarise(plan.history.timings_of(feature.recipe, source.name)) if feature else None


def _feature_status(
    source: SourcePlan, feature: str, notes: dict[tuple[str, str, int], Note], live: Liveness
) -> dict[str, Any]:
    states: dict[str, list[Any]] = {"done": [], "running": [], "waiting": [], "failed": []}
    stale = source.tasks[feature] | source.put_off[feature]
    for number in (shard.number for shard in source.scan.shards):
        note, mark = (
            notes.get((source.name, feature, number)),
            damage_mark(source.store / feature, number),
        )
        if number not in stale:
            states["done"].append(number)
        elif note and note.state in ("started", "failed") and (state := live.of(note)):
            states[state].append(number)
        elif note and note.state in ("started", "failed"):
            states["failed"].append(_failed(note))
        elif mark.exists():
            states["failed"].append(
                _failed(Note(source.name, feature, number, "failed", cause=mark.read_text()))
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
        lines.append(
            f"  {name}: {plural(source['items'], 'item')}, {'' if source['complete'] else 'not '}complete"
        )
        details += source["errors"]
        for feature, states in source["features"].items():
            numbers = {state: states[state] for state in ("done", "running", "waiting")}
            numbers["failed"] = [failed["shard"] for failed in states["failed"]]
            counts = [
                f"{len(found):,} {state} ({units.ranges(found)})" for state, found in numbers.items() if found
            ]
            lines.append(f"    {feature}: {', '.join(counts)}")
            if spent := states["time"]:
                stages = ", ".join(f"{stage} {units.span(s)}" for stage, s in spent["seconds"].items())
                lines.append(f"      {spent['speed']:,.0f} x real time per job: {stages}")
                if spent["device_busy"] is not None:
                    lines.append(f"      the GPU was busy {spent['device_busy']:.0%} of the time")
                lines.append(f"      the bottleneck is {spent['bottleneck']}: {spent['advice']}")
            details += [_failure(name, feature, failed) for failed in states["failed"]]
    return "\n".join(lines + details)
