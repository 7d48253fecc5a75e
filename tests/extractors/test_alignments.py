"""`marks` and `durations`. Praat itself writes the TextGrids."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import yaml
from helpers import RATE, ROOT, speech
from hypothesis import given
from hypothesis import strategies as st
from parselmouth.praat import call

import featshard
from featshard import FeatshardError, audio, config
from featshard.extractors.base import Example
from featshard.features.building import extractor_of, make_features

FEATURES = {
    "mel": {"extractor": "mel"},
    "phones": {"extractor": "marks", "path": "mfa", "tier": "phones"},
    "frames": {"extractor": "durations", "from": "phones", "like": "mel"},
}
PHONES = [(0.0, 0.2, ""), (0.2, 0.43, "ʃ"), (0.43, 0.8, "iː"), (0.8, 1.0, "")]


def write_grid(path, end=1.0, form="text", **tiers):
    grid = call("Create TextGrid", 0, end, " ".join(map(str, range(len(tiers)))), "")
    for number, (name, intervals) in enumerate(tiers.items(), 1):
        call(grid, "Set tier name", number, name)
        for place, (start, _, label) in enumerate(intervals, 1):
            if start:
                call(grid, "Insert boundary", number, start)
            call(grid, "Set interval text", number, place, label)
    path.parent.mkdir(parents=True, exist_ok=True)
    call(grid, f"Save as {form} file", str(path))


def aligned(project, count=3):
    project.add(count, seconds=1).config["features"] = json.loads(json.dumps(FEATURES))
    for number in range(count):
        write_grid(project.folder / f"mfa/s{number}/u{number}.TextGrid", words=[(0, 1, "she")], phones=PHONES)
    return project


def spans(marks):
    return [(round(mark["start"], 6), round(mark["end"], 6), mark["label"]) for mark in marks]


def remarks(project, kind="warnings"):
    found = json.loads((project.store_path / "validation.json").read_text())[kind]
    return {remark["id"]: remark["cause"] for remark in found}


@pytest.fixture
def decoded(monkeypatch):
    ids, load = set(), audio.load
    monkeypatch.setattr(audio, "load", lambda item, root: ids.add(item.id) or load(item, root))
    return ids


def test_every_form_of_a_textgrid_gives_its_marks_and_all_frames(project):
    aligned(project)
    for number, form in enumerate(["text", "short text", "chronological text"]):
        write_grid(project.folder / f"mfa/s{number}/u{number}.TextGrid", form=form, words=[], phones=PHONES)
    store = project.build()
    for item in store:
        assert spans(item["phones"]) == PHONES
        assert item["frames"].tolist() == [17, 20, 32, 17] and len(item["mel"]) == 86
    assert store[0]["frames"].dtype == np.int32 and remarks(project) == {} and project.plan() == {}
    wave, compute = soundfile.read(project.audio(0)), store.extractor("frames")
    write_grid(new := project.folder / "new.TextGrid", phones=[(0, 0.5, "a"), (0.5, 1, "b")])
    assert compute(*wave, marks=new).tolist() == [43, 43]
    with pytest.raises(TypeError, match="marks"):
        compute(*wave)


def test_an_edited_file_redoes_its_item_alone_and_a_moved_one_nothing(project, decoded):
    aligned(project, 6).build()
    before = project.tars()
    decoded.clear()
    write_grid(project.folder / "mfa/s5/u5.TextGrid", phones=[(0, 0.5, "a"), (0.5, 1, "b")])
    assert project.build()["u5"]["frames"].tolist() == [43, 43] and decoded == {"u5"}
    assert {name for name, tar in project.tars().items() if tar != before[name]} == {"phones/1", "frames/1"}
    shutil.move(project.folder / "mfa", project.folder / "moved")
    project.config["features"]["phones"]["path"] = "moved"
    assert project.plan() == {}


def test_two_aligners_keep_their_own_marks_and_leave_other_tars_alone(project):
    features = aligned(project, 2).config["features"]
    project.config["features"] = {"mel": features["mel"]}
    project.build()
    before = project.tars()
    for name in ("u0", "u1"):
        write_grid(project.folder / f"gold/{name}.TextGrid", phones=[(0, 1, name)])
    project.config["features"] = features | {
        "gold": features["phones"] | {"path": "gold", "store": False},
        "gold_frames": features["frames"] | {"from": "gold"},
    }
    item = project.build()["u1"]
    assert (item["gold_frames"].tolist(), len(item["frames"])) == ([86], 4)
    assert project.tars()["mel/0"] == before["mel/0"]
    write_grid(project.folder / "gold/u1.TextGrid", phones=[(0, 0.5, "a"), (0.5, 1, "b")])
    assert project.build()["u1"]["gold_frames"].tolist() == [43, 43]


def test_one_ctm_serves_all_items_and_an_edited_line_redoes_one(project, decoded):
    project.add(3, seconds=1).config["features"] = FEATURES | {
        "phones": {"extractor": "marks", "path": "a.ctm"}
    }
    project.rows[2]["id"] = "team call"
    lines = [";; phones", "u0 1 0.1 0.2 a 0.9", "u1 1 0 1 c", "team call 1 0 0.5 sil", "u0 1 0.5 0.25 b 0.8"]
    (project.folder / "a.ctm").write_text("\r\n".join(lines), "utf-16")
    store = project.build()
    assert store["u0"]["phones"][1] == {"start": 0.5, "end": 0.75, "label": "b", "score": 0.8}
    assert store["u0"]["frames"].tolist() == [43, 43]  # each gap joins a mark
    assert spans(store["team call"]["phones"]) == [(0, 0.5, "")]
    decoded.clear()
    lines[2:3] = ["u1 1 0 0.5 c", "u1 1 0.5 0.5 d"]
    (project.folder / "a.ctm").write_text("\n".join(lines))
    assert len(project.build()["u1"]["frames"]) == 2 and decoded == {"u1"}
    (project.folder / "a.ctm").write_text("\n".join(lines).replace("0.5 0.5 d", "0.5 d"))
    with pytest.raises(FeatshardError, match=r"a.ctm, line 4: a line must be"):
        project.build()


def test_copies_and_trimmed_items_get_their_originals_marks_at_their_own_times(project):
    aligned(project, 1)
    wave = np.zeros(RATE)
    wave[3200:12_800] = np.sin(np.arange(9600)) / 4
    soundfile.write(project.audio(0), wave, RATE)
    soundfile.write(project.folder / "noise.wav", speech(2), RATE)
    source = {"path": "train.jsonl", "speeds": [0.8, 1], "augment": {"noise": "noise.wav"}}
    project.config["sources"]["train"] = source
    for trim, cut in ((None, 0), (40, 0.18)):
        source["trim"] = trim
        store = project.build()
        for item, speed in zip(store, (0.8, 0.8, 1, 1), strict=True):
            starts = [max(0, start - cut) / speed for start, _, _ in PHONES]
            assert [mark["start"] for mark in item["phones"]] == pytest.approx(starts)
            assert item["frames"].sum() == len(item["mel"])
    write_grid(project.folder / "mfa/s0/u0.TextGrid", phones=[(0, 0.1, "h"), (0.1, 1, "a")])
    project.build()
    assert "`trim` cut away 1 labelled mark" in remarks(project)["u0"]


@pytest.mark.parametrize("kind", ["TextGrid", "ctm"])
def test_a_piece_gets_its_part_of_its_recordings_marks(project, kind):
    project.add(1, seconds=3).config["features"] = FEATURES
    ann, bob = [(0, 0.5, ""), (0.5, 1.25, "a"), (1.25, 3, "")], [(0, 2, ""), (2, 2.5, "b"), (2.5, 3, "")]
    write_grid(project.folder / "mfa/0.TextGrid", 3, **{"ann - phones": ann, "bob - phones": bob})
    if kind == "ctm":
        (project.folder / "mfa/0.TextGrid").unlink()
        (project.folder / "mfa/all.ctm").write_text("0 1 0.5 0.75 a\n0 1 2 0.5 b\n0 1 2.9 0.1 c\n")
    piece = {"audio": "audio/0.flac", "duration": 1.75, "start": 1}
    project.rows = [piece | {"id": "both"}, piece | {"id": "his", "speaker": "bob"}]
    store = project.build()
    assert spans(store["both"]["phones"]) == [(0, 0.25, "a"), (1, 1.5, "b")]
    if kind == "TextGrid":
        assert spans(store["his"]["phones"]) == [(0, 1, ""), (1, 1.5, "b"), (1.5, 1.75, "")]


def test_sources_from_a_store_follow_an_edit_and_time_their_own_copies(project):
    aligned(project, 2).config["sources"] |= {
        "some": {"from": "train", "where": {"speaker": "s1"}},
        "fast": {"from": "some", "speeds": [2]},
    }
    project.build()
    write_grid(project.folder / "mfa/s1/u1.TextGrid", phones=[(0, 0.5, "a"), (0.5, 1, "b")])
    project.build()
    some, fast = (featshard.open(project.folder / "results" / name)[0] for name in ("some", "fast"))
    assert some["frames"].tolist() == [43, 43] and spans(fast["phones"]) == [(0, 0.25, "a"), (0.25, 0.5, "b")]


@pytest.mark.parametrize("keys", [{}, {"speeds": [1.1]}])
def test_a_stores_trimmed_copy_of_the_audio_takes_no_marks_of_the_original(project, keys):
    features = aligned(project, 1).config["features"]
    project.config |= {
        "features": {"audio": "audio"},
        "sources": {"train": {"path": "train.jsonl", "trim": 20}},
    }
    project.build().path.rename(project.folder / "kept")
    project.audio(0).unlink()
    project.config |= {"features": features, "sources": {"train": {"path": "kept"} | keys}}
    with pytest.raises(FeatshardError, match="trimmed copy"):
        project.build()


def test_each_side_of_a_call_gets_its_own_lines(project):
    project.config["features"] = {"words": {"extractor": "marks", "path": "call.ctm"}}
    soundfile.write(project.folder / "call.wav", np.stack([speech(1), speech(1, 1)], 1), RATE)
    (project.folder / "call.ctm").write_text("call A 0 0.5 hello\ncall B 0.2 0.5 yes\n")
    project.rows = [{"id": f"side{n}", "audio": "call.wav", "channel": n} for n in (0, 1)]
    assert [item["words"][0]["label"] for item in project.build()] == ["hello", "yes"]


def test_no_item_takes_the_marks_of_another(project):
    aligned(project, 2).config |= {"on_error": "skip", "max_skipped": 1}
    project.rows[0]["id"], project.rows[1]["id"] = "ann/u", "bob/u"
    write_grid(project.folder / "mfa/ann/u.TextGrid", phones=PHONES)
    assert "has no marks for 1 item, such as 'bob/u'" in project.forecast()
    assert [item["id"] for item in project.build()] == ["ann/u"]
    assert "has marks for 'ann/u', in other folders" in remarks(project, "skipped")["bob/u"]
    assert project.plan() == {}
    write_grid(project.folder / "mfa/bob/u.TextGrid", phones=[(0, 1, "b")])
    assert spans(project.build()["bob/u"]["phones"]) == [(0, 1, "b")]
    project.config["features"]["phones"]["path"] = "mfa/ann"
    with pytest.raises(FeatshardError, match=r"fit both its audio and .*0.flac"):
        project.build()
    project.config["features"]["phones"]["path"], project.rows[1]["id"] = "mfa", "u"
    with pytest.raises(FeatshardError, match=r"marks in both .*ann.* and .*bob"):
        project.build()


def test_a_bad_file_is_named_and_costs_its_item_alone(project):
    aligned(project, 6).config |= {"on_error": "skip", "max_skipped": 1}
    files = sorted(project.folder.glob("mfa/*/*"))
    files[0].write_bytes(files[0].read_bytes()[:600])
    write_grid(files[1], phone=PHONES)
    write_grid(files[2], 4, phones=PHONES)
    write_grid(files[3], 0.85, phones=PHONES)
    files[4].write_bytes(b"")
    assert [item["id"] for item in project.build()] == ["u3", "u5"]
    skipped = remarks(project, "skipped")
    assert re.search(r"u0.TextGrid, line \d+: it is truncated", skipped["u0"])
    assert "Did you mean 'phone'" in skipped["u1"] and "truncated" in skipped["u4"]
    assert "end at 4.000 s, and its audio at 1.000 s" in skipped["u2"]
    assert "end at 0.850 s" in remarks(project)["u3"]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("phones", {"path": "mfb"}, "mfb, which does not exist"),
        ("phones", {"path": "audio"}, "holds no marks"),
        ("phones", {"tier": None}, "has the tiers 'words', 'phones'; choose one with `tier`"),
        ("frames", {"from": "mel"}, "takes time marks, and 'mel' gives an array"),
        ("frames", {"from": None}, "needs `from`"),
        ("frames", {"like": "phones"}, "does not follow from the audio's length"),
    ],
)
def test_bad_settings_are_named(project, name, keys, message):
    aligned(project, 1).config["features"][name] |= keys
    with pytest.raises(FeatshardError, match=message):
        project.build()


@pytest.mark.parametrize(
    ("like", "centre"),
    [({"extractor": "mel"}, 128), ({"extractor": "mel", "preset": "vocos"}, 0), ({"extractor": "fbank"}, 80)],
)
def test_each_frame_belongs_to_the_mark_that_holds_its_middle(like, centre):
    configs = config.parse({"sources": {"a": "a"}, "features": FEATURES | {"mel": like}}).features
    features = make_features(configs, lambda *_: None)[0]
    durations, mel = extractor_of(features["frames"]), extractor_of(features["mel"])
    mel.load("cpu", 1)
    rate, hop = mel.output.clock.sample_rate, mel.output.clock.hop

    @given(st.integers(600, 40_000), st.lists(st.integers(0, 600), min_size=1, max_size=40))
    def check(samples, times):
        sound, starts = audio.Audio(np.zeros(samples, np.float32), RATE), sorted(times)
        pairs = itertools.pairwise([*starts, starts[-1]])
        marks = [{"start": start / 200, "end": (start + end) / 400, "label": ""} for start, end in pairs]
        middles = centre + hop * np.arange(len(mel([sound.at(rate)])[0]))
        owners = [max(0, sum(start * rate <= 200 * middle for start in starts) - 1) for middle in middles]
        found = durations.prepare(Example(sound, arrays=[marks]))
        assert found.tolist() == np.bincount(owners, minlength=len(marks)).tolist()

    check()


@pytest.mark.slow
def test_the_documented_config_runs_under_snakemake(project):
    page = (ROOT / "docs/synthesis.md").read_text()
    features = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])["features"]
    aligned(project, 2).config["features"] = {name: features[name] for name in features if name != "voice"}
    project.run()
    item = project.open()["u1"]
    assert item["frames"].sum() == len(item["mel"]) == len(item["f0"]) == len(item["energy"])
    shown = {"item": item}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], shown)
    assert shown["labels"][1] == "ʃ" and shown["energy_by_phone"].shape == (4,)
    assert shown["energy_by_phone"][1] == pytest.approx(item["energy"][17:37].mean())
