"""Refuses at the start what Snakemake or its Slurm plugin would fail on later and less clearly."""

import os
import re
from pathlib import Path

from featshard.errors import FeatshardError

_SUBMITTED = ("extract", "extract_gpu", "repack", "compare", "fit", "fit_gpu")


def require_writable_state() -> None:
    state = Path(".snakemake")
    for folder in [state, *state.glob("*/")] if state.exists() else [Path()]:
        if not os.access(folder, os.W_OK | os.X_OK):
            raise FeatshardError(
                f"Snakemake keeps its state in {state.absolute()}, and you may not write to "
                f"{folder.absolute()}. Run from a folder of your own, or have its owner run "
                "`chmod -R g+w` on it and use `umask 002`."
            )


def require_fit_for_slurm(array_jobs: str) -> None:
    if any(rule.strip() == "all" or rule.strip().endswith(_SUBMITTED) for rule in array_jobs.split(",")):
        raise FeatshardError(
            "`--slurm-array-jobs` cannot run featshard's rules: the plugin gives every task the same shard. "
            "Leave it out. For fewer jobs in the queue, set `shards_per_job: auto`."
        )
    # Slurm expands `%` in a log's path. A path with `'` the plugin puts in double quotes, where a shell acts.
    folder = str(Path.cwd())
    if found := re.search(r"[%\\\n]", folder) or ("'" in folder and re.search(r"[$`\"]", folder)):
        raise FeatshardError(
            f"the working folder {folder} has {found[0]!r} in its name, "
            "which Slurm or its plugin would expand. "
            "Run from another folder. The output and the corpus may stay where they are."
        )
