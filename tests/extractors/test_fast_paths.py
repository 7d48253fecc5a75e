"""Each fast path gives what the plain one gives."""

import io
import os
import shutil
import subprocess
import tarfile
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, ROOT, flip_bit, loaded, relative_error, speech, wait_until
from hypothesis import given
from hypothesis import strategies as st

from featshard import FeatshardError, audio
from featshard.extractors.neural.ops.cpu import Cpu
from featshard.extractors.neural.ops.parts import Convolution
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing
from featshard.extractors.spectral import mel_kernel
from featshard.format.encodings import Npy, all_finite
from featshard.format.tar import header
from featshard.items import Item, Origin


@pytest.mark.skipif(not shutil.which("cc"), reason="the mel kernel is built only where there is a C compiler")
@given(
    window=st.integers(5, 4096),
    hop_share=st.floats(0.05, 1),
    frames=st.integers(0, 20),
    bins=st.integers(4, 130),
    options=st.fixed_dictionaries(
        {
            "remove_dc_offset": st.booleans(),
            "snip_edges": st.booleans(),
            "window_type": st.sampled_from(["povey", "hamming"]),
        }
    ),
)
def test_the_mel_kernel_equals_numpy(window, hop_share, frames, bins, options):
    hop = max(1, int(window * hop_share))
    fbank = loaded(extractor="fbank", win_length=window, hop_length=hop, bins=bins, **options).extractor
    wave = np.random.default_rng(window).normal(0.01, 0.1, window + frames * hop).astype(np.float32)
    assert fbank.kernel is not None
    (compiled,) = fbank([wave])
    fbank.kernel = None
    assert relative_error(compiled, fbank([wave])[0]) < 1e-4


def test_without_the_kernel_numpy_takes_over_and_says_so(monkeypatch, tmp_path, caplog):
    expected = loaded(extractor="fbank").extractor([speech(1)])[0]
    monkeypatch.setattr(mel_kernel, "LIBRARY", tmp_path / "absent.so")
    fbank = loaded(extractor="fbank").extractor
    assert fbank.kernel is None
    assert caplog.text.count("mel kernel was not built") == 1
    assert relative_error(fbank([speech(1)])[0], expected) < 1e-5


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("source", sorted(ROOT.glob("src/**/*.c")), ids=lambda path: path.name)
def test_the_c_kernels_use_nothing_that_gcc_8_lacks(source):
    """It is the compiler of RHEL 8. With CC set to a real one, this test builds with that."""
    newer = ["__builtin_convertvector", "__builtin_shufflevector", "_Float16", "_mm_loadu_si32"]
    poison = f"#pragma GCC poison {' '.join(newer)}\n"
    lines = source.read_text().splitlines(keepends=True)
    lines.insert(1 + max(number for number, line in enumerate(lines) if line.startswith("#include")), poison)
    command = [os.environ.get("CC", "cc"), "-std=gnu17", "-Werror", "-fsyntax-only", "-x", "c", "-"]
    built = subprocess.run(command, input="".join(lines), capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.parametrize("form", [Cpu, Plain])
@given(steps=st.integers(5, 40), taps=st.integers(1, 5), stride=st.integers(1, 3))
def test_convolutions_as_products_equal_torchs(form, steps, taps, stride):
    torch.manual_seed(steps)
    weight, bias, x = torch.randn(7, 5, taps), torch.randn(7), torch.randn(steps, 5)
    found = form(x.device, x.dtype).convolve(x, Convolution(weight, bias, stride))
    torch.testing.assert_close(found, torch.conv1d(x.T, weight, bias, stride).T)


@pytest.mark.parametrize("form", [Cpu, Plain])
@given(taps=st.integers(1, 17), lengths=st.lists(st.integers(1, 60), min_size=1, max_size=4))
def test_a_long_convolution_equals_torchs_on_each_item_alone(form, taps, lengths):
    torch.manual_seed(taps)
    weight, bias, x = torch.randn(6, 3, taps) / 4, torch.randn(6), torch.randn(sum(lengths), 6)
    alone = [
        torch.conv1d(item.T, weight, bias, 1, taps // 2, 1, 2).T[: len(item)] for item in x.split(lengths)
    ]
    conv, packing = Convolution(weight, bias, 1, 2, taps // 2), Packing(lengths, x.device)
    torch.testing.assert_close(form(x.device, x.dtype).convolve_items(x, conv, packing), torch.cat(alone))


@given(st.lists(st.sampled_from([1, 2, 3, 9, 70]), min_size=1, max_size=12))
def test_attention_in_groups_pads_at_most_twofold_and_equals_each_item_alone(lengths):
    torch.manual_seed(0)
    qkv, x = torch.randn(sum(lengths), 24), torch.randn(sum(lengths), 8)
    packing = Packing(lengths, x.device)
    assert sum(len(group) * group.counts.max() for _, group in packing.groups) <= 2 * sum(lengths)
    grouped, alone = (form(x.device, x.dtype).attend(qkv, x, 2, packing, None) for form in (Plain, Cpu))
    torch.testing.assert_close(grouped, alone)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(width=32), max_size=40))
def test_the_quick_test_for_finite_values_equals_numpys(values):
    array = np.array(values, np.float32)
    assert all_finite(array) == np.isfinite(array).all()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system cannot be asked to read ahead")
def test_small_files_are_prefetched_once_and_all_else_is_passed_over(tmp_path, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, start, size, advice: advised.append(size))
    monkeypatch.setattr(os, "preadv", Mock(side_effect=BlockingIOError))  # none is in the page cache
    for name, size in (("first", 10), ("long", 9 << 20), ("command", 20), ("last", 30)):
        (tmp_path / name).write_bytes(bytes(size))
    os.mkfifo(tmp_path / "pipe")
    items = [Item(name, name) for name in ("first", "first", "long", "pipe", "missing", "last")]
    items.insert(1, Item("command", "command", origin=Origin(command_files=())))
    with audio.prefetching(items, str(tmp_path)):
        wait_until(lambda: 30 in advised)
    assert advised == [10, 30]


def test_a_flac_file_with_a_flipped_bit_is_right_or_refused(tmp_path):
    path, wave = tmp_path / "a.flac", np.stack([speech(1.5, 1), speech(1.5, 2)], axis=1)
    soundfile.write(path, wave, RATE)
    item, refused = Item("a", str(path), channel=1), 0
    np.testing.assert_array_equal(audio.load(item, "").samples, wave[:, 1])
    for offset in np.random.default_rng(0).integers(42, path.stat().st_size, 300).tolist():
        flip_bit(path, offset)
        try:
            np.testing.assert_array_equal(audio.load(item, "").samples, wave[:, 1])
        except FeatshardError:
            refused += 1
        flip_bit(path, offset)
    assert refused > 250


@given(
    st.text(st.characters(min_codepoint=32, max_codepoint=130), min_size=1, max_size=120),
    st.integers(0, 2**34),
)
def test_tar_headers_are_tarfiles(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    assert header(name, size) == info.tobuf(tarfile.PAX_FORMAT)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (123456, 2, 1)])
def test_numpy_reads_our_npy_members(shape):
    array = np.random.default_rng(0).random(shape).astype(np.float16)
    np.testing.assert_array_equal(np.load(io.BytesIO(b"".join(Npy().encode(array)))), array, strict=True)


@pytest.mark.cuda
def test_a_store_made_on_a_gpu_equals_one_made_on_cpu(project, tiny):
    states = {"extractor": "ssl", "model": tiny("wavlm"), "batch_seconds": 2}
    project.add(40).config["features"] = {name: states | {"device": name} for name in ("cpu", "cuda")}
    for item in project.build():
        assert relative_error(item["cuda"], item["cpu"]) < 1e-3


def test_a_model_is_loaded_and_run_in_one_thread_for_all_shards(project, tiny, monkeypatch):
    from featshard.extractors.neural.ssl import Ssl

    threads = set()
    for name in ("load", "start"):
        method = getattr(Ssl, name)
        monkeypatch.setattr(Ssl, name, lambda *a, m=method: threads.add(threading.current_thread()) or m(*a))
    project.add(9).config["features"] = {"states": {"extractor": "ssl", "model": tiny("wavlm")}}
    project.config["shards_per_job"] = 3
    project.build()
    assert len(threads) == 1
