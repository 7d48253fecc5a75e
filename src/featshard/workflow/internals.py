"""Every use of Snakemake beyond its public interfaces, apart from our subclasses of its executors.

Each function here names what it needs. Where a later Snakemake lacks one of those names, it gives one
warning and returns what stock Snakemake would do. docs/architecture.md says why each is needed.
"""

import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
Workflow = Any  # Snakemake's

# What our executors call, replace or assign to. A lost name that is only assigned to would fail in silence.
_OF_ANY_EXECUTOR = {
    "snakemake.jobs:Job": ["attempt", "restart_times", "wildcards_dict"],
    "snakemake.scheduling.job_scheduler:JobScheduler": ["error_callback", "keepgoing"],
    "snakemake_interface_executor_plugins.executors.remote:RemoteExecutor": ["sleep", "wait", "wait_thread"],
}
_OF_SLURM = {
    "snakemake.jobs:Job": ["_resources"],
    "snakemake.rules:Rule": ["expand_resources"],
    "snakemake_executor_plugin_slurm:": ["get_submit_command", "set_gres_string"],
    "snakemake_executor_plugin_slurm:Executor": [
        "_failed_nodes",
        "check_active_jobs",
        "run_job",
        "cancel_jobs",
    ],
}
_has_warned = False


def _or_stock(stock: Callable[[], Any], loss: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*arguments: P.args, **named: P.kwargs) -> T:
            global _has_warned
            try:
                return function(*arguments, **named)
            except (AttributeError, ImportError) as error:
                if not _has_warned:
                    _has_warned = True
                    print(
                        f"warning: this Snakemake or its plugin has changed ({error}), so {loss}. "
                        "Install featshard again to get the versions that it was tested with.",
                        file=sys.stderr,
                    )
                return cast(T, stock())

        return guarded

    return decorate


@dataclass
class Mode:
    """How Snakemake was started."""

    is_main: bool = True  # and not a job on a cluster, which reads the Snakefile too
    is_imported: bool = False  # by another workflow, as a module
    is_dry_run: bool = False
    runs_jobs: bool = True
    verbose: bool = False
    config_files: list[str] = field(default_factory=list)
    cluster: bool = False
    cores: int = 1
    forced: frozenset[str] = frozenset()  # rules, or "*" for all


def _mode_from_arguments() -> Mode:
    words = {word.partition("=")[0] for word in sys.argv}
    is_dry_run = bool(words & {"-n", "--dry-run", "--dryrun"})
    draws = bool(words & {"--dag", "--rulegraph", "--filegraph", "--summary", "--touch", "--unlock"})
    return Mode(
        is_main="--target-jobs" not in words,
        is_dry_run=is_dry_run,
        runs_jobs=not (is_dry_run or draws),
        config_files=[
            path for flag, path in zip(sys.argv, sys.argv[1:], strict=False) if flag == "--configfile"
        ],
        cluster=bool(words & {"--profile", "--executor"}),
        cores=os.cpu_count() or 1,
    )


@_or_stock(_mode_from_arguments, "featshard goes by the command line to tell how it was started")
def mode(workflow: Workflow, *, while_parsing: bool = False) -> Mode:
    """Only the first two fields, `verbose` and `config_files` are known `while_parsing`."""
    found = Mode(workflow.is_main_process, not workflow.modifier.is_main_snakefile())
    found.verbose, found.config_files = workflow.output_settings.verbose, list(map(str, workflow.configfiles))
    if while_parsing:
        return found
    resources, dag = workflow.resource_settings, workflow.dag_settings
    has_executor = workflow.executor_plugin is not None  # --dag, --summary and the like have none
    found.is_dry_run = has_executor and workflow.dryrun
    found.runs_jobs = has_executor and not (workflow.dryrun or workflow.touch)
    # A dry run hides its executor, but Snakemake gives default resources to remote ones alone.
    is_remote_dry_run = (
        found.is_dry_run and resources.nodes is not None and resources.default_resources is not None
    )
    found.cluster, found.cores = bool(workflow.non_local_exec or is_remote_dry_run), resources.cores or 1
    found.forced = frozenset(["*"] if dag.forceall else map(str, dag.forcerun))
    return found


@_or_stock(lambda: (None, {}), "the rules get only the resources that the profile names")
def profile_resources(workflow: Workflow, rule: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the default resources, None where no job is submitted, and those set for this rule."""
    settings = workflow.resource_settings
    given = settings.overwrite_resources.get(workflow.modifier.modify_rulename(rule), {})
    own = {name: getattr(value, "_value", value) for name, value in given.items()}
    if settings.nodes is None:
        return None, own
    defaults = settings.default_resources or {}
    stock = getattr(defaults, "DEFAULTS", {}).get("full", {}).values()
    return {name: value for name, value in defaults.items() if _formula(value) not in stock}, own


def _formula(resource: Any) -> str | None:
    """Snakemake adds its own guesses to a profile's defaults, and only their text tells them apart."""
    evaluate = getattr(resource, "_evaluator", None)
    return inspect.getclosurevars(inspect.unwrap(evaluate)).nonlocals.get("value") if evaluate else None


@_or_stock(lambda: True, "every source waits for a checkpoint")
def is_made_by_a_rule(workflow: Workflow, path: str) -> bool:
    return any(rule.is_producer(path) for rule in workflow.rules)


@_or_stock(lambda: None, "a dry run takes longer")
def end_dry_run_at_its_table(workflow: Workflow) -> None:
    """As under `--quiet`, which spares the walk through each job, but with the table."""
    from snakemake.settings.enums import Quietness

    _require({"snakemake.settings.types:OutputSettings": ["quiet"]})
    workflow.output_settings.quiet = {Quietness.RULES, Quietness.PROGRESS}


@_or_stock(lambda: None, "jobs are retried, polled and cancelled as the plugin does it")
def supervise_executor(workflow: Workflow) -> str | None:
    """Put our subclass before the executor that Snakemake is about to make. Return the plugin's name."""
    from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

    plugin = workflow.executor_plugin
    if not issubclass(plugin.executor, RemoteExecutor):
        return None
    _require(_OF_ANY_EXECUTOR)
    from featshard.workflow.executor import Supervised

    if plugin.name == "slurm":
        _require(_OF_SLURM)
        from featshard.workflow.slurm.executor import SlurmExecutor

        plugin.executor = SlurmExecutor
    elif not issubclass(plugin.executor, Supervised):
        plugin.executor = type(plugin.executor.__name__, (Supervised, plugin.executor), {})
    return str(plugin.name)


@_or_stock(lambda: "", "array jobs are not looked for")
def slurm_array_jobs(workflow: Workflow) -> str:
    return str(workflow.executor_settings.array_jobs or "")


def cancel_scheduler_timers() -> None:
    """Snakemake leaves them running, and Python would wait for them: one `max-jobs-per-timespan`."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and (thread.function.__module__ or "").startswith("snakemake"):
            thread.cancel()


def log_files() -> list[str]:
    from snakemake.logging import logger

    handlers = [
        *logger.handlers,
        *(h for one in logger.handlers for h in getattr(getattr(one, "listener", None), "handlers", ())),
    ]
    return [str(Path(one.baseFilename)) for one in handlers if hasattr(one, "baseFilename")]


def _require(needs: dict[str, list[str]]) -> None:
    for place, names in needs.items():
        module, _, kind = place.partition(":")
        owner = getattr(importlib.import_module(module), kind) if kind else importlib.import_module(module)
        for name in names:
            if not (hasattr(owner, name) or name in _names_in(owner)):
                raise AttributeError(f"{place.replace(':', '.').rstrip('.')} has no `{name}`")


def _names_in(kind: Any) -> set[str]:
    """Attributes of instances show only in the class's code."""
    members = [member for base in getattr(kind, "__mro__", ()) for member in vars(base).values()]
    return {name for member in members if hasattr(member, "__code__") for name in member.__code__.co_names}
