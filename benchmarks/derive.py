"""What a source made from a store costs: repacking beside `cp`, and planning beside that of the corpus.

examples: python benchmarks/derive.py repack
          python benchmarks/derive.py plan --items 1000000
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import CORES, Cost, run_featshard, timed
from make_corpus import make_corpus
from scale import write_source

# Arrays of the size that a layer of a base model gives, and a score that costs nothing.
CODE = """
import numpy as np

class States:
    sample_rate, frame_shift = 16000, 0.02

    def __call__(self, waves):
        return [np.resize(wave, (len(wave) // 320, 768)) for wave in waves]

class Score:
    reads = "text"

    def __call__(self, texts):
        return [np.float32(text[-1]) for text in texts]
"""
WITHOUT_SNAKEMAKE = """
import json, sys
from featshard import config
from featshard.runs import direct
direct.build(config.parse(json.loads(sys.argv[1])), int(sys.argv[2]), may_fork=True)
"""


def show(what: str, cost: Cost, more: str) -> None:
    print(f"  {what:34} {cost.seconds:6.1f} s {cost.cpu_seconds:6.1f} s of CPU  {more}", flush=True)


def repack(folder: Path, items: int) -> None:
    make_corpus(folder / "corpus", items)
    for name, extractor, copies in (("states", "mine:States", 1), ("fbank", "fbank", 5)):
        source = {"path": "corpus", "speeds": [1 + step / 1000 for step in range(copies)]}
        config = {"output": "parent", "sources": {"it": source}, "features": {name: extractor}}
        run_featshard(config | {"shards_per_job": "auto"}, folder)
        tars = sorted(folder.glob("parent/it/*/*.tar"))
        size = sum(tar.stat().st_size for tar in tars)
        print(f"{name}: {items * copies:,} items, {size / 1e9:.1f} GB, {CORES} cores")
        derived = {"output": "new", "shards_per_job": "auto", "sources": {"it": "parent/it"}}
        commands = {
            "cp, then sync": ["sh", "-c", "cp -r --reflink=never parent/it new && sync -f new"],
            "cp, left in the page cache": ["cp", "-r", "--reflink=never", "parent/it", "new"],
            "featshard run": None,
            "the same steps without Snakemake": [
                sys.executable,
                "-c",
                WITHOUT_SNAKEMAKE,
                json.dumps(derived),
                CORES,
            ],
        }
        durable = None
        for what, command in commands.items():
            timed(["sh", "-c", 'cat "$@" > /dev/null', "sh", *tars], folder)
            cost = timed(command, folder) if command else run_featshard(derived, folder)
            durable = durable or cost.seconds
            show(
                what, cost, f"{size / 1e6 / cost.seconds:5.0f} MB/s, {durable / cost.seconds:.2f} x the first"
            )
            shutil.rmtree(folder / "new")
        shutil.rmtree(folder / "parent")


def plan(folder: Path, items: int) -> None:
    """Each command plans all items, writes their manifest, and makes one shard."""
    write_source(folder, items)
    config = {"shards_per_job": "auto", "sources": {"it": "items.jsonl"}, "features": {"score": "mine:Score"}}
    print(f"{items:,} items")
    planned = run_featshard(config, folder, "--only", "it/score/0")
    show("the corpus", planned, f"{planned.peak_mb:.0f} MB")
    run_featshard(config, folder)
    for name, keys in (("all", {}), ("half", {"where": {"score": {"min": 5}}})):
        sources = {"sources": {name: {"path": "results/it", **keys}}}
        cost = run_featshard(config | sources, folder, "--only", f"{name}/score/0")
        show(f"{name} of its store", cost, f"{cost.peak_mb:.0f} MB, {cost.peak_mb / planned.peak_mb:.2f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["repack", "plan"])
    parser.add_argument("--items", type=int, default=4000)
    given = parser.parse_args()
    with TemporaryDirectory() as top:
        Path(top, "mine.py").write_text(CODE)
        {"repack": repack, "plan": plan}[given.what](Path(top), given.items)
