"""The work of each rule. A step writes its receipt when it succeeds, and exits with 1 when it does not."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from featshard import audit, models, publish
from featshard.errors import FeatshardError, explain
from featshard.extract import Validated
from featshard.files import atomic
from featshard.history import Note, load_history
from featshard.manifest import MANIFEST_FILE
from featshard.workflow.job import JobRunner
from featshard.workflow.run import Run, scratch_folder

log = logging.getLogger("featshard")


@contextmanager
def _step(run_id: str, receipt: str, log_file: str) -> Iterator[Run]:
    logging.raiseExceptions = False  # a full disk must not bury its own message in tracebacks
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(terminal := logging.StreamHandler())
    terminal.setLevel(logging.WARNING)  # the run shows progress itself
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
    with _step(run_id, receipt, log_file) as run:
        store_manifest(run, source)


def fetch_model(run_id: str, feature: str, *, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        fetch(run, feature)


def extract(
    run_id: str, source: str, feature: str, job: str, *, threads: int, receipt: str, log_file: str
) -> None:
    with _step(run_id, receipt, log_file) as run:
        if not JobRunner(run, source, feature, job, threads, Path(log_file)).make_tars():
            sys.exit(1)


def validate(run_id: str, source: str, *, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        Path(receipt).write_bytes(msgspec.json.encode(audit_source(run, source)))


def index(run_id: str, source: str, *, validation: str, receipt: str, log_file: str) -> None:
    with _step(run_id, receipt, log_file) as run:
        publish_store(
            run, source, msgspec.json.decode(Path(validation).read_bytes(), type=publish.Validation)
        )


def store_manifest(run: Run, source: str) -> None:
    """Put the manifest into the store. The source was read while planning, so that `-n` knows it too."""
    if run.orders.sources[source].manifest_changed:
        store = run.store(source)
        with (
            run.manifest(source).path.open("rb") as spooled,
            atomic(store / MANIFEST_FILE, scratch_folder(store, run.id)) as file,
        ):
            shutil.copyfileobj(spooled, file)


def fetch(run: Run, feature: str) -> None:
    spec = run.orders.features[feature]
    if spec.model:
        models.fetch(spec.model, tokenizer=spec.settings["extractor"] == "text")
        log.info("%s: %s at revision %s", feature, spec.model.name, spec.model.revision)


def audit_source(run: Run, source: str) -> publish.Validation:
    history = load_history(Path(run.orders.output))

    def on_reread(feature: str, shard: int, tar: Validated) -> None:
        log.info("%s/%s/%06d: reread and validated", source, feature, shard)
        run.note_done(Note(source, feature, shard, "done"), tar)

    targets = [run.target(source, feature) for feature in run.features.values()]
    return audit.audit(targets, run.orders.max_skipped, partial(history.was_reread, source), on_reread)


def publish_store(run: Run, source: str, validation: publish.Validation) -> None:
    store, features = run.store(source), list(run.features.values())
    folders = {name: Path(folder) for name, folder in run.orders.sources[source].folders.items()}
    publish.publish(store, features, folders, run.manifest(source), validation, scratch_folder(store, run.id))
