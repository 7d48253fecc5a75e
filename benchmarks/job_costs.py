"""What a job costs beside its work: Snakemake's share, a model's start, and memory by shard size.

example: python benchmarks/job_costs.py CORPUS      (10,000 items)
"""

import json
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import run_featshard, timed

from featshard.cache.history import load_history

BUILD = """
import json, sys
from featshard import config
from featshard.runs import direct
direct.build(config.parse(json.loads(sys.argv[1])))
"""


def config(corpus: Path, items: int, shard_size: int, **feature: str) -> dict[str, object]:
    source, features = {"path": str(corpus), "limit": items}, {"it": feature or {"extractor": "fbank"}}
    return {"shard_size": shard_size, "sources": {"it": source}, "features": features}


def run(values: dict[str, object]) -> tuple[float, list[tuple[float, float]]]:
    """Return the command's seconds, and each job's whole time and start-up."""
    with TemporaryDirectory() as folder:
        seconds = run_featshard(values, Path(folder), "--cores", "1").seconds
        timings = load_history(Path(folder, "results")).timings["it/it"].values()
    return seconds, [(timing.wall, timing.startup) for timing in timings]


def model_jobs(corpus: Path) -> None:
    """A further job costs what it adds to the command, for the same items."""
    model = {"extractor": "ssl", "model": "facebook/wav2vec2-base-960h", "device": "cpu"}
    run(config(corpus, 1, 1, **model))  # it may have to download
    (apart, jobs), (together, _) = (run(config(corpus, 7, size, **model)) for size in (1, 7))
    importing = statistics.median(
        timed([sys.executable, "-c", "import torch"], Path()).seconds for _ in range(5)
    )
    first, further = max(start for _, start in jobs), (apart - together) / 6
    print(f"the first wav2vec2-base job starts in {first:.1f} s, with the stock model's verdict")
    print(
        f"a further one adds {further:.2f} s: {further / importing:.2f} x `import torch` ({importing:.2f} s)"
    )


def main(corpus: Path) -> None:
    (one, _), (many, jobs) = run(config(corpus, 1, 1)), run(config(corpus, 41, 1))
    own, start = (sum(values) / len(jobs) for values in zip(*jobs, strict=True))
    print(f"a filterbank job starts in {start:.2f} s, and Snakemake adds {(many - one) / 40 - own:.2f} s")
    print(f"a run of one such job takes {one:.1f} s")
    model_jobs(corpus)
    for items in (1000, 10_000):
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-c", BUILD, json.dumps(config(corpus, items, items))]
            print(f"one shard of {items:,} items peaks at {timed(command, Path(folder)).peak_mb:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)).resolve())
