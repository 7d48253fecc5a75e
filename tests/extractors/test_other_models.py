"""The manual's classes for models outside transformers."""

import re

import numpy as np
import onnx
import pytest
import references
import s3tokenizer
import soundfile
import torch
import yaml
from helpers import ROOT
from s3tokenizer.model_v2 import ModelConfig

MANUAL = (ROOT / "docs/models.md").read_text().partition("## Other models")[2]


@pytest.fixture
def features(project):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", MANUAL, re.S):
        (project.folder / name).write_text(code)
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])["features"]


def test_a_packages_model(project, features, monkeypatch):
    name = features["package"]["model"]
    assert name in s3tokenizer.available_models()
    torch.manual_seed(0)
    model = s3tokenizer.S3TokenizerV2(name, ModelConfig(n_audio_state=128, n_audio_head=2, n_audio_layer=1))
    with torch.no_grad():
        model.quantizer._codebook.project_down.weight.mul_(20)  # so that the tokens vary
    monkeypatch.setattr(s3tokenizer, "load_model", {name: model}.get)
    project.add(3).config["features"] = {"package": features["package"]}
    for number, item in enumerate(project.build()):
        mel = references.whisper_mel(soundfile.read(project.audio(number), dtype="float32")[0], 128)
        expected = model.quantize(torch.tensor(mel.T)[None], torch.tensor([len(mel)]))[0][0].numpy()
        assert item["package"].shape == expected.shape and len(np.unique(expected)) > 3
        assert (item["package"][:-1] == expected[:-1]).all()  # transformers pads the end otherwise


GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
tokenize (float[1, 128, T] feats, int32[1] feats_length) => (int64[1, N] tokens) {
    first = Constant<value = int32[1] {0}>()
    axis = Constant<value = int32[1] {2}>()
    step = Constant<value = int32[1] {4}>()
    kept = Slice(feats, first, feats_length, axis, step)
    tokens = ArgMax<axis = 1, keepdims = 0>(kept)
}
"""


def test_an_onnx_file(project, features, monkeypatch):
    monkeypatch.chdir(project.folder)
    onnx.save(onnx.parser.parse_model(GRAPH), features["onnx"]["model"])
    project.add(3).config["features"] = {name: features[name] for name in ("mel", "onnx")}
    for number, item in enumerate(project.build()):
        mel = references.whisper_mel(soundfile.read(project.audio(number), dtype="float32")[0], 128)
        np.testing.assert_array_equal(item["onnx"], mel[::4].argmax(1))
    onnx.save(onnx.parser.parse_model(GRAPH.replace("ArgMax", "ArgMin")), features["onnx"]["model"])
    assert project.plan() == {"onnx/0": "extract"}
