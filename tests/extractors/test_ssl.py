import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
import references
import soundfile
import torch
import transformers
from helpers import fetched, loaded, relative_error, speech, use_form
from hypothesis import given
from hypothesis import strategies as st
from lhotse.utils import compute_num_frames

from featshard import FeatshardError
from featshard.extractors.neural import windows
from featshard.extractors.neural.models import blocks


def ssl(folder, **settings):
    return loaded(extractor="ssl", model=str(folder), **settings).extractor


def test_stored_states_of_a_real_model_give_the_transcripts_back(project, shared_data):
    name = "facebook/wav2vec2-base-960h"
    folder = fetched(name)
    lines = (shared_data / "speech" / "transcripts.txt").read_text().splitlines()
    texts = dict(line.split(maxsplit=1) for line in lines)
    paths = {key: shared_data / "speech" / f"{key}.flac" for key in texts}
    project.rows = [{"id": key, "audio": str(paths[key]), "text": text} for key, text in texts.items()]
    project.config["features"] = {"states": {"extractor": "ssl", "model": name, "device": "cpu"}}
    store = project.build()
    assert store.info["features"]["states"]["model"] == {"name": name, "revision": folder.name}

    head = transformers.Wav2Vec2ForCTC.from_pretrained(folder).lm_head
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    heard = {item["id"]: tokenizer.decode(head(torch.tensor(item["states"])).argmax(1)) for item in store}
    assert heard["austen-0880"] == texts["austen-0880"]
    words = sum(len(text.split()) for text in texts.values())
    assert sum(edit_distance(heard[key].split(), texts[key].split()) for key in texts) / words < 0.05
    for key in ("austen-0880", "austen-0930"):
        alone = references.speech_states(folder, soundfile.read(paths[key], dtype="float32")[0])[1]
        assert relative_error(store[key]["states"], alone) < 1e-3


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for word in first:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(second):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]


@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_real_weights_on_one_tape(name, monkeypatch):
    use_form(monkeypatch, "plain")
    folder, waves = fetched(name), [speech(2.5, 1), speech(0.9, 2)]
    extractor = ssl(folder)
    assert extractor.runner.backend.name == "plain"
    for wave, array in zip(waves, extractor(waves), strict=True):
        assert relative_error(array, references.speech_states(folder, wave)[1]) < 1e-3


@pytest.mark.parametrize("name", ["wav2vec2", "xls-r", "wavlm-large", "w2v-bert", "whisper"])
def test_layers_are_places_in_hidden_states(tiny, name):
    wave = speech(1)
    states, last = references.speech_states(tiny(name), wave)
    for layers, expected in [
        (None, last),
        ([2], states[:, 2]),
        (0, states[:, 0]),
        ([3, 1], states[:, [3, 1]]),
    ]:
        assert relative_error(ssl(tiny(name), layers=layers)([wave])[0], expected) < 1e-3


@pytest.mark.parametrize("name", ["wavlm", "w2v-bert", "whisper"])
def test_layers_past_the_last_wanted_do_not_run(tiny, name, monkeypatch):
    extractor, ran, attend = ssl(tiny(name), layers=[1]), [], blocks.Attention.__call__
    monkeypatch.setattr(blocks.Attention, "__call__", lambda *given: ran.append(1) or attend(*given))
    extractor([speech(1)])
    assert ran == [1]


def test_normalisation_can_be_overridden(tiny):
    wave = speech(1) + 0.1
    raw = references.stock(tiny("xls-r"))(torch.tensor(wave)[None]).last_hidden_state[0].detach()
    assert relative_error(ssl(tiny("xls-r"), normalize=False)([wave])[0], raw) < 1e-3
    assert relative_error(ssl(tiny("xls-r"))([wave])[0], raw) > 0.05


@pytest.mark.parametrize("name", ["wavlm", "w2v-bert", "whisper"])
def test_bfloat16_is_close_but_not_float32(tiny, name):
    wave = speech(1)
    error = relative_error(ssl(tiny(name), precision="bfloat16")([wave])[0], ssl(tiny(name))([wave])[0])
    assert 1e-4 < error < 0.05


def test_16_bits_survive_the_huge_attention_scores_of_a_real_model():
    # In its last layer they pass 10,000. Without centred keys, float16 is 2 % off.
    folder, waves = fetched("facebook/wav2vec2-base-960h"), [speech(1.5, 1), speech(1, 2)]
    extractor = ssl(folder, precision="float16")
    assert extractor.runner.backend == ("cpu", "float16")
    for wave, array in zip(waves, extractor(waves), strict=True):
        assert 1e-4 < relative_error(array, references.speech_states(folder, wave)[1]) < 4e-3


@pytest.mark.parametrize("name", ["wavlm", "w2v-bert", "whisper"])
def test_aligned_frame_counts_equal_lhotses(tiny, name):
    extractor, tape = ssl(tiny(name), align=True, layers=0), speech(2)

    @given(st.integers(160, len(tape)))
    def check(count):
        assert len(extractor([tape[:count]])[0]) == compute_num_frames(count / 16_000, 0.02, 16_000)

    check()


def test_aligned_frames_are_centred(tiny):
    # Alone, frame n is centred on 320 n + 200. Aligned, it must be on 320 n + 160.
    wave, settings = speech(2), {"layers": 0, "normalize": False}
    aligned = ssl(tiny("xls-r"), align=True, **settings)([wave])[0]
    shifted = ssl(tiny("xls-r"), **settings)([wave[280:]])[0]
    assert relative_error(aligned[21:81], shifted[20:80]) < 1e-4


def test_kmeans_gives_the_nearest_centroid(tiny, project):
    states = references.speech_states(tiny("hubert"), speech(3))[0][:, 2]
    np.save(project.folder / "units.npy", centroids := states[::5].astype(np.float64))
    settings = {"extractor": "ssl", "model": tiny("hubert"), "layers": [2]}
    units = settings | {"kmeans": "units.npy", "dtype": "uint8"}
    project.add(4).config["features"] = {"states": settings, "units": units}
    for item in project.build():
        nearest = np.linalg.norm(item["states"][:, None] - centroids, axis=2).argmin(1)
        np.testing.assert_array_equal(item["units"], nearest[:, None].astype(np.uint8), strict=True)
    np.save(project.folder / "units.npy", centroids[::-1])
    assert project.plan() == {"units/0": "extract"}
    with pytest.raises(FeatshardError, match="another model, centroids"):
        project.open().extractor("units")


def test_centroids_that_cannot_be_right_are_refused(tiny, tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((5, 31)))
    (tmp_path / "model.npy").write_bytes(pickle.dumps([1]))
    for file, layers, message in [
        ("narrow.npy", None, "needs the one layer"),
        ("narrow.npy", [1, 2], "needs the one layer"),
        ("narrow.npy", 1, r"\(units, 32\)"),
        ("model.npy", 1, "pickles are never loaded"),
    ]:
        with pytest.raises(FeatshardError, match=message):
            ssl(tiny("hubert"), kmeans=str(tmp_path / file), layers=layers)


def test_an_hour_is_refused_by_the_setting_that_allows_it(tiny):
    hour = np.zeros(3600 * 16_000, np.float32)
    for name in ("wavlm", "w2v-bert"):
        with pytest.raises(FeatshardError, match="window_seconds"):
            ssl(tiny(name)).check(hour)
        ssl(tiny(name), window_seconds=30).check(hour)


@pytest.mark.parametrize("name", ["wav2vec2", "w2v-bert", "whisper"])
def test_windows_give_the_middle_of_each_run_alone(tiny, name):
    wave, whole = speech(9.37), ssl(tiny(name))
    long, short = ssl(tiny(name), window_seconds=4, overlap_seconds=1)([wave, wave[:20_000]])
    assert len(long) == whole.num_frames(len(wave))
    np.testing.assert_array_equal(short, whole([wave[:20_000]])[0])
    second = whole([wave[150 * 320 : 349 * 320 + whole.model.field]])[0]
    np.testing.assert_array_equal(long[175:300], second[25:150])


@given(st.integers(2, 200), st.integers(1, 2000), st.floats(0, 0.5))
def test_windows_cover_each_frame_once_with_context(window, more, share):
    frames, overlap = window + more, int(window * share)
    spans = list(windows.spans(frames, window, overlap))
    assert [frame for _, first, last in spans for frame in range(first, last)] == list(range(frames))
    for (start, _, cut), (following, _, _) in itertools.pairwise(spans):
        assert following + overlap // 2 <= cut <= start + window - overlap // 2


def test_models_that_would_give_wrong_values_are_refused(tiny, tmp_path):
    deeper = shutil.copytree(tiny("hubert"), tmp_path / "deeper")
    config = json.loads((deeper / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(FeatshardError, match=r"lacks \d+ weights"):
        ssl(deeper)
    with pytest.raises(FeatshardError, match="is of type bert"):
        ssl(tiny("bert"))
    with pytest.raises(FeatshardError, match="layers 0 to 3"):
        ssl(tiny("hubert"), layers=[4])
