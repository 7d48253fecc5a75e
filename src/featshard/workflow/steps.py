"""The work of each rule. A step writes its receipt when it succeeds, and exits with 1 when it does not."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import stat_result
from pathlib import Path

import msgspec

from featshard import audit, models, publish
from featshard.errors import FeatshardError, explain
from featshard.files import atomic
from featshard.history import Note, load_history
from featshard.manifest import MANIFEST_FILE
from featshard.shards import Summary
from featshard.workflow.job import JobRunner
from featshard.workflow.run import Run, scratch_folder

log = logging.getLogger("featshard")


@contextmanager
def _step(run_id: str, receipt: str, log_file: str) -> Iterator[Run]:
    logging.raiseExceptions = False  # a full disk must not bury its own message in tracebacks
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(terminal := logging.StreamHandler())
    terminal.setLevel(logging.INFO)
    try:
        run = Run.load(run_id)
        log.addHandler(logging.FileHandler(log_file, encoding="utf-8"))
        yield run
        Path(receipt).touch()
    except (FeatshardError, OSError) as error:
        log.error("%s", explain(error))
        with suppress(OSError):
            Path(receipt).with_suffix(".error").write_text(explain(error), encoding="utf-8")
        sys.exit(1)


def manifest(run_id: str, source: str, *, receipt: str, log_file: str) -> None:
    """Put the manifest into the store. The source was read while planning, so that `-n` knows it too."""
    with _step(run_id, receipt, log_file) as run:
        if run.orders.sources[source].manifest_changed:
            store = run.store(source)
            with (
                run.manifest(source).path.open("rb") as spooled,
                atomic(store / MANIFEST_FILE, scratch_folder(store, run.id)) as file,
            ):
                shutil.copyfileobj(spooled, file)


def fetch_model(run_id: str, feature: str, *, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        if model := run.orders.features[feature].model:
            models.fetch(model)
            log.info("%s: %s at revision %s", feature, model.name, model.revision)


def extract(
    run_id: str, source: str, feature: str, job: str, *, threads: int, receipt: str, log_file: str
) -> None:
    with _step(run_id, receipt, log_file) as run:
        if not JobRunner(run, source, feature, job, threads, Path(log_file)).make_tars():
            sys.exit(1)


def validate(run_id: str, source: str, *, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        history = load_history(Path(run.orders.output))

        def on_reread(feature: str, shard: int, summary: Summary, status: stat_result) -> None:
            log.info("%s/%s/%06d: reread and validated", source, feature, shard)
            run.note(
                Note(source, feature, shard, "done", identity=summary.identity, modified=status.st_mtime_ns)
            )

        validation = audit.audit(
            [run.target(source, feature) for feature in run.features.values()],
            run.orders.max_skipped,
            lambda feature, shard, tar: history.was_reread(source, feature, shard, tar),
            on_reread,
        )
        Path(receipt).write_bytes(msgspec.json.encode(validation))


def index(run_id: str, source: str, *, validation: str, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        store = run.store(source)
        publish.publish(
            store,
            list(run.features.values()),
            {name: Path(folder) for name, folder in run.orders.sources[source].folders.items()},
            run.manifest(source),
            msgspec.json.decode(Path(validation).read_bytes(), type=publish.Validation),
            scratch_folder(store, run.id),
        )
