"""The work on the submitting host, before and after the extraction jobs."""

import logging
import shutil
from functools import partial
from pathlib import Path

from featshard.cache.history import Note, load_history
from featshard.extraction.sink import Validated
from featshard.features import hub
from featshard.format.manifest import MANIFEST_FILE
from featshard.format.validation import Validation
from featshard.publishing import index, validate
from featshard.runs.orders import Run, scratch_folder
from featshard.util.files import atomic

log = logging.getLogger("featshard")


def store_manifest(run: Run, source: str) -> None:
    """Record a new store's items, so that they keep their shards. The source was read while planning."""
    if run.orders.sources[source].store_manifest:
        store = run.store(source)
        with (
            run.manifest(source).path.open("rb") as spooled,
            atomic(store / MANIFEST_FILE, scratch_folder(store, run.id)) as file,
        ):
            shutil.copyfileobj(spooled, file)


def fetch(run: Run, name: str) -> None:
    feature = run.orders.features[name]
    if feature.model:
        hub.fetch(feature.model, tokenizer=feature.input.text, adapter=feature.settings.get("adapter"))
        log.info("%s: %s at revision %s", name, feature.model.name, feature.model.revision)


def validate_source(run: Run, source: str) -> Validation | None:
    """Return None where finished features must wait for the others to be published."""
    history, orders = load_history(Path(run.orders.output)), run.orders.sources[source]

    def on_reread(feature: str, shard: int, tar: Validated) -> None:
        log.info("%s/%s/%06d: reread and validated", source, feature, shard)
        run.note_done(run.read_note(source, feature, shard) or Note(source, feature, shard, "done"), tar)

    features = [run.orders.features[name] for name in orders.to_publish]
    was_reread = partial(history.was_reread, source)
    try:
        return validate.validate(
            run.target(source), features, orders.held, run.orders.max_skipped, was_reread, on_reread
        )
    except validate.OutOfStep as error:
        log.error("warning: %s is not published until %s can be: %s.", source, ", ".join(orders.held), error)
        return None


def publish_store(run: Run, source: str, validation: Validation | None) -> None:
    features = [run.orders.features[name] for name in run.orders.sources[source].to_publish]
    if validation:
        index.publish(run.target(source), features, validation, scratch_folder(run.store(source), run.id))
