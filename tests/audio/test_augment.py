"""`augment`: noisy and reverberant copies."""

import json
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest
import soundfile
from helpers import RATE, Project, loaded, relative_error, speech
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import featshard
from featshard import audio, config
from featshard.audio import long
from featshard.audio.room import Room
from featshard.errors import FeatshardError, ItemError, Problems
from featshard.items import Augmentation, Item, Origin
from featshard.sources import open_source

DELAY = 145


def noise(seconds, seed=0, rate=RATE):
    return np.random.default_rng(seed).normal(0, 0.05, round(seconds * rate)).astype(np.float32)


def response(seed=0, rate=RATE):
    """A direct sound that comes late, and a tail that dies away."""
    tail = noise(0.3, seed, rate) * np.exp(-np.arange(round(0.3 * rate)) / (0.04 * rate))
    return np.concatenate([np.zeros(DELAY), [0.9], tail / 2]).astype(np.float32)


def write(path, samples, rate=RATE):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, samples, rate, "FLOAT")
    return Item(path.stem, str(path))


def copy_of(item, **drawn):
    return audio.load(Item("copy", item.audio, origin=Origin(augmentation=Augmentation(**drawn))), "")


def snr_of(copy, clean):
    return 10 * np.log10(np.square(clean, dtype=float).sum() / np.square(copy - clean, dtype=float).sum())


def with_pools(project, **keys):
    for number, seconds in enumerate([0.3, 2, 31]):
        write(project.folder / f"noises/n{number}.wav", noise(seconds, number))
        write(project.folder / f"rooms/r{number}.wav", response(number))
    augment = {"copies": 2, "noise": "noises", "reverb": "rooms"} | keys
    project.config["sources"]["train"] = {
        "path": "train.jsonl",
        "augment": {key: value for key, value in augment.items() if value is not None},
    }
    project.config["features"]["wave"] = {"extractor": "audio", "bits": 32}
    return project


def drawn(project):
    source = project.settings().sources["train"]
    return {item.id: item.extra for item, _, _ in open_source(source, Problems()).items}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    project = with_pools(Project(tmp_path_factory.mktemp("augment")).add(6))
    project.build()
    return project


def test_each_item_is_kept_and_its_copies_say_what_was_drawn(made):
    store = made.open()
    assert [item["id"] for item in store][:4] == ["u0", "u0-aug1", "u0-aug2", "u1"] and len(store) == 18
    original, copy = store["u1"], store["u1-aug2"]
    assert_array_equal(original["wave"], soundfile.read(made.audio(1), dtype="float32")[0])
    assert original["augment_snr"] is None and 5 <= copy["augment_snr"] <= 20
    assert [copy[key] for key in ("text", "speaker", "duration")] == [
        original[key] for key in ("text", "speaker", "duration")
    ]
    assert_array_equal(copy["fbank"], loaded(extractor="fbank").compute([copy["wave"]], ["x"])[0])
    span = store.locate("u1-aug2")
    assert span.kind == "mixture" and span.sources[0] == store.locate("u1")
    assert span.sources[1].start == copy["augment_noise_start"]
    assert made.plan() == {} and "warning" not in made.forecast().lower()


@pytest.fixture
def lhotse(monkeypatch):
    """On some Intel CPUs, PyTorch 2.16's inverse FFT of 22,500 points is 6 % off. Powers of two are right."""
    import lhotse

    monkeypatch.setattr(lhotse.augmentation.utils, "next_fast_len", lambda size: 1 << size.bit_length())
    return lhotse


@pytest.mark.slow
def test_copies_equal_those_of_lhotses_reverb_rir_and_mix(made, lhotse):
    def cut(path):
        return lhotse.Recording.from_file(made.folder / path).to_cut()

    copies = [item for item in made.open() if item["augment_noise"]]
    assert {item["augment_noise"] for item in copies} == {"n0", "n1", "n2"}
    for item in copies:
        room = cut(f"rooms/{item['augment_reverb']}.wav").recording
        clean = cut(f"audio/{item['id'][1]}.flac").reverb_rir(room)
        once = cut(f"noises/{item['augment_noise']}.wav")
        looped = lhotse.cut.append_cuts([once] * (2 + int(clean.duration / once.duration)))
        stretch = looped.truncate(offset=item["augment_noise_start"], duration=clean.duration)
        # Lhotse would set each repeat of the noise to the SNR by itself.
        added = cut(write(made.folder / "stretch.wav", stretch.load_audio()[0]).audio)
        expected = clean.mix(added, snr=item["augment_snr"]).load_audio()[0]
        assert relative_error(item["wave"], expected) < 1e-5


@pytest.mark.slow
def test_a_recorded_response_of_eight_channels_gives_what_lhotse_gives(project, shared_data, lhotse):
    path = shared_data / "formats/test/fixtures/rir/real_8ch.wav"
    store = with_pools(project.add(1), noise=None, reverb=str(path)).build()
    clean = lhotse.Recording.from_file(project.audio(0)).to_cut()
    expected = clean.reverb_rir(lhotse.Recording.from_file(path)).load_audio()[0]
    assert relative_error(store["u0-aug1"]["wave"], expected) < 1e-5
    assert "may be noise" in (project.store_path / "validation.json").read_text()  # as this file is


@given(st.integers(1, 20_000), st.integers(1, 5000), st.integers(1, 9000), st.randoms())
def test_a_room_is_a_convolution_less_its_delay_however_the_blocks_are_cut(count, taps, block, random):
    wave, taps = noise(count / RATE, 1), noise(taps / RATE, 2)
    taps[delay := random.randrange(len(taps))] = 1
    blocks = np.split(wave[:, None], range(block + 99, count, block + 99))
    for sign in (1, -1):
        heard = np.concatenate(list(Room(sign * taps[:, None]).convolved(blocks, count)))[:, 0]
        assert_allclose(heard, np.convolve(wave.astype(float), taps)[delay:][:count], atol=2e-6)


@pytest.mark.parametrize("rate", [8000, 16_000, 48_000])
def test_a_copy_is_in_step_and_at_its_snr_whatever_the_rates(tmp_path, rate):
    item, clean = write(tmp_path / "a.wav", noise(1.3, 9)), noise(1.3, 9)
    heard = copy_of(item, response=write(tmp_path / "r.wav", response(rate=rate), rate)).samples
    lags = np.correlate(heard, clean[400:-400])
    assert len(heard) == len(clean) and lags.argmax() == 400
    for seconds, start in [(0.001, 0), (0.5, 0.49), (31, 3), (31, 30.5), (31, 30.9995)]:
        added = write(tmp_path / f"n{seconds}.wav", noise(seconds, rate=rate), rate)
        copy = copy_of(item, noise=added, noise_start=start, snr=7.5).samples
        assert snr_of(copy, clean) == pytest.approx(7.5, abs=1e-3)
        assert np.std((copy - clean)[-1000:]) == pytest.approx(np.std(copy - clean), rel=0.2)


def test_clipping_is_counted_and_the_snr_holds(tmp_path):
    clean = (0.98 * np.sin(np.arange(RATE) / 7)).astype(np.float32)
    item, added = write(tmp_path / "a.wav", clean), write(tmp_path / "n.wav", noise(2))
    copy = copy_of(item, noise=added, snr=3)
    clipped = np.count_nonzero(np.abs(copy.samples) == np.abs(copy.samples).max())
    assert copy.warnings == [f"{clipped:,} samples passed full scale at `augment` and were clipped"]
    assert clipped > 1000 and copy.samples.max() < 1
    assert snr_of(copy.samples, clean) == pytest.approx(3, abs=0.011)
    copy = copy_of(item, noise=added, snr=-20)
    assert f"puts its SNR at {snr_of(copy.samples, clean):.1f} dB, not -20" in copy.warnings[0]


def test_silence_is_never_taken_for_noise(tmp_path):
    item, silent = write(tmp_path / "a.wav", speech(1)), write(tmp_path / "silent.wav", np.zeros(RATE))
    late = write(tmp_path / "late.wav", np.concatenate([np.zeros(5 * RATE), noise(1)]))
    copy = copy_of(item, noise=late, noise_start=1.0, snr=10)
    assert snr_of(copy.samples, speech(1)) == pytest.approx(10, abs=1e-3)
    assert copy.warnings == ["its noise 'late' is silent at 1 s, so it starts at 5.000 s"]
    copy = copy_of(silent, noise=late, response=write(tmp_path / "r.wav", response()))
    assert not copy.samples.any() and "no noise was added" in copy.warnings[0]
    for role in ("noise", "response"):
        with pytest.raises(ItemError, match=rf"{role} 'silent' \(.*silent.wav\): it is all silence"):
            copy_of(item, **{role: silent})


def test_a_long_item_passes_in_blocks_with_the_same_result(tmp_path, monkeypatch):
    item = write(tmp_path / "a.wav", speech(4) * 2)
    chosen = {"noise": write(tmp_path / "n.wav", noise(0.7)), "noise_start": 0.3, "snr": -3}
    chosen["response"] = write(tmp_path / "r.wav", response())
    whole = copy_of(item, **chosen)
    monkeypatch.setattr(long, "LONG", 20_000)
    monkeypatch.setattr(long, "BLOCK", 7001)
    in_blocks = copy_of(item, **chosen)
    assert in_blocks.is_long and max(map(len, in_blocks.blocks())) == 7001
    assert_allclose(in_blocks.samples, whole.samples, atol=1e-5)
    assert in_blocks.warnings == whole.warnings != []


def test_a_copy_depends_on_its_id_and_the_seed_alone(project):
    with_pools(project).rows = [{"id": f"u{n}", "audio": "a.wav"} for n in range(600)]
    before = drawn(project)
    copies = [columns for columns in before.values() if columns]
    assert all(330 < count < 470 for count in Counter(c["augment_noise"] for c in copies).values())
    assert len({(c["augment_noise"], c["augment_reverb"]) for c in copies}) == 9
    assert np.percentile([c["augment_snr"] for c in copies], [0, 50, 100]) == pytest.approx(
        [5, 12.5, 20], abs=1
    )
    project.rows = project.rows[::-2]
    project.config["sources"]["train"]["augment"]["copies"] = 1
    fewer = drawn(project)
    assert len(fewer) == 600 and fewer == {name: before[name] for name in fewer}
    write(project.folder / "noises/a-new-one.wav", noise(1))
    changed = [columns for name, columns in drawn(project).items() if columns != before[name]]
    assert 50 < len(changed) < 100 and {columns["augment_noise"] for columns in changed} == {"a-new-one"}
    project.config["sources"]["train"]["augment"]["seed"] = 1
    assert all(columns != before[name] for name, columns in drawn(project).items() if columns)


def test_an_edited_noise_redoes_the_copies_that_have_it(project):
    store = with_pools(project.add(4), reverb=None).build()
    before = {item["id"]: (item["augment_noise"], item["wave"]) for item in store}
    write(project.folder / "noises/n1.wav", noise(2, seed=7))
    changed = {
        item["id"] for item in project.build() if not np.array_equal(item["wave"], before[item["id"]][1])
    }
    assert changed == {name for name, (used, _) in before.items() if used == "n1"} != set()


def test_noise_is_any_source_and_copies_follow_speeds(project):
    with_pools(project.add(2), reverb=None, snr=10, copies=1)
    with tarfile.open(project.folder / "noises.tar.gz", "w:gz") as archive:
        archive.add(project.folder / "noises", "noises")
    (project.folder / "kaldi").mkdir()
    shutil.move(project.folder / "noises/n1.wav", project.folder / "kaldi/n.wav")
    (project.folder / "kaldi/wav.scp").write_text(f"piped cat {project.folder}/kaldi/n.wav |\n")
    source = project.config["sources"]["train"] | {"speeds": [0.9, 1]}
    project.config["sources"]["train"] = source
    for entry, name in [
        ({"path": "noises.tar.gz", "min_duration": 1, "max_duration": 3}, "n1"),
        ({"path": "kaldi", "allow_commands": True}, "piped"),
    ]:
        source["augment"]["noise"] = entry
        store = project.build()
        for original in ("u0", "u1-0.9"):
            copy = store[f"{original}-aug1"]
            assert copy["augment_noise"].endswith(name)
            assert snr_of(copy["wave"], store[original]["wave"]) == pytest.approx(10, abs=1e-3)
    source["augment"]["noise"] = "kaldi"
    with pytest.raises(FeatshardError, match=r"(?s)`augment.noise`.*allow_commands"):
        project.build()


def test_a_source_from_another_gets_the_same_copies_even_once_the_audio_is_gone(project, made):
    sources = with_pools(project.add(6)).config["sources"]
    sources["noisy"] = {"from": "train", "augment": sources["train"].pop("augment")}
    project.build()
    (project.folder / "results/train").rename(project.folder / "kept")
    noisy = {item["id"]: item["wave"] for item in featshard.open(project.folder / "results/noisy")}
    shutil.rmtree(project.folder / "audio")
    project.config["output"] = "again"
    project.config["sources"] = {"train": {"path": "kept", "augment": sources["noisy"]["augment"]}}
    again = project.build()
    assert list(noisy) == [item["id"] for item in made.open()]
    for item in made.open():
        assert_array_equal(noisy[item["id"]], item["wave"])
        assert_array_equal(again[item["id"]]["wave"], item["wave"])


def test_each_channel_may_have_its_own_response(project):
    write(project.folder / "stereo.wav", clean := np.stack([noise(1, 1), noise(1, 2)], 1))
    write(project.folder / "pair/r.wav", np.eye(9, dtype=np.float32)[:, [3, 5]] / 2)
    project.rows = [{"id": "a", "audio": "stereo.wav"}]
    with_pools(project, noise=None, reverb={"path": "pair", "channel": "all"})
    with pytest.raises(FeatshardError, match="keeps 2 channels apart, and the source has 1 channel"):
        project.build()
    project.config["sources"]["train"]["channel"] = "all"
    heard = project.build()["a-aug1"]["wave"]
    assert_allclose(heard[:, 0], clean[:, 0], atol=1e-4)
    assert_allclose(heard[2:, 1], clean[:-2, 1], atol=1e-4)
    project.config["sources"]["train"]["augment"] = {"noise": "noises", "snr": 6}
    assert snr_of(project.build()["a-aug1"]["wave"], clean) == pytest.approx(6, abs=1e-3)


def test_a_broken_noise_is_named_and_spares_the_originals(project):
    with_pools(project.add(2), reverb=None, noise="broken", copies=1)
    (project.folder / "broken").mkdir()
    (project.folder / "broken/n.wav").write_bytes(b"no audio")
    project.config |= {"on_error": "skip", "max_skipped": 1}
    assert [item["id"] for item in project.build()] == ["u0", "u1"]
    skipped = json.loads((project.store_path / "validation.json").read_text())["skipped"]
    assert f"its noise 'n' ({project.folder}/broken/n.wav)" in skipped[0]["cause"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs `noise`, `reverb` or both"),
        ({"reverb": "r", "snr": 3}, "`snr` goes with `noise`"),
        ({"noise": "n", "snr": [20, 5]}, "a rising range"),
        ({"noise": "n", "snr": float("nan")}, "a rising range"),
        ({"noise": "n", "copies": 0}, "augment.copies"),
        ({"noise": "n", "rir": "r"}, "unknown key `sources.a.augment.rir`"),
        ({"noise": {"path": "n", "limt": 1}}, "Did you mean 'limit'"),
        ({"noise": {"from": "b"}}, "takes no `from`"),
    ],
)
def test_bad_settings_are_named(keys, message):
    with pytest.raises(FeatshardError, match=message):
        config.parse({"sources": {"a": {"path": "a", "augment": keys}}, "features": {"f": "fbank"}})
