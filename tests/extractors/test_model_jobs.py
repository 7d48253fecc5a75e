"""How a job runs a model: one pass, a kept verdict, fallbacks, overflow, and the caller's settings."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import references
import soundfile
import torch
import transformers
import yaml
from helpers import EXAMPLE, RATE, assert_tidy, loaded, relative_error, speech, use_form
from safetensors.torch import load_file, save_file

from featshard import FeatshardError, config
from featshard.cli import init
from featshard.extractors.base import Example
from featshard.extractors.neural import reference, runtime, selection
from featshard.extractors.neural.models import codecs, wav2vec2
from featshard.extractors.neural.ops.cpu import Cpu


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def edited(folder, to, change):
    """Return a copy of a model, with other weights."""
    shutil.copytree(folder, to)
    change(weights := load_file(to / "model.safetensors"))
    save_file(weights, to / "model.safetensors", {"format": "pt"})
    return str(to)


def wave_of(project, number):
    return soundfile.read(project.audio(number), dtype="float32")[0]


def test_features_of_one_model_share_one_pass(project, tiny, monkeypatch):
    states = references.speech_states(tiny("hubert"), speech(3))[0]
    np.save(project.folder / "units.npy", centroids := states[::5, 1])
    model = {"extractor": "ssl", "model": tiny("hubert")}
    project.add(4).config["features"] = {
        "low": model | {"layers": 1, "dtype": "float16"},
        "two": model | {"layers": [2, 0]},
        "units": model | {"layers": 1, "kmeans": "units.npy"},
    }
    passes = calls_of(monkeypatch, wav2vec2.Wav2Vec2, "__call__")
    store = project.build()
    assert [len(waves) for _, waves in passes] == [2, 4, 1]  # the test batch, the items, and the spot check
    for number, item in enumerate(store):
        alone = references.speech_states(tiny("hubert"), wave_of(project, number))[0]
        assert item["low"].dtype == np.float16 and relative_error(item["low"], alone[:, 1]) < 1e-3
        assert relative_error(item["two"], alone[:, [2, 0]]) < 1e-4
        nearest = np.linalg.norm(alone[:, 1, None] - centroids, axis=2).argmin(1)
        np.testing.assert_array_equal(item["units"][:, 0], nearest)
    assert_tidy(project)


def test_codebooks_and_poolings_share_a_pass_too(project, tiny, monkeypatch):
    codec, text = {"extractor": "codec", "model": tiny("dac")}, {"extractor": "text", "model": tiny("bert")}
    project.add(3).config["features"] = {
        "first": codec | {"codebooks": 1},
        "all": codec,
        "mean": text | {"pooling": "mean", "layers": [1, 3]},
        "cls": text | {"pooling": "cls"},
        "tokens": text | {"layers": "all"},
    }
    loads = calls_of(monkeypatch, selection.Selector, "load")
    for item in project.build():
        np.testing.assert_array_equal(item["first"], item["all"][:, :1])
        np.testing.assert_array_equal(item["cls"], item["tokens"][0, -1])
        np.testing.assert_allclose(item["mean"], item["tokens"][:, [1, 3]].mean(0), atol=1e-6)
    assert len(loads) == 2


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("extractor", ["ssl", "text", "fbank"])
def test_the_device_casts_to_the_stored_type(tiny, monkeypatch, extractor, dtype):
    use_form(monkeypatch, "plain")
    own = {
        "ssl": {"model": tiny("wavlm"), "layers": [1, 2]},
        "text": {"model": tiny("bert"), "pooling": "mean"},
        "fbank": {},
    }
    engine = loaded(extractor=extractor, dtype=dtype, **own[extractor])
    if extractor == "fbank":
        engine.extractor.use_torch("cpu")
    inputs = [[2, 9, 3], [2, 7, 8, 30, 3]] if extractor == "text" else [speech(1), speech(0.3, 1)]
    assert [array.dtype for (array,) in engine.start(inputs, "ab")()] == [dtype] * 2


_FURTHER_JOB = """
import json, sys
from featshard import config
from featshard.extractors.neural.models.wav2vec2 import Wav2Vec2
from featshard.runs import direct
import torch

assert torch.backends.cuda.matmul.allow_tf32
seen, call = set(), Wav2Vec2.__call__
Wav2Vec2.__call__ = lambda *given: seen.add(torch.backends.cuda.matmul.allow_tf32) or call(*given)
direct.build(config.parse(json.loads(sys.argv[1])))
print(seen, sorted({"transformers", "triton", "huggingface_hub"} & set(sys.modules)))
"""


def test_a_further_job_imports_no_transformers_and_overrules_nvidias_tf32(project, tiny):
    names = ("wav2vec2", "wavlm-large", "w2v-bert", "whisper")
    project.add(2).config["features"] = {name: {"extractor": "ssl", "model": tiny(name)} for name in names}
    project.build()
    verdicts = json.loads((project.folder / "results/.featshard/models.json").read_text()).values()
    assert [max(verdict["errors"]) < 1e-4 for verdict in verdicts] == [True] * 4
    project.add(1).save()
    job = subprocess.run(
        [sys.executable, "-c", _FURTHER_JOB, json.dumps(project.config)],
        cwd=project.folder,
        env=os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"},
        capture_output=True,
        text=True,
    )
    assert job.stdout == "{False} []\n", job.stderr
    assert len(project.open()) == 3


def test_the_stock_model_is_asked_once_for_each_model_and_precision(tiny, tmp_path, monkeypatch):
    asked = calls_of(monkeypatch, reference, "stock_values")

    def is_asked(name="hubert", **settings):
        asked.clear()
        loaded(state=tmp_path, extractor="ssl", model=tiny(name), **settings)
        return bool(asked)

    assert is_asked() and not is_asked(layers=1) and not is_asked(precision="tf32")
    assert is_asked("wavlm") and is_asked(normalize=False)
    assert is_asked(precision="bfloat16") and not is_asked(precision="bfloat16")
    (tmp_path / "models.json").write_text('{"cut')
    assert is_asked() and not is_asked()


def test_the_oracle_gives_the_same_in_a_process_of_its_own(tiny):
    network = loaded(extractor="ssl", model=tiny("wavlm")).extractor.network
    process = reference.ReferenceProcess(network)
    expected = reference.stock_values(network)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(reference, "stock_values")
        np.testing.assert_allclose(process.values(), expected, atol=1e-5)
    process.close()


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_mismatch_falls_back_says_so_and_is_never_stored(project, tiny, monkeypatch, caplog, precision):
    convolve = Cpu.convolve_items  # off by less than float16 is allowed to be
    monkeypatch.setattr(Cpu, "convolve_items", lambda *given: convolve(*given) * 1.05)
    project.add(3).config["features"] = {
        "it": {"extractor": "ssl", "model": tiny("hubert"), "precision": precision}
    }
    for number, item in enumerate(project.build()):
        alone = references.speech_states(tiny("hubert"), wave_of(project, number))[1]
        assert relative_error(item["it"], alone) < 1e-5
    (said,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "runs through transformers in float32" in said and "is off by" in said


def test_mimi_without_its_transformer_is_found_out(tiny, tmp_path, monkeypatch):
    """Under transformers 5.17, `model.encoder` is the convolutions alone."""
    monkeypatch.setattr(codecs, "_transform", lambda _, x: x)
    extractor, wave = loaded(state=tmp_path, extractor="codec", model=tiny("mimi")).extractor, speech(1.5)
    assert extractor.runner.backend.name == "stock"
    np.testing.assert_array_equal(extractor([wave])[0], references.tokens(tiny("mimi"), wave))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("hubert", {"hidden_act": "relu"}),
        ("w2v-bert", {"hidden_act": "relu"}),
        ("bert", {"hidden_act": "relu"}),
    ],
)
def test_what_our_modules_do_not_cover_runs_through_transformers(tiny, tmp_path, caplog, name, change):
    folder = shutil.copytree(tiny(name), tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    engine = loaded(extractor="text" if name == "bert" else "ssl", model=str(folder))
    if name == "bert":
        value, alone = engine.prepare(Example(text="a cat")), references.text_states(folder, "a cat")[:, -1]
    else:
        value, alone = speech(0.5), references.speech_states(folder, speech(0.5))[1]
    assert relative_error(engine.extractor([value])[0], alone) < 1e-5
    assert "because its activation is relu" in caplog.text


def test_old_and_sharded_files_of_weights_load_without_transformers(tiny, tmp_path):
    model, wave = references.stock(tiny("wavlm")), speech(0.5)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    old = shutil.copytree(tiny("wavlm"), tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = {f"wavlm.{name}": tensor for name, tensor in model.state_dict().items()}
    for new, former in names.items():
        weights = {name.replace(new, former): tensor for name, tensor in weights.items()}
    torch.save(weights, old / "pytorch_model.bin")
    for folder in (old, tmp_path / "sharded"):
        extractor = loaded(extractor="ssl", model=str(folder), normalize=False).extractor
        assert extractor.runner.backend.name == "cpu"
        assert relative_error(extractor([wave])[0], references.speech_states(tiny("wavlm"), wave)[1]) < 1e-4


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_an_item_that_overflows_float16_is_computed_again(project, tiny, tmp_path, caplog, device):
    nine = transformers.AutoTokenizer.from_pretrained(tiny("bert")).convert_tokens_to_ids("9")
    folder = edited(
        tiny("bert"), tmp_path / "bert", lambda w: w["embeddings.word_embeddings.weight"][nine].mul_(1e8)
    )
    project.add(4).rows[1]["text"] = project.rows[2]["text"] = "number 9"
    feature = {"extractor": "text", "model": folder, "precision": "float16", "device": device}
    project.config["features"] = {
        "tokens": feature | {"dtype": "float16"},
        "cls": feature | {"pooling": "cls"},
    }
    for item in project.build():
        alone = references.text_states(folder, item["text"])[:, -1]
        assert relative_error(item["tokens"], alone) < 5e-3
        assert (relative_error(item["cls"], alone[0]) < 1e-5) == ("9" in item["text"])
    assert caplog.text.count("overflowed float16") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_never_come_from_states_that_are_not_finite(tiny, device):
    quiet, loud, endless = speech(0.5), speech(0.5) * 1e7, speech(0.5) * np.float32(3e38)
    extractor = loaded(device, extractor="codec", model=tiny("dac"), precision="float16").extractor
    tokens = extractor([quiet, loud, endless, quiet])
    np.testing.assert_array_equal(tokens[0], tokens[3])
    assert (tokens[1] == references.tokens(tiny("dac"), loud)).mean() > 0.97
    assert np.isnan(tokens[2]).all()  # which no tar takes


def test_a_speaker_vector_that_overflows_float16_is_computed_again(tiny, tmp_path, caplog):
    folder = edited(tiny("wavlm-sv"), tmp_path / "sv", lambda weights: weights["projector.weight"].mul_(1e6))
    (found,) = loaded(extractor="speaker", model=folder, precision="float16").extractor([speech(0.5)])
    assert relative_error(found, references.x_vector(folder, speech(0.5))) < 1e-4
    assert "overflowed float16" in caplog.text


def switches():
    backends = torch.backends
    newer = [backends.cuda.matmul, backends.cudnn.conv] if hasattr(backends, "fp32_precision") else []
    return [
        (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, backends.cudnn.benchmark),
        (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().sum().item()),
        (transformers.logging.get_verbosity(), [owner.fp32_precision for owner in newer]),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_a_stores_extractor_ignores_the_callers_settings_and_leaves_them(project, tiny, monkeypatch, device):
    project.add(1).config["features"] = {
        "ssl": {"extractor": "ssl", "model": tiny("wavlm")},
        "codec": {"extractor": "codec", "model": tiny("encodec")},
        "bert": {"extractor": "text", "model": tiny("bert")},
        "fbank": {"extractor": "fbank"},
    }
    store = project.build()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("medium")
    try:
        before = switches()
        with torch.autocast(device, torch.bfloat16):
            for name in project.config["features"]:
                given = [store[0]["text"]] if name == "bert" else [wave_of(project, 0), RATE]
                assert relative_error(store.extractor(name, device)(*given), store[0][name]) < 1e-4
            assert torch.is_autocast_enabled(device)
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_threads_compute_side_by_side_and_the_last_restores_the_settings():
    before, all_inside = switches(), threading.Barrier(3, timeout=60)

    def compute(_):
        with runtime.computing("cpu"):
            all_inside.wait()
            return torch.backends.cudnn.allow_tf32

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(compute, range(3))) == [False] * 3
    assert switches() == before


def test_precision_alone_decides_on_tf32():
    for precision in ("tf32", "float32", "float16"):
        with runtime.computing("cpu", precision):
            wanted = precision == "tf32"
            assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (
                wanted,
                wanted,
            )


@pytest.mark.cuda
def test_tf32_is_close_but_not_float32(tiny):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs a card from Ampere on")
    exact, quick = (
        loaded("cuda", extractor="ssl", model=tiny("wavlm"), precision=name).extractor([speech(2)])[0]
        for name in ("float32", "tf32")
    )
    assert 1e-5 < relative_error(quick, exact) < 5e-3


def test_batches_and_windows_that_do_not_fit_are_halved(tiny, monkeypatch):
    settings = {"extractor": "ssl", "model": tiny("hubert"), "window_seconds": 1}
    waves = [speech(0.8, seed) for seed in range(6)] + [speech(6.3)]
    expected, engine = loaded(**settings).compute(waves, "abcdefg"), loaded(**settings)
    runner, sizes = engine.extractor.runner, []
    model = runner.model

    def on_a_small_card(inputs):
        sizes.append(len(inputs))
        if len(inputs) > 2:
            raise torch.OutOfMemoryError
        return model(inputs)

    runner.model = on_a_small_card
    engine.extractor._start = lambda some: engine.extractor._windows.start(runner.start, some, on_gpu=True)
    for found, alone in zip(engine.compute(waves, "abcdefg"), expected, strict=True):
        assert relative_error(found, alone) < 1e-5
    assert max(sizes) == 8 and engine.batch_seconds < 60


def test_a_speaker_model_under_ssl_draws_a_hint(project, tiny, tmp_path):
    model = transformers.WavLMForXVector(
        transformers.AutoConfig.from_pretrained(tiny("wavlm"), tdnn_dim=[8] * 5)
    )
    model.save_pretrained(tmp_path / "sv")
    project.add(1).config["features"] = {"it": {"extractor": "ssl", "model": str(tmp_path / "sv")}}
    assert (
        "WavLMForXVector, and `ssl` leaves out its head. For speaker embeddings, use `extractor: speaker`"
        in (project.forecast())
    )


def test_mms_takes_the_adapter_of_a_language(project, tiny):
    folder, model = project.folder / "mms", transformers.Wav2Vec2ForCTC.from_pretrained(tiny("mms"))
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)

    def save_adapter(seed):
        torch.manual_seed(seed)
        adapter = {name: torch.randn_like(tensor) / 3 for name, tensor in model._get_adapters().items()}
        save_file(adapter, folder / "adapter.fra.safetensors")

    save_adapter(0)
    plain = {"extractor": "ssl", "model": str(folder)}
    project.add(1).config["features"] = {"default": plain, "french": plain | {"adapter": "fra"}}
    assert project.forecast().count("choose one as in `adapter: fra`") == 1
    store, wave = project.build(), wave_of(project, 0)
    french = transformers.Wav2Vec2ForCTC.from_pretrained(folder, target_lang="fra").wav2vec2
    with torch.inference_mode():
        alone = french(torch.tensor((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7))[None])[0][0]
    assert relative_error(store[0]["french"], alone) < 1e-4 < 0.1 < relative_error(store[0]["default"], alone)
    assert relative_error(store.extractor("french")(wave, RATE), alone) < 1e-4

    save_adapter(1)
    assert project.plan() == {"french/0": "extract"}
    for name, language, message in [
        (folder, "deu", "no adapter.deu"),
        (tiny("xls-r"), "fra", "Remove `adapter`"),
    ]:
        with pytest.raises(FeatshardError, match=message):
            loaded(extractor="ssl", model=str(name), adapter=language)


@pytest.mark.parametrize("stated", [False, True])
def test_the_plan_names_an_item_that_is_too_long_even_outside_its_sample(project, tiny, monkeypatch, stated):
    monkeypatch.setattr("featshard.manifest.sampling.SAMPLE_SIZE", 1)
    project.add(12).config["features"] = {"it": (feature := {"extractor": "ssl", "model": tiny("hubert")})}
    assert "warning" not in project.forecast()
    soundfile.write(project.folder / "hour.wav", np.zeros(3600 * 1000, np.int16), 1000)
    project.rows.insert(5, {"id": "lecture", "audio": "hour.wav"} | ({"duration": 3600} if stated else {}))
    project.config["check_audio"] = not stated
    said = project.forecast()
    assert "'it' takes at most 600 s, and item 'lecture' of source 'train' lasts 3,600.0 s" in said
    assert "will fail their jobs: set `window_seconds`" in said
    feature["window_seconds"] = 30
    assert "takes at most" not in project.forecast()


@pytest.mark.parametrize("preset", init.PRESETS)
def test_init_writes_float16_for_speech_encoders_and_keeps_tokens_exact(tmp_path, preset):
    init.write_config(EXAMPLE, tmp_path / "config.yaml", preset, None, False)
    features = config.parse(yaml.safe_load((tmp_path / "config.yaml").read_text())).features.values()
    precisions = {it.common.extractor: it.own.precision for it in features if hasattr(it.own, "precision")}
    raw = {"transcribe": "float16", "align": "float32", "quality": "float32"}
    assert precisions == {"asr": {}, "tts": {"codec": "float32"}, "raw": raw}.get(preset, {"ssl": "float16"})
