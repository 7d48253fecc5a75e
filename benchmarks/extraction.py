"""Times the whole `featshard run` beside peers that do the same job on the same cores.

example: python benchmarks/extraction.py CORPUS fbank wav
"""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import CORES, run_featshard, timed, utterances

import featshard
from featshard import models

WAV2VEC2, BERT = "facebook/wav2vec2-base-960h", "google-bert/bert-base-uncased"


@dataclass
class Job:
    feature: dict[str, Any]
    peers: list[str]
    items: int | None = None  # None: the whole corpus
    source: dict[str, Any] = field(default_factory=dict)


JOBS = {
    "fbank": Job({"extractor": "fbank"}, ["lhotse_commands", "lhotse_cuts", "lhotse_loop", "decode_only"]),
    "wav": Job({"extractor": "audio"}, ["sox"]),
    "wav-speeds": Job({"extractor": "audio"}, ["sox"], source={"speeds": [0.9, 1.0, 1.1]}),
    "ssl": Job({"extractor": "ssl", "model": WAV2VEC2}, ["ssl_loop", "ssl_padded"], 100),
    "ssl-bfloat16": Job({"extractor": "ssl", "model": WAV2VEC2, "precision": "bfloat16"}, ["ssl_loop"], 100),
    "codec": Job({"extractor": "codec", "model": "encodec"}, ["codec_loop"], 200),
    "text": Job({"extractor": "text", "model": BERT}, ["text_loop"], 1000),
}


def local_model(name: str, scratch: Path) -> str:
    if name != "encodec":
        model = models.resolve(name, None)
        models.fetch(model, tokenizer=name == BERT)
        return name
    import transformers  # EnCodec at 24 kHz with random weights: its speed does not depend on them

    transformers.EncodecModel(transformers.EncodecConfig()).save_pretrained(scratch / name)
    transformers.EncodecFeatureExtractor().save_pretrained(scratch / name)
    return str(scratch / name)


def warm(items: list[tuple[str, Path, str]]) -> None:
    for _, path, _ in items:
        path.read_bytes()


def compare(name: str, corpus: Path, peers: list[str] | None, scratch: Path) -> None:
    job = JOBS[name]
    items, feature = utterances(corpus, job.items), dict(job.feature)
    if "model" in feature:
        feature |= {"model": local_model(feature["model"], scratch), "device": "cpu"}
    config = {
        "sources": {"it": {"path": str(corpus), "limit": len(items), **job.source}},
        "features": {"it": feature},
    }
    with TemporaryDirectory(dir=scratch) as folder:
        warm(items)
        ours = run_featshard(config, Path(folder)).seconds
        info = featshard.open(Path(folder, "results/it")).info
    audio, megabytes = info["seconds"], info["features"]["it"]["bytes"] / 1e6
    print(f"{name}: {info['items']:,} items, {audio:,.0f} s of audio, {megabytes:,.0f} MB, {CORES} cores")
    print(f"  {'featshard':16} {ours:6.1f} s {audio / ours:8.1f} x real time", end="")
    print(f"  {megabytes / ours / CORES:.0f} MB/s per core", flush=True)

    argument = feature.get("model") or ",".join(map(str, job.source.get("speeds", [1])))
    threads = str(CORES if "model" in feature else 1)
    for peer in job.peers if peers is None else [peer for peer in job.peers if peer in peers]:
        with TemporaryDirectory(dir=scratch) as folder:
            command = [
                sys.executable,
                Path(__file__).resolve().with_name("peers.py"),
                peer,
                corpus,
                len(items),
                argument,
            ]
            warm(items)
            theirs = timed(command, Path(folder), OMP_NUM_THREADS=threads).seconds
        print(
            f"  {peer:16} {theirs:6.1f} s {audio / theirs:8.1f} x real time  ratio {theirs / ours:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a LibriSpeech folder, as make_corpus.py writes")
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--peers", nargs="*", help="run only these")
    arguments = parser.parse_args()
    for job_name in arguments.jobs:
        with TemporaryDirectory() as top:
            compare(job_name, arguments.corpus.resolve(), arguments.peers, Path(top))
