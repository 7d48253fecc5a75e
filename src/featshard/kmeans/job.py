"""The job that fits one set of centroids."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from featshard.cache.history import fit_status_path
from featshard.cache.target import Target
from featshard.errors import FeatshardError
from featshard.extraction.job import load_engines
from featshard.kmeans import fit
from featshard.util import process, units

_PROGRESS_SECONDS = 2
log = logging.getLogger("featshard")


def fit_centroids(target: Target, name: str, threads: int, wants_gpu: bool, stored: Sequence[str]) -> None:
    """Its status file says how far it has come, and stays only if it is killed."""
    feature, status = target.features[name], fit_status_path(target.run_folder, name)
    written_at = 0.0

    def progressed(seconds: float) -> None:
        nonlocal written_at
        process.end_start_up()  # the model is loaded by now
        if time.monotonic() - written_at >= _PROGRESS_SECONDS:
            written_at = time.monotonic()
            with suppress(OSError):  # the centroids' own write reports a full disk
                status.write_text(f"fitting, with {units.hours(seconds)} read")

    status.write_text("fitting")
    try:
        with ExitStack() as exits:
            engines = load_engines(feature.inputs, target, threads, wants_gpu, stored, exits, [feature])
            engines.raise_for(name)
            device = "cuda" if engines.has_gpu and feature.common.device != "cpu" else "cpu"
            fit.fit(feature, target, engines, threads, device, progressed)
    except (FeatshardError, OSError):
        raise
    except Exception as error:
        log.debug("the fit failed", exc_info=True)
        raise FeatshardError(f"{type(error).__name__}: {error} (the log has the traceback)") from error
    finally:
        status.unlink(missing_ok=True)
