"""Times models on a GPU, beside the scripts that a user would write and the machine's own limits.

It needs no downloads: the architectures are real, and their weights random. It is sized to take about nine
minutes on an H100 with 16 cores, and needs 45 GB of disk. Without a GPU it rehearses, with one layer and a
few items, and its figures mean nothing.

example: python benchmarks/gpu.py [wavlm-large ...]
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers as tf
from gpu_peers import Script
from harness import CORES, run_featshard, timed, utterances
from make_corpus import EXAMPLE, make_corpus

import featshard
from featshard import config
from featshard.cache.history import load_history
from featshard.features import hub
from featshard.features.building import make_feature
from featshard.features.engine import Engine
from featshard.runs import direct

ON_GPU = torch.cuda.is_available()
DEVICE, PRECISION = ("cuda", "float16") if ON_GPU else ("cpu", "float32")
FILES = 2000 if ON_GPU else 3  # longer runs go through them again and again
SCRIPT_SECONDS = 3 if ON_GPU else 0
_LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
_SMALL_WHISPER = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072, "decoder_layers": 1}


def depth(layers: int) -> int:
    return layers if ON_GPU else 1


def tokenizer() -> Any:
    words = dict.fromkeys(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(EXAMPLE / "sentences.txt").read_text().lower().split()]
    )
    return tf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


class Case(NamedTuple):
    extractor: str
    config: Callable[[], Any]
    front_end: Callable[[], Any]
    items: int
    is_hot: bool = False  # it is also timed alone, and as a whole command


CASES = {  # HuBERT-base has the first's architecture
    "wav2vec2-base": Case(
        "ssl",
        lambda: tf.Wav2Vec2Config(num_hidden_layers=depth(12)),
        tf.Wav2Vec2FeatureExtractor,
        50_000,
        True,
    ),
    "wavlm-large": Case(
        "ssl",
        lambda: tf.WavLMConfig(
            **_LARGE, num_hidden_layers=depth(24), feat_extract_norm="layer", do_stable_layer_norm=True
        ),
        lambda: tf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
        50_000,
        True,
    ),
    "w2v-bert": Case(
        "ssl",
        lambda: tf.Wav2Vec2BertConfig(num_hidden_layers=depth(24)),
        tf.SeamlessM4TFeatureExtractor,
        5000,
    ),
    "whisper-small": Case(
        "ssl",
        lambda: tf.WhisperConfig(**_SMALL_WHISPER, encoder_layers=depth(12)),
        tf.WhisperFeatureExtractor,
        5000,
    ),
    "encodec": Case("codec", tf.EncodecConfig, tf.EncodecFeatureExtractor, 5000),
    "dac": Case(
        "codec",
        lambda: tf.DacConfig(decoder_hidden_size=16, encoder_hidden_size=64 if ON_GPU else 8),
        tf.DacFeatureExtractor,
        4000,
    ),
    "mimi": Case(
        "codec", lambda: tf.MimiConfig(num_hidden_layers=depth(8)), tf.EncodecFeatureExtractor, 4000
    ),
    "bert": Case("text", lambda: tf.BertConfig(num_hidden_layers=depth(12)), tokenizer, 30_000),
}


def save_model(case: Case, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = tf.AutoModel.from_config(case.config())
    for name, tensor in model.state_dict().items():
        if name.endswith(("codebook.embed", "embed_sum")):  # they start as zeros
            tensor.normal_()
    model.save_pretrained(folder)
    case.front_end().save_pretrained(folder)


def seconds_of(work: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def limits(scratch: Path) -> None:
    size, repeats = (8192, 100) if ON_GPU else (512, 2)
    matrix = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, PRECISION))
    spent = min(seconds_of(lambda: [(matrix @ matrix).shape for _ in range(repeats)]) for _ in range(3))
    block, blocks = os.urandom(1 << 24), 256 if ON_GPU else 2
    with (scratch / "disk").open("wb", buffering=0) as file:
        writing = seconds_of(lambda: [[file.write(block) for _ in range(blocks)], os.fsync(file.fileno())])
    (scratch / "disk").unlink()
    flops, rate = 2 * size**3 * repeats / spent, len(block) * blocks / writing
    print(f"it multiplies at {flops / 1e12:,.1f} TFLOP/s: {flops / 14e9:,.0f} x for wav2vec2-base")
    print(f"the disk writes {rate / 1e9:.2f} GB/s: {rate / 76_800:,.0f} x for 768 float16 values a frame")


def model_alone(feature: dict[str, Any], state: Path, profile: bool = False) -> float:
    """From waveforms on the host to arrays on the host. Every batch has new shapes."""
    parsed = config.parse_feature("it", feature, Path.cwd())
    engine = Engine(make_feature("it", parsed, hub.resolve(feature["model"], None)), DEVICE)
    engine.extractor.state_folder = state
    engine.load()
    random = np.random.default_rng(0)
    noise = random.standard_normal(32 * 16_000, np.float32) / 10

    def window() -> list[np.ndarray]:
        seconds = np.clip(random.lognormal(1.78, 0.6, 430 if ON_GPU else 1), 1.3, 32)
        return [noise[: int(length * 16_000)] for length in seconds]

    def run(windows: list[list[np.ndarray]]) -> None:
        waits: list[Any] = []
        for waves in windows:
            waits.append(engine.start(waves, ["noise"] * len(waves)))
            if len(waits) > 1:
                waits.pop(0)()
        waits[0]()

    run([window(), window()])
    windows = [window() for _ in range(6 if ON_GPU else 1)]
    speed = sum(len(wave) for waves in windows for wave in waves) / 16_000 / seconds_of(lambda: run(windows))
    print(f"  alone, through {engine.extractor.runner.backend}: {speed:,.0f} x")
    if profile:
        with torch.profiler.profile() as profiler:
            run(windows[:1])
        kind, key = ("CUDA", "self_device_time_total") if ON_GPU else ("CPU", "self_cpu_time_total")
        rows = [(getattr(r, key), r.key) for r in profiler.key_averages() if r.device_type.name == kind]
        total = sum(spent for spent, _ in rows) or 1
        print("    " + "; ".join(f"{name:.30} {spent / total:.0%}" for spent, name in sorted(rows)[:-9:-1]))
    return speed


class Run(NamedTuple):
    audio: float
    seconds: float
    startup: float
    working: float  # the job's seconds after its start-up
    busy: float | None

    def __str__(self) -> str:
        busy = "unknown" if self.busy is None else f"{min(1.0, self.busy / self.working):.0%}"
        return (
            f"{self.audio / self.working:,.0f} x after a start-up of {self.startup:.1f} s; device busy {busy}"
        )


def extract(
    feature: dict[str, Any], files: list[Any], items: int, scratch: Path, as_command: bool, cores: int = CORES
) -> Run:
    """A feature that names no `device` gets the default `shards_per_job` too."""
    with TemporaryDirectory(dir=scratch) as name:
        folder, chosen = Path(name), (files[n % len(files)] for n in range(items if ON_GPU else len(files)))
        rows = ({"id": str(n), "audio": str(path), "text": text} for n, (_, path, text) in enumerate(chosen))
        (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        values = {
            "output": str(folder / "results"),
            "sources": {"it": str(folder / "items.jsonl")},
            "features": {"it": feature},
        }
        if device := feature.get("device"):
            values["shards_per_job"] = 1000 if device == "cuda" or not as_command else "auto"
        if as_command:
            every = os.sched_getaffinity(0)
            os.sched_setaffinity(0, sorted(every)[:cores])
            seconds = run_featshard(values, folder, "--cores", str(cores)).seconds
            os.sched_setaffinity(0, every)
        else:
            seconds = seconds_of(lambda: direct.build(config.parse(values), CORES))
        timings = list(load_history(folder / "results").timings["it/it"].values())
        audio = featshard.open(folder / "results/it").info["seconds"]
    startup, wall = sum(timing.startup for timing in timings), sum(timing.wall for timing in timings)
    busy = None if timings[-1].device is None else sum(timing.device or 0 for timing in timings)
    return Run(audio, seconds, startup, wall - startup, busy)


def compare(name: str, case: Case, files: list[Any], scratch: Path, importing: float) -> None:
    print(name)
    save_model(case, model := scratch / name)
    feature = {"extractor": case.extractor, "model": str(model), "precision": PRECISION, "device": DEVICE}
    feature |= {} if case.extractor == "codec" else {"dtype": "float16"}
    script = Script(model, DEVICE, getattr(torch, PRECISION))
    sizes = (256 if name == "bert" else 32, 1) if ON_GPU else (2, 1)
    padded, loop = (
        script.speed(files * (10 if ON_GPU else 1), size, SCRIPT_SECONDS, scratch) for size in sizes
    )
    best, start = max(padded, loop), importing + script.loading_seconds
    del script
    print(f"  the script after its start-up: {padded:,.0f} x in padded batches, {loop:,.0f} x one by one")
    if case.is_hot:
        model_alone(feature, scratch, profile=True)
        if ON_GPU:
            with mock.patch.dict(os.environ, FEATSHARD_TRITON="0"):
                model_alone(feature, scratch)
    torch.cuda.empty_cache()
    run = extract(feature, files, case.items, scratch, as_command=case.is_hot)
    print(f"  featshard: {run}; {run.audio / run.working / best:.1f} x the script")
    if case.is_hot:
        ratio = (start + run.audio / best) / run.seconds
        print(
            f"  the whole command: {run.audio / run.seconds:,.0f} x; {ratio:.1f} x the script, extrapolated"
        )
    if name == "wav2vec2-base":
        defaults = extract({"extractor": "ssl", "model": str(model)}, files, 8000, scratch, as_command=True)
        print(f"  the whole command with every default: {defaults.audio / defaults.seconds:,.0f} x")
        for cores in (count for count in (1, 2, 4, 8, 16, 32) if (2 if ON_GPU else 1) <= count < CORES):
            print(f"  on {cores} cores: {extract(feature, files, 2000 * cores, scratch, True, cores)}")
    shutil.rmtree(model)


def main(names: list[str], corpus: Path | None, scratch: Path) -> None:
    started = time.perf_counter()
    where = torch.cuda.get_device_name() if ON_GPU else "a rehearsal with no GPU"
    print(f"{where}, {CORES} cores, torch {torch.__version__}, {PRECISION}; x is a multiple of real time")
    limits(scratch)
    if corpus is None:
        make_corpus(corpus := scratch / "corpus", FILES)
    files = utterances(corpus, FILES)
    importing = timed([sys.executable, "-c", "from transformers import Wav2Vec2Model"], scratch).seconds
    for name in names or [*CASES, "fbank"]:
        if name != "fbank":
            compare(name, CASES[name], files, scratch, importing)
    for device in dict.fromkeys(["cpu", DEVICE]) if not names or "fbank" in names else ():
        run = extract({"extractor": "fbank", "device": device}, files, 30_000, scratch, as_command=True)
        print(f"fbank on {device}, the whole command: {run.audio / run.seconds:,.0f} x; each job {run}")
    print(f"{time.perf_counter() - started:.0f} s in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)} and fbank; by default all")
    parser.add_argument("--corpus", type=Path, help="a LibriSpeech folder, in place of synthetic speech")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to write to")
    given = parser.parse_args()
    if unknown := set(given.names) - {*CASES, "fbank"}:
        parser.error(f"there is no case {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    tf.logging.disable_progress_bar()
    with TemporaryDirectory(dir=given.scratch) as folder:
        main(given.names, given.corpus and given.corpus.resolve(), Path(folder).resolve())
