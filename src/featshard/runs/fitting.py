"""The job that fits one set of centroids."""

import logging
import time
from contextlib import closing, suppress
from pathlib import Path

from featshard.cache.history import STATE_FOLDER, fit_note_path
from featshard.errors import FeatshardError
from featshard.extraction.passes import Passes
from featshard.kmeans import fit
from featshard.runs import process
from featshard.runs.orders import Run
from featshard.runs.worker import do_without_gpu, find_gpu, lacking_gpu
from featshard.util import units

_PROGRESS_SECONDS = 2
log = logging.getLogger("featshard")


def fit_centroids(run: Run, name: str, threads: int) -> None:
    """Its note says how far it has come, and stays only if it is killed."""
    orders, feature, note = run.orders.fits[name], run.orders.features[name], fit_note_path(run.folder, name)
    assert feature.upstream
    noted_at = 0.0

    def progressed(seconds: float) -> None:
        nonlocal noted_at
        process.end_start_up()  # the model is loaded by now
        if time.monotonic() - noted_at >= _PROGRESS_SECONDS:
            noted_at = time.monotonic()
            with suppress(OSError):  # the centroids' own write reports a full disk
                note.write_text(f"fitting, with {units.hours(seconds)} read")

    note.write_text("fitting")
    try:
        gpu, problem = find_gpu() if orders.rule == "fit_gpu" else (None, None)
        if problem and (error := lacking_gpu(feature, problem)):
            raise error
        on_gpu, state = run.orders.on_gpu if gpu else (), Path(run.orders.output, STATE_FOLDER)
        with closing(Passes([feature.upstream], on_gpu, threads, state, orders.needs.stored)) as passes:
            if problem:
                do_without_gpu(passes, run.orders, [feature.upstream.name], problem)
            device = "cuda" if gpu and feature.common.device != "cpu" else "cpu"
            fit.fit(feature, run.target(orders.source), run.folder, passes, threads, device, progressed)
    except (FeatshardError, OSError):
        raise
    except Exception as error:
        log.debug("the fit failed", exc_info=True)
        raise FeatshardError(f"{type(error).__name__}: {error} (the log has the traceback)") from error
    finally:
        note.unlink(missing_ok=True)
