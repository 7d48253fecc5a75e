"""What the steps round the extraction jobs do: fetch and probe a model, and then validate and publish."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

from featshard.cache import history
from featshard.cache.history import TarStatus
from featshard.errors import SHOWN_PROBLEMS, listed
from featshard.extraction import reporting
from featshard.extraction.writer import Validated
from featshard.features import hub
from featshard.features.feature import Feature
from featshard.format.validation import Validation
from featshard.publishing import index, validate
from featshard.runs.run import Run
from featshard.util.files import write_json

log = logging.getLogger("featshard")


def fetch(run: Run, source: str, name: str) -> None:
    plan = run.plan(source)
    if plan and (spec := plan.probe(name)):
        hub.fetch_for(spec.model, spec.extractor, spec.settings)
    elif plan and (feature := plan.features[name]).model:
        hub.fetch_for(feature.model, feature.common.extractor, feature.settings)
        log.info("%s: %s at revision %s", name, feature.model.name, feature.model.revision)


def probe(run: Run, source: str, name: str, threads: int) -> None:
    plan = run.plan(source)
    spec = plan and plan.probe(name)
    if spec and not (path := history.probe_path(run.folder, spec.key)).exists():  # another source's job
        write_json(path, spec.run(threads), sync=False)


def validate_source(run: Run, source: str) -> Validation | None:
    """Return None where finished features must wait for the others to be published."""
    plan, target = run.planned(source)

    def on_reread(feature: str, shard: int, tar: Validated) -> None:
        log.info("%s/%s/%06d: reread and validated", source, feature, shard)
        status = history.read_status(run.folder, source, feature, shard)
        status = status or TarStatus(source, feature, shard, "done", was_there=True)
        history.write_status(run.folder, reporting.done(status, tar))

    features = [plan.features[name] for name in plan.to_publish]
    known = history.load_history(run.output)
    was_reread = partial(known.was_reread, source)
    if changed := list(_changed_meanwhile(plan.made_for(plan.to_publish), known)):
        (run.source_folder(source) / "files.warning").write_text(
            "\nwarning: ".join(changed), encoding="utf-8"
        )
    try:
        return validate.validate(target, features, plan.held, plan.max_skipped, was_reread, on_reread)
    except validate.OutOfStep as error:
        warning = f"{source} is not published until {', '.join(plan.held)} can be: {error}."
        (run.source_folder(source) / "validate.warning").write_text(warning, encoding="utf-8")
        return None


def _changed_meanwhile(features: Mapping[str, Feature], known: history.History) -> Iterator[str]:
    for name, feature in features.items():
        found = feature.dependencies
        seen = found and known.classes.get(found.key)
        if found and seen and (files := seen.changed_under(found.fingerprint)):
            yield (
                f"{listed(files[:SHOWN_PROBLEMS])} changed while {name!r} was computed, so its arrays may "
                "disagree. Run again, which computes them anew."
            )


def publish_store(run: Run, source: str, validation: Validation | None) -> None:
    plan, target = run.planned(source)
    if validation:
        index.publish(target, [plan.features[name] for name in plan.to_publish], validation)
