"""The FLAC kernel gives libsndfile's samples, or leaves the file to it."""

import io
import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from helpers import speech

from featshard.audio import flac_kernel


@pytest.fixture(autouse=True)
def kernel():
    if not flac_kernel.LIBRARY.exists() and not shutil.which(os.environ.get("CC", "cc")):
        pytest.skip("there is no C compiler to build the kernel")
    assert flac_kernel.stream_of(encoded(speech(0.1))), "the kernel was not built; install featshard again"


def decoded(data):
    stream = flac_kernel.stream_of(data[:64])
    return stream and flac_kernel.decode(io.BytesIO(data), stream)


def signal(random, channels):
    """Stretches that lead an encoder to each kind of subframe, and to each way of pairing channels."""
    size = int(random.choice([1, 15, 200, 4096, 4097, 12_000]))
    kinds = [
        lambda: speech(1, int(random.integers(99)))[:size] * 32768,
        lambda: random.integers(-32768, 32768, size),
        lambda: np.full(size, random.integers(-32768, 32768)),
        lambda: np.rint(speech(1)[:size] * 128) * 256,
        lambda: 32767 * np.sin(np.arange(size) * random.uniform(0, 3)),
        lambda: np.where(random.random(size) < 0.003, -32768, 0),
        lambda: np.arange(size) * 2.0,
    ]
    stretches = []
    for _ in range(random.integers(1, 5)):
        first = random.choice(kinds)()
        related = [first, -first, first + random.normal(0, 9, size), first / 2, random.choice(kinds)()]
        columns = [first, *(related[random.integers(5)] for _ in range(channels - 1))]
        stretches.append(np.stack(columns[:: random.choice([1, -1])], axis=1))
    return np.concatenate(stretches).clip(-32768, 32767).astype(np.int16)


def encoded(samples, rate=16_000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, "PCM_16", format="FLAC", **options)
    return file.getvalue()


def test_it_restores_what_libflac_wrote():
    random = np.random.default_rng(0)
    for _ in range(150):
        samples = signal(random, random.choice([1, 1, 2, 2, 3, 8]))
        rate = int(random.choice([16_000, 44_100, 11_025, 12_000, 50_010]))
        data = encoded(samples, rate, compression_level=random.random())
        np.testing.assert_array_equal(decoded(data), samples / 32768)
        assert flac_kernel.stream_of(data).rate == rate


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
@pytest.mark.parametrize(
    "options",
    [
        "-compression_level 12",
        "-frame_size 192 -lpc_type fixed -ch_mode left_side",
        "-frame_size 1000 -ch_mode right_side -lpc_coeff_precision 15",
        "-frame_size 65535 -ch_mode mid_side -min_prediction_order 31 -max_prediction_order 32",
    ],
)
def test_it_restores_what_ffmpeg_wrote(tmp_path, options):
    wave = speech(6)
    soundfile.write(tmp_path / "a.wav", np.stack([wave, np.roll(wave, 3) / 2], axis=1), 16_000)
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", "a.wav", *options.split(), "a.flac"], cwd=tmp_path, check=True
    )
    expected = soundfile.read(tmp_path / "a.wav", dtype="float32")[0]
    np.testing.assert_array_equal(decoded((tmp_path / "a.flac").read_bytes()), expected)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_damaged_file_never_gives_other_samples(channels):
    random, samples = np.random.default_rng(1), np.stack([speech(0.7, n) for n in range(channels)], axis=1)
    sound = encoded(samples)
    first = sound.index(b"\xff\xf8", 42)
    for _ in range(1500):
        data, at = bytearray(sound), int(random.integers(first, len(sound)))
        match random.integers(3):
            case 0:
                data[at] ^= 1 << int(random.integers(8))
            case 1:
                del data[at : at + int(random.choice([1, 50, 10**6]))]
            case 2:
                data[at : at + 2] = bytes(255 - byte for byte in data[at : at + 2])
        assert decoded(bytes(data)) is None


def test_other_depths_are_left_to_libsndfile():
    soundfile.write(file := io.BytesIO(), speech(0.1), 16_000, "PCM_24", format="FLAC")
    assert decoded(file.getvalue()) is None
