"""Audio formats, and the faults that users of other tools ran into."""

import shutil
import struct
import subprocess

import numpy as np
import pytest
import soundfile
import yaml
from helpers import RATE, relative_error, speech
from numpy.testing import assert_allclose, assert_array_equal

from featshard import audio
from featshard.audio import ffmpeg, long
from featshard.errors import ItemError
from featshard.items import Item, Origin

X = speech(7.1)


def load(path, **fields):
    return audio.load(Item("x", str(path), **fields), "")


def saved(path, samples=X, rate=RATE, **options):
    soundfile.write(path, samples, rate, **options)
    return path


def encoded(folder, name, *options):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg command")
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", saved(folder / "x.wav"), *options, folder / name], check=True
    )
    return folder / name


def build(project, *paths, **source):
    project.rows = [{"id": path.name, "audio": str(path)} for path in paths]
    project.config["sources"]["train"] = {"path": "train.jsonl", **source}
    return project.build()


@pytest.mark.parametrize(
    ("kind", "subtype", "error"),
    [
        ("WAV", "PCM_U8", 2**-7),
        ("WAV", "PCM_16", 0),
        ("WAV", "PCM_24", 0),
        ("WAV", "PCM_32", 0),
        ("WAV", "FLOAT", 0),
        ("WAV", "DOUBLE", 0),
        ("WAV", "ULAW", 0.03),
        ("WAV", "ALAW", 0.03),
        ("WAVEX", "PCM_24", 0),
        ("RF64", "PCM_16", 0),
        ("FLAC", "PCM_16", 0),
        ("FLAC", "PCM_24", 0),
        ("AIFF", "PCM_16", 0),
        ("NIST", "PCM_16", 0),
        ("NIST", "ULAW", 0.03),
    ],
)
def test_formats_are_found_by_content(tmp_path, kind, subtype, error):
    path = saved(tmp_path / "misnamed.mp3", rate=22_050, format=kind, subtype=subtype)
    sound = load(path)
    assert sound.rate == 22_050
    assert_allclose(sound.samples, X, atol=error, rtol=0)
    assert_array_equal(load(path, start=2, duration=1).samples, sound.samples[44_100:66_150])


@pytest.mark.parametrize("name", ["v.mp3", "v.ogg", "v.opus", "v.m4a"])
def test_lossy_formats_keep_length_and_place(tmp_path, name):
    path = encoded(tmp_path, name, "-b:a", "64k").rename(tmp_path / "misnamed.wav")
    whole = load(path)
    assert whole.duration == pytest.approx(7.1, abs=0.065 if name == "v.m4a" else 1e-3)
    assert audio.measure(Item("x", str(path)), "") == whole.duration
    segment = load(path, start=3, duration=2)
    assert_array_equal(segment.samples, whole.samples[3 * whole.rate : 5 * whole.rate])
    assert relative_error(segment.at(RATE), X[48_000:80_000]) < 0.15


def test_an_mp3_with_no_length_header_is_decoded_whole(tmp_path):
    found = load(encoded(tmp_path, "v.mp3", "-q:a", "4", "-write_xing", "0")).samples
    delay = 1105  # the encoder's and the decoder's, which only that header states
    assert relative_error(found[delay : delay + len(X)], X) < 0.15


def test_an_mp3_shorter_than_its_header_gets_a_warning(tmp_path):
    path = encoded(tmp_path, "v.mp3")
    assert load(path).warnings == []
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "its header says 7." in load(path).warnings[0]


def test_mp3_files_that_were_joined_or_have_junk_at_the_end(tmp_path):
    path = encoded(tmp_path, "v.mp3")
    data, clean = path.read_bytes(), load(path).samples
    path.write_bytes(data + b"LYRICSBEGIN" + bytes(500))
    assert_array_equal(load(path).samples[: len(clean)], clean)
    path.write_bytes(data * 2)
    assert load(path).duration == pytest.approx(14.2, abs=0.25)


def test_m4a_has_one_duration_for_all_features(project):
    project.config["features"]["audio"] = "audio"
    item = build(project, encoded(project.folder, "v.m4a"))[0]
    assert len(item["audio"]) == round(item["duration"] * RATE) >= len(X)
    assert len(item["fbank"]) == int(item["duration"] * 100 + 0.5)


def test_float_wav_gives_the_same_features(project):
    store = build(project, saved(project.folder / "f.wav", subtype="FLOAT"), saved(project.folder / "x.flac"))
    assert_array_equal(store[0]["fbank"], store[1]["fbank"])


def shortened(samples, coding: str) -> bytes:
    """Write SPHERE with a shorten stream of the simplest kind: version 1, no prediction."""

    def rice(value, bits):
        return "0" * (value >> bits) + "1" + (format(value % (1 << bits), f"0{bits}b") if bits else "")

    def number(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    stream = "".join(map(number, (5, 1, 256, 0, 0, 0)))  # 16 bits, mono, block size, no extras
    for block in samples.reshape(-1, 256).tolist():
        stream += rice(0, 2) + rice(12, 3) + "".join(rice(2 * v if v >= 0 else -2 * v - 1, 13) for v in block)
    stream += rice(4, 2)
    stream += "0" * (-len(stream) % 32)
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\nsample_rate -i 16000\n"
        f"sample_n_bytes -i 2\nsample_byte_format -s2 01\nsample_coding -s{len(coding)} {coding}\nend_head\n"
    )
    return header.encode().ljust(1024) + b"ajkg\1" + int(stream, 2).to_bytes(len(stream) // 8, "big")


def test_shorten_is_decoded_or_refused_with_the_remedy(tmp_path):
    samples, path = (X[:10_240] * 32768).astype(int), tmp_path / "a.sph"
    whole = shortened(samples, "pcm,embedded-shorten-v2.00")
    path.write_bytes(whole)
    assert_array_equal(load(path).samples, X[:10_240])
    for data in (shortened(samples, "ulaw,embedded-shorten-v2.00"), whole[:9000]):
        path.write_bytes(data)
        with pytest.raises(ItemError, match=r"shorten.*sph2pipe"):
            load(path)


@pytest.mark.parametrize("change", ["rate", "speed", "mix"])
def test_overshoot_is_clipped_and_counted(project, change):
    path = saved(project.folder / "loud.wav", (X * 20).clip(-1, 32767 / 32768))
    rate = 24_000 if change == "rate" else RATE
    project.config["features"] = {"audio": {"extractor": "audio", "sample_rate": rate}}
    if change == "mix":
        project.rows = [{"id": "m", "sources": [{"audio": str(path)}] * 2}]
        store, exact = project.build(), 2 * load(path).samples
    else:
        speed = 0.9 if change == "speed" else 1.0
        store, exact = build(project, path, speeds=[speed]), load(path, speed=speed).at(rate)
    assert_allclose(store[0]["audio"], exact.clip(-1, 1), atol=2**-15)
    steps = np.rint(exact * 32768)
    count = np.count_nonzero((steps > 32767) | (steps < -32768))
    assert f"{count:,} samples passed full scale" in (project.store_path / "validation.json").read_text()


def test_cancelling_channels_are_named(project):
    path = saved(project.folder / "anti.wav", np.stack([X, -X], axis=1), subtype="FLOAT")
    build(project, path)
    validation = (project.store_path / "validation.json").read_text()
    assert "anti.wav" in validation and "set `channel`" in validation
    assert_array_equal(load(path, channel=1).samples, -X)
    with pytest.raises(ItemError, match="`channel` is 2, but the audio has 2"):
        load(path, channel=2)


def test_the_resampler_is_recorded_and_decides_a_rerun(project, monkeypatch):
    assert len(build(project, saved(project.folder / "8k.wav", X[:8000], 8000))[0]["fbank"]) == 100
    described = yaml.safe_load((project.store_path / "dataset.yaml").read_text())
    assert described["features"]["fbank"]["resampler"] == "soxr-hq"
    monkeypatch.setattr(audio, "RESAMPLER", "another")
    assert project.plan() == {"fbank/0": "extract"}


@pytest.mark.parametrize("length", [0, 1000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_with_a_wrong_length_is_read_whole(tmp_path, length):
    data = bytearray(saved(tmp_path / "a.wav", subtype="PCM_24").read_bytes())
    struct.pack_into("<I", data, 4, min(length + 36, 0xFFFFFFFF))
    struct.pack_into("<I", data, data.index(b"data") + 4, length)
    (tmp_path / "a.wav").write_bytes(data)
    sound = load(tmp_path / "a.wav")
    assert sound.bits == 24
    assert_array_equal(sound.samples, X)
    assert_array_equal(load(tmp_path / "a.wav", start=7).samples, X[112_000:])


def test_a_chunk_after_the_samples_is_no_audio(tmp_path):
    path = saved(tmp_path / "a.wav")
    path.write_bytes(path.read_bytes() + b"LIST" + struct.pack("<I", 4000) + bytes(4000))
    assert_array_equal(load(path).samples, X)


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "AIFF", "FLAC", "NIST", "OGG"])
def test_a_truncated_file_is_an_error(tmp_path, kind):
    path = saved(tmp_path / "a", format=kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ItemError, match="truncated"):
        load(path)


@pytest.mark.parametrize(
    "content", [b"", b"<html>Not found</html>", b"RIFF\0\0\0\0WAVE", b"#EXTM3U\nother.mp3\n"]
)
def test_other_content_is_an_error(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(ItemError, match=r"empty|corrupt"):
        load(tmp_path / "a.wav")
    assert audio.estimate_duration(Item("x", "a.wav"), str(tmp_path)) is None


def test_the_end_is_trimmed_only_a_little(tmp_path):
    path = saved(tmp_path / "a.flac")
    assert load(path, start=7, duration=0.11).duration == 0.1
    with pytest.raises(ItemError, match=r"reaches to 7\.500 s, but the audio ends at 7\.100 s"):
        load(path, start=7, duration=0.5)
    with pytest.raises(ItemError, match="longer than 6 hours"):
        load(saved(tmp_path / "slow.wav", rate=1))


def test_a_long_mp3_is_decoded_once_and_outside_memory(project, monkeypatch):
    path = saved(project.folder / "a.mp3")
    whole, calls, decode = load(path).samples, [], ffmpeg.decode
    monkeypatch.setattr(long, "LONG", 40_000)
    monkeypatch.setattr(ffmpeg, "decode", lambda file: calls.append(decode(file)) or calls[-1])
    pieces = [load(path, start=n * 0.005, duration=0.005).samples for n in range(1000)]
    assert_array_equal(np.concatenate(pieces), whole[:80_000])
    assert [type(call[0]) for call in calls] == [long.SampleBuffer]


def test_samples_of_an_opus_file_count_at_its_own_rate(tmp_path):
    path = saved(tmp_path / "a.opus", format="OGG", subtype="OPUS")
    found = load(path, origin=Origin(samples=(16_000, 48_000))).at(RATE)
    assert relative_error(found, soundfile.read(path, start=16_000, stop=48_000)[0]) < 0.3


@pytest.mark.parametrize(
    "name", ["stereo.sph", "stereo.wav", "rir/real_8ch.wav", "common_voice_en_651325.mp3"]
)
def test_public_audio(shared_data, name):
    path = shared_data / "formats/test/fixtures" / name
    expected = soundfile.read(path, always_2d=True)[0].mean(axis=1)
    assert_allclose(load(path).samples, expected, atol=1e-5)


def flac_of(values, bits, block=256):
    """Encode verbatim frames, as libsndfile and FFmpeg write no such depths."""

    def crc(data, polynomial, width):
        value = 0
        for bit in "".join(f"{byte:08b}" for byte in data):
            value = (value << 1) % 2**width ^ polynomial * (value >> width - 1 ^ int(bit))
        return value.to_bytes(width // 8)

    info = (RATE << 44 | (bits - 1) << 36 | len(values)).to_bytes(8)
    data = b"fLaC\x80\0\0\x22" + block.to_bytes(2) * 2 + bytes(6) + info + bytes(16)
    for number, frame in enumerate(values.reshape(-1, block).tolist()):
        head = bytes([0xFF, 0xF8, 0x80, 0, number])
        samples = int("".join(f"{value % 2**bits:0{bits}b}" for value in frame), 2)
        body = head + crc(head, 0x07, 8) + b"\2" + samples.to_bytes(block * bits // 8)
        data += body + crc(body, 0x8005, 16)
    return data


@pytest.mark.parametrize("bits", [12, 16, 18, 20, 32])
def test_flac_of_any_depth_is_exact_and_its_damage_is_found(tmp_path, bits):
    values = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 4096)
    wave, data = (values / 2 ** (bits - 1)).astype(np.float32), flac_of(values, bits)
    (path := tmp_path / "a.flac").write_bytes(data)
    assert_array_equal(load(path).samples, wave)
    assert_array_equal(load(path, start=0.1, duration=0.05).samples, wave[1600:2400])
    assert audio.estimate_duration(Item("x", str(path)), "") == len(wave) / RATE
    frame = (len(data) - 42) // 16
    for damaged in (data[:-frame], data[:-9], data[:3000] + bytes([data[3000] ^ 1]) + data[3001:]):
        path.write_bytes(damaged)
        with pytest.raises(ItemError, match="truncated"):
            load(path)


def test_other_codecs_that_libsndfile_lacks(tmp_path):
    assert_array_equal(load(encoded(tmp_path, "a.caf", "-c:a", "alac", "-sample_fmt", "s32p")).samples, X)
    with pytest.raises(ItemError, match="integers of 64 bits"):
        load(encoded(tmp_path, "a.wav", "-c:a", "pcm_s64le"))
