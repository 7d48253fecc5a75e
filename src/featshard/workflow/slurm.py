"""Makes Snakemake's Slurm plugin see two ends of a job that it would wait on for ever.

`sacct` reports a cancelled job as "CANCELLED by UID", and the plugin knows only "CANCELLED". It also expects
every preempted job to be requeued, which is each site's choice.
"""

import sys
from collections.abc import Mapping
from typing import Any


class StateReader:
    def __init__(self) -> None:
        self._preempted: set[str] = set()

    def __call__(self, states: Mapping[str, str]) -> dict[str, str]:
        plain = {job: state.partition(" ")[0] for job, state in states.items()}
        preempted = {job for job, state in plain.items() if state == "PREEMPTED"}
        # A job that is requeued has left this state by the next poll.
        ended, self._preempted = preempted & self._preempted, preempted
        return plain | dict.fromkeys(ended, "CANCELLED")


def watch_job_states() -> None:
    plugin: Any = sys.modules.get("snakemake_executor_plugin_slurm")
    if plugin is None:
        return
    if not hasattr(plugin, "query_job_status"):
        print(
            "warning: with this version of the Slurm plugin, a cancelled job may go unnoticed",
            file=sys.stderr,
        )
        return
    query, read = plugin.query_job_status, StateReader()

    async def query_job_status(*arguments: Any, **options: Any) -> tuple[Any, Any]:
        states, seconds = await query(*arguments, **options)
        return (None if states is None else read(states)), seconds

    plugin.query_job_status = query_job_status
