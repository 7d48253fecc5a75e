"""Models that featshard has no code for, beside a plain loop over their stock calls."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny_generic
import torch
import transformers as tf
from helpers import relative_error, speech
from hypothesis import given
from hypothesis import strategies as st
from tiny_generic import CODECS, ENCODERS, inputs_of

from featshard import config
from featshard.errors import FeatshardError, ItemError
from featshard.extractors.neural.generic import model as batching
from featshard.extractors.neural.generic.probe import frame_rule
from featshard.features import hub
from featshard.features.building import make_features
from featshard.features.engine import Engine
from featshard.features.probes import Probes

pytestmark = pytest.mark.xdist_group("generic")  # they share the probes

# The hop, and how items may be batched.
EXPECTED = {
    "data2vec-audio": (320, "equal"),  # each of its positional convolutions reads the last one's padding
    "wav2vec2-conformer": (320, "equal"),
    "unispeech-sat": (320, "padded"),
    "parakeet": (1280, "padded"),
    "qwen2-audio": (640, "padded"),
    "xcodec": (320, "equal"),
    "higgs-audio-v2": (960, "equal"),
    "xcodec2": (320, "equal"),
    "neucodec": (320, "equal"),
    "wavtokenizer": (600, "equal"),
}
PROBED = {}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        return tiny_generic.save(*tiny_generic.MODELS[name](), tmp_path_factory.mktemp(name))

    return folder_of


def engine_of(folder, extractor="ssl", **settings):
    configs = {"it": config.parse_feature("it", {"extractor": extractor, "model": folder} | settings, Path())}
    while True:
        probes = Probes(PROBED.get)
        features, _ = make_features(configs, lambda *_: hub.resolve(folder, None), probes=probes)
        if features:
            (engine := Engine(features["it"], "cpu")).load()
            return engine
        PROBED.update({key: spec.run(1) for key, spec in probes.lacking.items()})


@functools.cache
def stock(folder):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    return getattr(tf, name).from_pretrained(folder).eval(), tf.AutoFeatureExtractor.from_pretrained(folder)


@torch.inference_mode()
def alone(folder, wave, wanted="last_hidden_state"):
    model, front_end = stock(folder)
    inputs = inputs_of(front_end, wave)
    if hasattr(model, "encode"):
        if type(model).__name__.startswith(("XcodecModel", "Higgs")):
            inputs = {"input_values": inputs["input_values"]}
        codes = model.encode(**inputs).audio_codes
        return codes.reshape(-1, codes.shape[-1]).T.numpy()
    if wanted == "logits":
        return model(**inputs).logits[0].numpy()
    if model.config.model_type == "qwen2_audio":
        encoder = model.base_model.audio_tower
        mask = front_end(wave, sampling_rate=16_000, return_attention_mask=True)["attention_mask"]
        count = encoder._get_feat_extract_output_lengths(mask.sum())[1]
        return encoder(inputs["input_features"]).last_hidden_state[0, :count].numpy()
    encoder = model.encoder if model.config.model_type == "parakeet_ctc" else model.base_model
    output = encoder(**inputs, output_hidden_states=True)
    return (output.hidden_states[wanted] if isinstance(wanted, int) else output[wanted])[0].numpy()


def assert_same(found, expected):
    if expected.dtype.kind == "f":
        assert relative_error(found, expected) < 1e-4
    else:
        np.testing.assert_array_equal(found, expected)


def uneven_batch():
    """Loud beside quiet, an offset, and equal lengths."""
    return [speech(1.5, 1), speech(1.09506, 2) / 300, speech(1.5, 3) / 9 + 0.05, speech(1.21006, 4)]


@pytest.mark.parametrize("name", ENCODERS + CODECS)
def test_each_item_of_a_batch_is_as_the_stock_model_gives_it_alone(name, saved, monkeypatch):
    monkeypatch.setattr(batching, "limits_on", lambda _: batching.Limits(9, 9))  # as on a GPU, and more
    engine = engine_of(saved(name), "ssl" if name in ENCODERS else "codec")
    (feature,), extractor = engine.features, engine.extractor
    assert (feature.output.clock.hop, feature.probed["batching"]) == EXPECTED[name]
    shortest = feature.input.min_samples
    with pytest.raises(ItemError, match="too short"):
        extractor.check(np.zeros(shortest - 1, np.float32))
    waves = [*uneven_batch(), speech(1, 5)[:shortest]]
    arrays = extractor(waves)
    assert extractor.runner.backend.name == "cpu"
    for wave, array in zip(waves, arrays, strict=True):
        assert_same(array, alone(saved(name), wave))
        assert array.shape[1:] == feature.output.frame_shape
        assert extractor.num_frames(len(wave)) in (len(array), None)
    assert len(np.unique(arrays[0][:, 0])) > 3, "a model that gives one token proves nothing"


def test_layers_pooling_and_logits(saved):
    folder, waves = saved("data2vec-audio"), uneven_batch()
    for settings, reference in [
        ({"layers": 1}, lambda wave: alone(folder, wave, 1)),
        ({"pooling": "mean"}, lambda wave: alone(folder, wave).mean(0)),
        ({"logits": True}, lambda wave: alone(folder, wave, "logits")),
    ]:
        for wave, array in zip(waves, engine_of(folder, **settings).extractor(waves), strict=True):
            assert_same(array, reference(wave))


@pytest.mark.parametrize("name", ["ast", "clap"])
@torch.inference_mode()
def test_an_output_of_one_shape_is_pooled_and_no_audio_is_dropped(saved, name):
    with pytest.raises(FeatshardError, match="pooling: mean"):
        engine_of(saved(name))
    extractor, waves = engine_of(saved(name), pooling="mean").extractor, uneven_batch()
    model, front_end = stock(saved(name))
    for wave, vector in zip(waves, extractor(waves), strict=True):
        output = getattr(model, "audio_model", model)(**inputs_of(front_end, wave))
        expected = output.pooler_output if name == "clap" else output.last_hidden_state.mean(1)
        assert_same(vector, expected[0].numpy())
    extractor.check(np.zeros(2 * front_end.sampling_rate))
    with pytest.raises(ItemError, match="would drop the rest"):
        extractor.check(np.zeros(round(2.05 * front_end.sampling_rate)))


def test_audio_longer_than_a_fixed_window_is_not_cut(saved):
    folder, wave = saved("qwen2-audio"), speech(9.3)
    pieces = [alone(folder, wave[first : first + 64_000]) for first in range(0, len(wave), 64_000)]
    assert_same(engine_of(folder).extractor([wave])[0], np.concatenate(pieces))


@pytest.mark.parametrize("name", ["parakeet", "data2vec-audio", "xcodec"])
def test_windows_keep_the_frame_count(saved, name):
    wave, kind = speech(5.37), "ssl" if name in ENCODERS else "codec"
    found = engine_of(saved(name), kind, window_seconds=2).extractor([wave])[0]
    assert found.shape == alone(saved(name), wave).shape
    first = alone(saved(name), wave[: 32_000 + 80 * (name == "data2vec-audio")])
    assert_same(found[: len(first) // 2], first[: len(first) // 2])


def test_the_probe_is_a_job_that_runs_once(project, saved):
    folder = saved("unispeech-sat")
    project.add(3).config["features"] = {
        "it": {"extractor": "ssl", "model": folder},
        "first": {"extractor": "ssl", "model": folder, "layers": 0, "pooling": "mean"},
        "energy": {"extractor": "energy", "like": "it"},
        "fbank": {"extractor": "fbank"},
    }
    plan = project.forecast()
    assert "not known until a job has probed" in plan and "fbank: 1 CPU job" in plan
    assert plan.count("for its frame rate and shape") == 1
    result = project.run()
    assert result.jobs["probe"] == 1 and "in padded batches" in result.text and "leaked" not in result.text
    store = project.open()
    assert store.info["features"]["it"]["frame_shift"] == 0.02
    for number, item in enumerate(store):
        wave, rate = soundfile.read(project.audio(number), dtype="float32")
        assert_same(item["it"], alone(folder, wave))
        assert_same(item["first"], alone(folder, wave, 0).mean(0))
        assert len(item["energy"]) == len(item["it"])
    assert_same(store.extractor("it")(wave, rate), item["it"])
    shutil.rmtree(project.folder / "results/.featshard")  # the store has the probe too
    assert project.plan() == {} and not project.record().waits


def test_a_first_dry_run_imports_no_torch(project, saved):
    project.add(1).config["features"] = {"it": {"extractor": "codec", "model": saved("xcodec")}}
    project.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    text = project.run("-n").text
    assert "not known until a job has probed" in text and " featshard.planning" in text
    assert "| torch" not in text and " transformers." not in text


OWN_CODE = """
import pathlib
from transformers import UniSpeechSatConfig, UniSpeechSatModel

pathlib.Path({mark!r}).touch()

class OwnConfig(UniSpeechSatConfig):
    model_type = "own"

class OwnModel(UniSpeechSatModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_where_the_user_allows_it(project, saved, tmp_path, monkeypatch):
    folder, mark = Path(shutil.copytree(saved("unispeech-sat"), tmp_path / "own")), tmp_path / "ran"
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    stated = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(stated))
    project.add(1).config["features"] = {"it": (it := {"extractor": "ssl", "model": str(folder)})}
    with pytest.raises(FeatshardError, match=r"code of its own.*trust_remote_code"):
        project.build()
    assert not mark.exists()
    it["trust_remote_code"] = True
    wave = soundfile.read(project.audio(0), dtype="float32")[0]
    assert_same(project.build()[0]["it"], alone(saved("unispeech-sat"), wave))
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)) + "    changed = True\n")
    assert project.plan() != {}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("unispeech-sat", {"extractor": "codec"}, "no method `encode`.*ten lines"),
        ("wavtokenizer", {"extractor": "ssl"}, "`ssl` cannot run.*ten lines"),
        ("unispeech-sat", {"logits": True}, "no CTC head"),
        ("qwen2-audio", {"layers": "all"}, "frames a second"),
        ("xcodec", {"extractor": "codec", "codebooks": 9}, "1 to 4 codebooks"),
    ],
)
def test_what_cannot_be_driven_is_refused_with_the_reason(saved, name, settings, message):
    with pytest.raises(FeatshardError, match=message):
        engine_of(saved(name), **settings)


@given(st.integers(2, 4000), st.integers(-3000, 3000))
def test_the_rule_for_frames_is_found(hop, offset):
    assert frame_rule(lambda samples: (samples + offset) // hop, 16_007, 48_011) == (hop, offset)


def test_no_rule_is_claimed_where_the_hop_is_no_whole_number():
    hop, offset = frame_rule(lambda samples: int(samples / 213.3), 16_007, 48_011)
    assert offset is None and hop == pytest.approx(213.3, abs=0.01)
