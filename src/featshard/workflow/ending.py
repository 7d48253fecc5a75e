"""The last words of a run. Those of a failure come below Snakemake's own, and end with the cause."""

import errno
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from featshard.cache.history import full_disk_mark, read_statuses
from featshard.errors import SHOWN_PROBLEMS, explain, listed
from featshard.format.dataset import DATASET_FILE
from featshard.inspection import summary
from featshard.runs import status
from featshard.runs.lifecycle import Lifecycle
from featshard.store import Store
from featshard.workflow.submissions import Submissions

PREFIX = "featshard: "  # of the first line: `featshard.run` raises what follows
STOPPED = "the run was stopped. Finished shards are kept, and the same command goes on from them."
_REDO_GOES_ON = "Finished shards are kept. A run without `--redo` does what is left of the redo."
_FILES_OF_A_JOB = 8


def of_success(life: Lifecycle, sources: Sequence[str]) -> list[str]:
    """Call it before the run's folder is removed."""
    folder, stores = (
        life.run.folder,
        [life.config.output / s for s in sources if life.plans[s][-1].to_publish],
    )
    warnings = {text: None for found in read_statuses(folder) for text in found.warnings}
    warnings |= {path.read_text(encoding="utf-8"): None for path in folder.glob("sources/*/*.warning")}
    said = [summary.of_store(Store(store)) for store in stores if (store / DATASET_FILE).exists()]
    said[:-1] = [text.partition("\nRead it in Python")[0] for text in said[:-1]]
    return [*said, *(f"warning: {text}" for text in warnings)]


def of_failure(life: Lifecycle, submissions: Submissions, full_disk: OSError | None) -> str:
    folder = life.run.folder
    full_disk = full_disk or _lack_of_room(folder)
    if submissions.refusal and not full_disk:
        return submissions.refusal
    *failures, advice = status.failures(folder, with_killed=not full_disk).split("\n")
    last = (
        [explain(full_disk)]
        if full_disk
        else [_REDO_GOES_ON if life.config.run.redo else advice, *_publishing_the_rest(life)]
    )
    return "\n".join(["the run failed.", *failures, *submissions.endings[:SHOWN_PROBLEMS], *last])


def _publishing_the_rest(life: Lifecycle) -> Iterator[str]:
    done = {(s.source, s.feature, s.shard) for s in read_statuses(life.run.folder) if s.state == "done"}
    parts = []
    for source, (*_, plan) in life.plans.items():
        tars = [
            (source, t.feature, n)
            for _, _, job in plan.all_jobs()
            for n, ts in job.shards.items()
            for t in ts
        ]
        made, unmade = {tar[1] for tar in tars}, {tar[1] for tar in tars if tar not in done}
        if unmade and plan.may_publish_part and not plan.waits:
            parts += [f"{source}/{name}" for name in plan.to_publish if name in made - unmade]
    if parts:
        path = life.config.given[1]
        command = f"featshard run {shlex.quote(str(path)) if path else 'CONFIG'} --only {','.join(parts)}"
        yield f"To publish {listed(parts)} now, without what failed:\n  {command}"


def _lack_of_room(folder: Path) -> OSError | None:
    """Try to make a few files: a job that could make none has left no word of it either."""
    if full_disk_mark(folder).exists():
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.parents[1]))
    try:
        with TemporaryDirectory(dir=folder) as trial:
            for number in range(_FILES_OF_A_JOB):
                Path(trial, str(number)).write_bytes(b"\n")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return OSError(error.errno, error.strerror, str(folder.parents[1]))
    return None
