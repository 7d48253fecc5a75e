"""Checkpoints as their makers publish them, which is not as today's `save_pretrained` writes them."""

import json
import shutil
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import pytest
import references
import soundfile
import soxr
import tiny_models
import torch
import transformers as tf
from helpers import EXAMPLE, fetched, loaded, relative_error, speech
from safetensors.torch import load_file, save_file

from featshard import FeatshardError
from featshard.extractors.base import Example
from featshard.extractors.neural.defaults import ALIASES, DEFAULTS


def as_json(value):
    return json.loads(json.dumps(value))


def copy_of(folder, tmp_path, **changes):
    copy = Path(shutil.copytree(folder, tmp_path / "model"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


def compute(extractor, folder, value, **settings):
    engine = loaded(extractor=extractor, model=str(folder), **settings)
    prepared = engine.prepare(Example(text=value)) if extractor == "text" else value
    return engine.compute([prepared], ["item"])[0]


@pytest.mark.parametrize("kind", DEFAULTS)
def test_our_defaults_and_key_names_are_those_of_transformers(kind):
    stock = tf.AutoConfig.for_model(kind)
    assert DEFAULTS[kind] == as_json({key: getattr(stock, key) for key in DEFAULTS[kind]})
    for stated, read in ALIASES.get(kind, {}).items():
        assert getattr(tf.AutoConfig.for_model(kind, **{stated: 24}), read) == 24


@pytest.mark.parametrize(
    "name", tiny_models.SPEECH + tiny_models.SPEAKERS + tiny_models.CODECS + tiny_models.TEXT
)
def test_a_config_with_every_default_left_out(name, tiny, tmp_path, caplog):
    folder = copy_of(tiny(name), tmp_path)
    stated = json.loads((folder / "config.json").read_text())
    defaults = as_json(tf.AutoConfig.for_model(stated["model_type"]).to_dict())
    kept = {
        key: value for key, value in stated.items() if key == "model_type" or defaults.get(key, ...) != value
    }
    assert len(kept) < len(stated) - 5
    (folder / "config.json").write_text(json.dumps(kept))
    wave = speech(1.2)
    if name in tiny_models.CODECS:
        np.testing.assert_array_equal(compute("codec", folder, wave), references.tokens(tiny(name), wave))
    elif name in tiny_models.TEXT:
        expected = references.text_states(tiny(name), "a cat")[:, -1]
        assert relative_error(compute("text", folder, "a cat"), expected) < 1e-4
    elif name in tiny_models.SPEAKERS:
        assert relative_error(compute("speaker", folder, wave), references.x_vector(tiny(name), wave)) < 1e-4
    else:
        assert (
            relative_error(compute("ssl", folder, wave), references.speech_states(tiny(name), wave)[1]) < 1e-4
        )
    assert "which is slower" not in caplog.text


@torch.inference_mode()
def test_mimis_stored_tokens_decode_to_the_same_words(project):
    folder, reader = fetched("kyutai/mimi"), fetched(ctc := "facebook/wav2vec2-base-960h")
    assert "num_quantizers" not in json.loads((folder / "config.json").read_text())
    wave, rate = soundfile.read(min(EXAMPLE.rglob("*.flac")), dtype="float32", frames=48_000)
    soundfile.write(project.add(1).audio(0), wave, rate)
    project.config["features"] = {"codes": {"extractor": "codec", "model": "kyutai/mimi"}}
    codes, mimi = project.build()[0]["codes"], tf.AutoModel.from_pretrained(folder)
    expected = mimi.encode(torch.tensor(soxr.resample(wave, rate, 24_000))[None, None]).audio_codes[0].T
    assert codes.shape == expected.shape and (codes != expected.numpy()).mean() < 0.01

    logits, tokenizer = loaded(extractor="ssl", model=ctc, logits=True), tf.AutoTokenizer.from_pretrained(ctc)

    def heard(samples):
        letters = tokenizer.decode(logits.compute([samples], ["item"])[0].argmax(1)).replace(" ", "")
        return SequenceMatcher(None, letters, "THEFERRYLEFTTHEHARBOURBEFORETHEFOGHADLIFTED").ratio()

    def decoded(tokens):
        samples = mimi.decode(torch.tensor(tokens.T.copy())[None].long()).audio_values[0, 0]
        return soxr.resample(samples.numpy(), 24_000, rate)[: len(wave)]

    assert heard(decoded(codes)) > 0.8 > 0.5 > heard(decoded(codes[:, ::-1]))
    inputs = tf.AutoFeatureExtractor.from_pretrained(reader)(wave, sampling_rate=rate, return_tensors="pt")
    stock = tf.AutoModelForCTC.from_pretrained(reader)(**inputs).logits[0]
    assert relative_error(logits.compute([wave], ["item"])[0], stock) < 1e-3


@pytest.mark.parametrize("settings", [{}, {"align": True}, {"window_seconds": 1}])
def test_pooling_is_the_mean_of_the_frames_of_the_same_pass(project, tiny, settings):
    frames = {"extractor": "ssl", "model": tiny("whisper"), "layers": [1, 2]} | settings
    project.add(1, 2.3).add(2).config["features"] = {"frames": frames, "mean": frames | {"pooling": "mean"}}
    for item in project.build():
        assert relative_error(item["mean"], item["frames"].mean(0)) < 1e-5


def test_a_text_model_whose_config_has_other_names_for_its_keys(tiny, tmp_path):
    config = tf.GPT2Config(vocab_size=80, n_embd=16, n_layer=2, n_head=2, bos_token_id=2, eos_token_id=3)
    tf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tf.AutoTokenizer.from_pretrained(tiny("bert")).save_pretrained(tmp_path)
    expected = references.text_states(str(tmp_path), "a cat")[:, 1]
    assert relative_error(compute("text", tmp_path, "a cat", layers=1), expected) < 1e-4


def test_an_adapter_or_a_checkpoint_in_a_folder_is_named(tiny, tmp_path):
    folder = copy_of(tiny("hubert"), tmp_path)
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "facebook/hubert-base-ls960"}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(FeatshardError, match=r"LORA adapter beside its base.*merge_and_unload"):
        loaded(extractor="ssl", model=str(folder))
    (folder / "config.json").unlink()
    with pytest.raises(FeatshardError, match=r"adapter alone, for facebook/hubert-base-ls960.*merge_and"):
        loaded(extractor="ssl", model=str(folder))
    for step in (20, 100):
        shutil.copytree(tiny("hubert"), tmp_path / f"run/checkpoint-{step}")
    with pytest.raises(FeatshardError, match=r"checkpoint-20, checkpoint-100.*model: \S+/checkpoint-100"):
        loaded(extractor="ssl", model=str(tmp_path / "run"))


@pytest.mark.parametrize(
    ("name", "weight", "message"),
    [
        ("bert", "encoder.layer.0.attention.self.distance_embedding.weight", "unused.*distance_embedding"),
        ("mpnet", "encoder.layer.9.output.dense.weight", "unused.*layer.9"),
        ("hubert", "encoder.layers.0.attention.q_proj.lora_A.default.weight", "LoRA weights"),
    ],
)
def test_weights_of_the_encoder_that_would_go_unused_are_an_error(tiny, tmp_path, name, weight, message):
    folder = copy_of(tiny(name), tmp_path, position_embedding_type="relative_key_query")
    weights = load_file(file := folder / "model.safetensors")
    save_file({key: one.clone() for key, one in weights.items()} | {weight: torch.ones(255, 16)}, file)
    with pytest.raises(FeatshardError, match=message):
        loaded(extractor="ssl" if name == "hubert" else "text", model=str(folder))
