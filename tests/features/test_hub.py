"""Models in Hugging Face's cache, with no network."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import references
from helpers import relative_error
from huggingface_hub import HfApi, constants, errors

from featshard.features import hub

COMMIT = "0123456789" * 4


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Return a function that puts a model into an offline cache as `hf download` does."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put(folder, *without):
        home = tmp_path / "cache/models--lab--model"
        shutil.copytree(folder, home / "snapshots" / COMMIT, ignore=shutil.ignore_patterns(*without))
        (home / "refs").mkdir()
        (home / "refs/main").write_text(COMMIT)
        return "lab/model"

    return put


def test_a_cached_text_model_runs_offline(project, tiny, cached):
    project.add(2).config["features"] = {"it": {"extractor": "text", "model": cached(tiny("bert"))}}
    store = project.build()
    assert store.info["features"]["it"]["model"]["revision"] == COMMIT
    expected = references.text_states(tiny("bert"), store[1]["text"])[:, -1]
    assert relative_error(store[1]["it"], expected) < 1e-4
    assert relative_error(store.extractor("it")(store[1]["text"]), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "absent"), [("bert", "tokenizer_config"), ("dac", "pre"), ("whisper", "pre")]
)
def test_no_file_is_asked_for_that_a_model_can_do_without(tiny, cached, name, absent):
    model = hub.resolve(cached(tiny(name), f"{absent}*"), None)
    hub.fetch(model, tokenizer=name == "bert")
    assert model.revision == COMMIT


def test_a_file_that_decides_the_values_is_not_taken_for_absent(tiny, cached, monkeypatch):
    name = cached(tiny("hubert"), "preprocessor*")
    with pytest.raises(hub.ModelUnreachable, match=r"preprocessor_config.json of the model"):
        hub.resolve(name, None)
    with monkeypatch.context() as online:
        files = [SimpleNamespace(rfilename=file) for file in ("config.json", "model.safetensors")]
        online.setattr(HfApi, "model_info", lambda *_, **__: SimpleNamespace(siblings=files))
        hub.resolve(name, None)
    assert hub.resolve(name, None).revision == COMMIT


def test_all_of_a_tokenizers_files_are_fetched(tiny, cached, monkeypatch):
    model = hub.resolve(cached(tiny("bert"), "tokenizer*"), None)
    wanted = [
        "added_tokens.json",
        "bpe.codes",
        "special_tokens_map.json",
        "tokenizer_config.json",
        "vocab.txt",
    ]
    files = [SimpleNamespace(rfilename=file) for file in (*wanted, "model.safetensors", "tf_model.h5")]
    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: SimpleNamespace(siblings=files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download := mock.Mock(return_value=Path()))
    hub.fetch(model, tokenizer=True)
    assert [call.args[1] for call in download.call_args_list] == wanted


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    refusal = errors.GatedRepoError("403", response=mock.Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=refusal))
    with pytest.raises(hub.ModelUnreachable, match=r"is gated. Accept its terms.*hf auth login"):
        hub.resolve("lab/model", None)
