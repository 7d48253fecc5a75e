"""How a GPU job selects, times and spot-checks its backend. Stand-ins play the cards and the kernels."""

import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import references
import torch
from helpers import loaded, made, relative_error, speech

from featshard.extractors.base import Context, DeviceError
from featshard.extractors.kmeans import Kmeans, KmeansSettings, OnDevice
from featshard.extractors.neural import backends, runner, selection, stock, timing, transfer, verdicts
from featshard.extractors.neural.network import PINNED_BYTES
from featshard.extractors.neural.ops.cpu import Widened
from featshard.features.building import extractor_of
from featshard.format import centroids
from featshard.kmeans import clustering

ON_A_GPU = backends.backends_for
ILLEGAL, BUSY = (
    "an illegal memory access was encountered",
    "CUDA-capable device(s) is/are busy or unavailable",
)
WAVES = [speech(seconds, seed) for seed, seconds in enumerate([2, 1.5, 1])]


class Cluster:
    """Jobs that share an output. A step takes `cost` ticks of a clock, and calls `fault` with its result."""

    def __init__(self, monkeypatch, folder, model):
        self.folder, self.model, self.card, self.broken = folder, model, "GPU-a", None
        self.cost, self.fault, self.now, self.ticks, self.timed = {"triton": 1, "plain": 2}, {}, 1e9, 0, 0
        cluster, speeds = self, timing.speeds

        def ops_named(name):
            class Ops(Widened):
                def convolve_items(self, x, *others):
                    cost = cluster.cost[name]
                    cluster.ticks += cost() if callable(cost) else cost
                    return cluster.fault.get(name, lambda same: same)(super().convolve_items(x, *others))

            return Ops

        def synchronize(_):
            if self.broken:
                raise RuntimeError(f"CUDA error: {self.broken}")

        def on_a_smaller_batch(network, model, ops, seconds):
            self.timed += 1
            return speeds(network, model, ops, 1)

        kinds = {name: ops_named(name) for name in self.cost}
        monkeypatch.setattr(backends, "backends_for", lambda _, name: ON_A_GPU(torch.device("cuda"), name))
        monkeypatch.setattr(
            backends,
            "ops_for",
            lambda backend, on: kinds[backend.name](on, getattr(torch, backend.precision)),
        )
        monkeypatch.setattr(backends, "plain", SimpleNamespace(Plain=kinds["plain"]))
        monkeypatch.setattr(backends, "_is_too_slow_in_plain", lambda _: False)
        monkeypatch.setattr(selection, "card_of", lambda _: ("H100", self.card))
        monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
        monkeypatch.setattr(timing, "speeds", on_a_smaller_batch)
        for module in (selection, timing, verdicts):
            clocks = SimpleNamespace(time=lambda: self.now, perf_counter=lambda: self.ticks)
            monkeypatch.setattr(module, "time", clocks)

    def job(self, card="GPU-a", **settings):
        self.card, self.broken = card, None
        settings = {"extractor": "ssl", "model": self.model, "precision": "float16"} | settings
        return loaded(state=self.folder, **settings).extractor

    def backend(self, card="GPU-a"):
        return self.job(card).runner.backend.name

    def crash(self, error, least_frames=0):
        def fault(rows):
            if len(rows) >= least_frames:
                self.broken = error
                torch.cpu.synchronize(None)
            return rows

        self.fault = {"triton": fault}


@pytest.fixture
def cluster(monkeypatch, tmp_path, tiny):
    return Cluster(monkeypatch, tmp_path, tiny("hubert"))


def test_the_backends_of_each_precision(monkeypatch):
    def names(device, precision):
        return " ".join("/".join(one) for one in backends.backends_for(torch.device(device), precision))

    assert names("cuda", "bfloat16") == "triton/bfloat16 plain/bfloat16 plain/float32"
    assert (names("cuda", "tf32"), names("cpu", "tf32")) == ("plain/tf32 plain/float32", "cpu/float32")
    monkeypatch.setenv("FEATSHARD_TRITON", "0")
    assert names("cuda", "float16") == "plain/float16 plain/float32"


def test_where_triton_cannot_compile_plain_pytorch_takes_over(tiny, tmp_path, monkeypatch, caplog):
    on_a_gpu = backends.backends_for(torch.device("cuda"), "float16")
    monkeypatch.setattr(backends, "backends_for", lambda *_: on_a_gpu)  # and Triton refuses tensors on a CPU
    extractor = loaded(state=tmp_path, extractor="ssl", model=tiny("hubert"), precision="float16").extractor
    assert extractor.runner.backend == ("plain", "float16")
    (said,) = caplog.messages
    assert "because Triton kernels in float16 failed" in said


def test_the_faster_backend_is_kept_for_a_day(cluster, caplog):
    cluster.cost["triton"] = 3
    extractor = cluster.job()
    before = cluster.ticks
    extractor(WAVES[:1])
    assert (extractor.runner.backend, cluster.ticks - before) == (("plain", "float16"), 2)
    cluster.cost["triton"] = 1
    assert (cluster.backend("GPU-b"), cluster.timed) == ("plain", 1)
    cluster.now += verdicts.DAY + 1
    assert (cluster.backend(), cluster.backend(), cluster.timed) == ("triton", "triton", 2)
    assert not caplog.messages


def test_a_timing_on_a_busy_card_holds_for_minutes(cluster):
    cluster.cost["triton"] = iter([1, 1, 1, 9, 3, 5]).__next__  # two test batches, and four rounds
    assert cluster.backend() == "plain"
    cluster.cost["triton"], cluster.now = 1, cluster.now + 601
    assert cluster.backend() == "triton"


def test_a_batch_for_timing_is_halved_until_it_fits(tiny):
    network, sizes = loaded(extractor="ssl", model=tiny("hubert")).extractor.network, []

    def model(batch, most=4):
        sizes.append(len(batch))
        if len(batch) > most:
            raise torch.OutOfMemoryError

    ops = backends.SwitchableOps(Widened(torch.device("cpu"), torch.float16))
    assert set(timing.speeds(network, model, ops, 120).by_backend) == {"triton", "plain"}
    assert sizes == [16, 8] + [4] * 8
    assert timing.speeds(network, lambda batch: model(batch, 0), ops, 120) is None


@pytest.mark.parametrize("least_frames", [0, 300], ids=["test batch", "full batch"])
def test_a_kernel_that_stops_cards_is_left_out_of_the_next_try(cluster, least_frames, caplog):
    cluster.crash(ILLEGAL, least_frames)
    for card in ("GPU-a", "GPU-b"):
        with pytest.raises(DeviceError, match=r"illegal.*they will be left out"):
            cluster.job(card)
        assert cluster.backend(card) == "plain"
    assert cluster.backend("GPU-c") == "plain"
    assert "stopped GPU-a in an earlier job" in caplog.text


@pytest.mark.parametrize(("error", "is_first"), [(BUSY, True), (BUSY, False), (ILLEGAL, False)])
def test_a_busy_or_faulty_card_fails_only_its_own_job(cluster, error, is_first):
    assert is_first or cluster.backend() == "triton"
    cluster.now += 2 * verdicts.DAY
    for least_frames in (0, 300):
        cluster.crash(error, least_frames)
        with pytest.raises(DeviceError, match="GPU-a stopped working"):
            cluster.job()
    cluster.fault = {}
    assert cluster.backend() == cluster.backend("GPU-b") == "triton"


def test_one_cards_wrong_values_count_for_no_other_and_not_for_ever(cluster):
    cluster.fault = {"triton": lambda rows: -rows}
    assert cluster.backend() == "plain"
    cluster.fault = {}
    assert (cluster.backend(), cluster.backend("GPU-b"), cluster.backend()) == ("plain", "triton", "plain")
    cluster.now += verdicts.DAY + 1
    assert cluster.backend() == "triton"


def test_a_card_that_gets_even_the_stock_model_wrong_fails_and_leaves_no_verdict(cluster, monkeypatch):
    states, factors = stock._states, iter([1, 1, 2, 2])  # two items on the CPU, and then on the card
    cluster.fault = dict.fromkeys(["triton", "plain"], lambda rows: -rows)
    monkeypatch.setattr(stock, "_states", lambda *given: list(torch.stack(states(*given)) * next(factors)))
    with pytest.raises(DeviceError, match="may be faulty"):
        cluster.job()
    assert not (cluster.folder / verdicts.VERDICTS).exists()


def test_jobs_that_write_verdicts_at_once_leave_a_whole_file(tmp_path):
    def job(card):
        for number in range(40):
            verdict = verdicts.Verdict("model", "H100", "plain", [0.0] * 99, card, time.time())
            verdicts.Records(tmp_path).add(str(number), verdict)
            seen.append(len(json.loads((tmp_path / verdicts.VERDICTS).read_bytes())))

    seen, jobs = [], [threading.Thread(target=job, args=[card]) for card in "abc"]
    for step in ("start", "join"):
        for one in jobs:
            getattr(one, step)()
    assert len(seen) == 120 and min(seen) > 0


def assert_right(extractor, folder, waves=WAVES):
    (arrays,) = extractor.start(waves)()
    for number, wave in enumerate(waves):
        assert relative_error(arrays[number], references.speech_states(folder, wave)[1]) < 5e-3


def test_a_kernel_that_fails_only_on_a_large_batch_stores_nothing(cluster, caplog):
    extractor = cluster.job()
    cluster.fault = {"triton": lambda rows: rows.index_fill_(0, torch.arange(len(rows))[400:], 9)}
    assert_right(extractor, cluster.model)
    assert extractor.runner.backend.name == "triton"
    assert_right(extractor, cluster.model, WAVES * 2)
    assert extractor.runner.backend == ("plain", "float16")
    assert "in a real batch through Triton kernels in float16, an item is off by" in caplog.text


@pytest.mark.parametrize("fault", ["upload", "download", "cast"])
def test_a_fault_on_the_way_to_or_from_the_device_stores_nothing(cluster, monkeypatch, caplog, fault):
    extractor, download, upload = cluster.job(precision="float32"), transfer.download_items, transfer.tape

    def stale_upload(waves, *others):
        return upload(waves if transfer._BLOCKING.get() else [wave[::-1] for wave in waves], *others)

    def faulty_download(rows, packing):
        arrays = download(rows, packing)()
        if not transfer._BLOCKING.get():
            arrays = [array[::-1] for array in arrays] if fault == "download" else arrays
        return lambda: arrays

    def coarse(member, states, packing):
        rows = member.rows(states, packing)[0]
        return (rows if transfer._BLOCKING.get() else rows.round()), packing

    monkeypatch.setattr(transfer, "download_items", faulty_download)
    if fault == "upload":
        monkeypatch.setattr(transfer, "tape", stale_upload)
    if fault == "cast":
        monkeypatch.setattr(runner.Runner, "_as_stored", staticmethod(coarse))
    assert_right(extractor, cluster.model)
    assert extractor.runner.backend == backends.STOCK
    assert "runs through transformers in float32, which is slower, because in a real batch" in caplog.text


def test_spectral_features_on_a_device_are_spot_checked_too(monkeypatch, caplog):
    extractor, download = loaded(extractor="fbank").extractor, transfer.download_items
    expected = extractor(WAVES)
    extractor.use_torch("cpu")
    monkeypatch.setattr(
        transfer, "download_items", lambda rows, *more, **named: download(rows + 1, *more, **named)
    )
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate(extractor(WAVES)), np.concatenate(expected))
    assert caplog.text.count("spectral features run on the CPU") == 1


def test_a_card_that_stops_in_a_batch_blames_no_item(cluster):
    extractor = cluster.job()
    cluster.crash(ILLEGAL)
    with pytest.raises(DeviceError, match="FEATSHARD_TRITON=0"):
        extractor(WAVES)


def test_all_layers_of_a_wide_model_stay_within_the_pinned_memory(tiny, tmp_path, monkeypatch):
    mms_1b = {"model_type": "wav2vec2", "num_hidden_layers": 48, "hidden_size": 1280}
    config = json.loads(Path(tiny("mms"), "config.json").read_bytes()) | mms_1b
    (tmp_path / "config.json").write_text(json.dumps(config))
    seconds = made({"extractor": "ssl", "model": str(tmp_path), "layers": "all"}).resources.gpu_batch_seconds
    assert PINNED_BYTES / 2 < seconds * 50 * 49 * 1280 * 4 <= PINNED_BYTES

    extractor, blocked, download = (
        loaded(extractor="ssl", model=tiny("hubert")).extractor,
        [],
        transfer.download_items,
    )
    monkeypatch.setattr(runner, "PINNED_BYTES", 75 * 32 * 4)
    monkeypatch.setattr(
        transfer,
        "download_items",
        lambda *given: blocked.append(transfer._BLOCKING.get()) or download(*given),
    )
    for seconds in (1, 2):
        extractor([speech(seconds)])
    assert blocked == [False, True]


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_fit_keeps_tf32_out_of_its_products(device):
    frames = np.random.default_rng(0).normal(size=(500, 64)).astype(np.float32)
    exact, seen = clustering.cluster([frames.copy()], 4, 0, torch, device).centroids, set()

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("matmul", "__matmul__", "einsum"):
                seen.add(torch.backends.cuda.matmul.allow_tf32)
            return function(*arguments, **options or {})

    torch.set_float32_matmul_precision("high")  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE does
    try:
        with Products():
            np.testing.assert_array_equal(clustering.cluster([frames], 4, 0, torch, device).centroids, exact)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {False}


def reader_of(member, values, folder, part="", dedup=False):
    provenance = centroids.Provenance(f"{len(values)}")
    centroids.write(path := folder / f"{provenance.id}.npy", values, provenance)
    file = centroids.Centroids(provenance, len(values), path=str(path))
    return Kmeans(
        KmeansSettings(clusters=2, dedup=dedup), Context(inputs=(member,), part=part, centroids=file)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"window_seconds": 1, "align": True}, {"precision": "float16"}])
def test_units_labelled_on_the_device_equal_those_of_the_stored_arrays(tiny, tmp_path, device, settings):
    settings = {"extractor": "ssl", "model": tiny("wavlm")} | settings
    members = [extractor_of(made(settings | own)) for own in ({"layers": [1, 2]}, {"dtype": "float16"})]
    states, last = references.speech_states(tiny("wavlm"), speech(2, 9))
    close = last[0] + np.random.default_rng(0).normal(0, 1e-4, (300, 32))  # the cast decides among these
    wanted = [
        (1, np.concatenate([last[::9], close]), "", False),
        (0, states[::7, [1, 2]].reshape(-1, 64), "", True),
        (0, states[::7, [1, 2]].reshape(-1, 64), "runs", True),
    ]
    members[0].join(members[1])
    for member, values, *more in wanted:
        assert members[0].attach(members[member], reader_of(members[member], values, tmp_path, *more))
    members[0].state_folder = tmp_path
    members[0].load(device, 0)
    waves = [speech(2, 9), speech(0.7) * 1e7, speech(0.5)]  # the second overflows float16
    computed = members[0].start(waves)()
    assert len(computed) == 5 and len(members[0].runner._nearest) == 2
    for arrays, (member, values, *more) in zip(computed[2:], wanted, strict=True):
        (alone := reader_of(members[member], values, tmp_path, *more)).load("cpu", 0)
        for found, stored in zip(arrays, computed[member], strict=True):
            (expected,) = alone([stored.reshape(len(stored), -1).astype(np.float32)])
            np.testing.assert_array_equal(found, expected, strict=True)


def test_units_are_spot_checked_and_never_come_from_values_that_are_not_finite(tiny, tmp_path, monkeypatch):
    member = extractor_of(made({"extractor": "ssl", "model": tiny("wavlm")}))
    values = references.speech_states(tiny("wavlm"), speech(1))[1]
    assert member.attach(member, reader_of(member, values, tmp_path))
    member.load("cpu", 0)
    assert np.isnan(member.start([np.full(999, np.inf, np.float32)])()[1][0]).all()
    rows = torch.tensor(values[:2]).index_fill_(0, torch.tensor(0), torch.inf)
    assert OnDevice(values, "cpu").of_rows(rows).tolist() == [-1, 1]

    nearest = OnDevice.of_rows
    monkeypatch.setattr(OnDevice, "of_rows", lambda *given: nearest(*given) * transfer._BLOCKING.get())
    assert len(np.unique(member.start(WAVES)()[1][0])) > 9
    codec = extractor_of(made({"extractor": "codec", "model": tiny("dac")}))
    assert not codec.attach(codec, reader_of(codec, values[:, :4], tmp_path))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_full_batch_on_a_card_passes_its_spot_check(tiny, tmp_path, caplog, precision):
    settings = {"extractor": "ssl", "model": tiny("wavlm"), "precision": precision, "dtype": "float16"}
    extractor = loaded("cuda", tmp_path, **settings).extractor
    backend, waves = extractor.runner.backend, extractor.network.full_batch(1000)
    assert relative_error(extractor(waves)[-1], references.speech_states(tiny("wavlm"), waves[-1])[1]) < 6e-3
    assert extractor.runner.backend == backend and "real batch" not in caplog.text
    records = json.loads((tmp_path / verdicts.VERDICTS).read_bytes()).values()
    is_timed = precision == "float16" and backends.runs_triton(torch.device("cuda"))
    assert any("speeds" in record for record in records) == is_timed
