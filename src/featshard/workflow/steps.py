"""What each rule's script runs. A step writes its receipt if it succeeds, and else exits with 1.

Each is a process of its own, so it imports only what it needs.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featshard.errors import FeatshardError, explain
from featshard.util import process

if TYPE_CHECKING:
    from featshard.runs.run import Run

Job = Any  # the object `snakemake` of a script
log = logging.getLogger("featshard")


@contextmanager
def _step(job: Job) -> Iterator["Run"]:
    process.begin_start_up()
    from featshard.runs import lock
    from featshard.runs.run import Run

    receipt = Path(job.output[0])
    logging.raiseExceptions = False  # a full disk must not bury its own message in tracebacks
    log.setLevel(logging.DEBUG)
    log.propagate = False
    # On Slurm this goes into the job's own log. On one machine, the run's last words say the same.
    log.addHandler(
        errors := logging.StreamHandler() if "SLURM_JOB_ID" in os.environ else logging.NullHandler()
    )
    errors.setLevel(logging.ERROR)
    try:
        run = Run.linked(job.wildcards.run)
        log.addHandler(handler := logging.FileHandler(job.log[0], encoding="utf-8"))
        assert handler.stream
        lock.mark_as_in_use(handler.stream.fileno())
        yield run
        receipt.touch()
    except (FeatshardError, OSError) as error:
        log.error("%s", explain(error))
        with suppress(OSError):
            receipt.with_suffix(".error").write_text(explain(error), encoding="utf-8")
            if isinstance(error, FeatshardError):  # another try would meet it again
                receipt.with_suffix(".final").touch()
        sys.exit(1)
    finally:
        process.prepare_to_exit()


def plan(job: Job) -> None:
    with _step(job) as run:
        from featshard.runs.planning import plan_as_job

        process.end_start_up()
        plan_as_job(run, job.wildcards.source, int(job.wildcards.get("round", 0)))


def fetch_model(job: Job) -> None:
    with _step(job) as run:
        from featshard.runs.stages import fetch

        fetch(run, job.wildcards.source, job.wildcards.feature)


def probe(job: Job) -> None:
    with _step(job) as run:
        from featshard.runs import stages

        signal.signal(signal.SIGINT, signal.SIG_DFL)  # at once, and with no traceback
        process.end_start_up()
        stages.probe(run, job.wildcards.source, job.wildcards.feature, job.threads)


def extract(job: Job) -> None:
    with _step(job) as run:
        from featshard.extraction import gpus
        from featshard.extraction.job import Allocation, run_job
        from featshard.extraction.reporting import Reporter

        plan, target = run.planned(job.wildcards.source)
        spec = plan.jobs[job.wildcards.feature][job.wildcards.job]
        given = Allocation(job.threads, _memory(job), True, None, str(Path(job.log[0]).resolve()))
        given.started = time.perf_counter() - process.age()
        if spec.rule == "extract_gpu":
            # Between its calls, OpenMP would spin on the cores that the decoders need.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            if plan.local_gpus:
                given.turn = gpus.Turn(plan.local_gpus, run.folder)
                given.cores = spec.threads if job.threads == gpus.cores_to_book(spec.threads) else job.threads

        def stop(number: int, frame: object) -> None:
            process.kill_workers()
            Reporter(spec, target, given.log_file).stopped()
            os._exit(128 + number)  # at once: a thread may be deep in a long batch

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        process.keep_freed_memory()
        if not run_job(spec, target, given):
            sys.exit(1)


def _memory(job: Job) -> int | None:
    megabytes = job.resources.get("mem_mb_per_cpu", 0) * job.threads or job.resources.get("mem_mb")
    return megabytes << 20 if isinstance(megabytes, int) else None


def fit(job: Job) -> None:
    with _step(job) as run:
        from featshard.extraction import gpus
        from featshard.kmeans.job import fit_centroids

        plan, target = run.planned(job.wildcards.source)
        spec, turn = plan.fits[job.wildcards.feature], gpus.Turn(plan.local_gpus, run.folder)
        if spec.rule == "fit_gpu" and plan.local_gpus:
            turn.queue()
            turn.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # at once, and with no traceback
        process.keep_freed_memory()
        fit_centroids(target, job.wildcards.feature, job.threads, spec.rule == "fit_gpu", spec.needs.stored)


def validate(job: Job) -> None:
    with _step(job) as run:
        import msgspec

        from featshard.runs.stages import validate_source

        process.end_start_up()
        Path(job.output[0]).write_bytes(msgspec.json.encode(validate_source(run, job.wildcards.source)))


def index(job: Job) -> None:
    with _step(job) as run:
        import msgspec

        from featshard.format.validation import Validation
        from featshard.runs.stages import publish_store

        process.end_start_up()
        validation = msgspec.json.decode(Path(job.input[0]).read_bytes(), type=Validation | None)
        publish_store(run, job.wildcards.source, validation)
