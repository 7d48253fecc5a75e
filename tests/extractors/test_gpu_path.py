"""The code that a GPU runs. Without one, kernels are interpreted or compiled, and batches lack values."""

import collections
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import references
import torch
import transformers as tf
from helpers import ROOT, loaded, relative_error, speech
from packaging.version import Version
from tiny_models import CODECS, SPEECH, TEXT
from torch.utils._python_dispatch import TorchDispatchMode

from featshard.extractors.base import Example
from featshard.extractors.neural import (
    backends,
    runtime,
    selection,
    speech_models,
    spot_check,
    verdicts,
    weights,
)
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.ops import kernel_cache

triton = pytest.importorskip("triton")

import kernel_checks  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

from featshard.extractors.neural.ops import kernels  # noqa: E402
from featshard.extractors.neural.ops.fused import Fused  # noqa: E402

META = torch.device("meta")  # its tensors have no values, so all that would wait for some raises an error
SHARED_BYTES = 99 * 1024  # for a block, on consumer cards from Ampere on


def test_kernels_give_the_plain_values_under_the_interpreter(tiny):
    models = [tiny(name) for name in ("wav2vec2", "wavlm-large", "w2v-bert")]
    checked = subprocess.run(
        [sys.executable, ROOT / "tests/kernel_checks.py", *models],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    if "only 0-dimensional arrays can be converted" in checked.stderr and Version(
        triton.__version__
    ) < Version("3.8"):
        pytest.skip(f"the interpreter of Triton {triton.__version__} does not run under this NumPy")
    assert checked.stdout == "all agree\n", checked.stderr


def _specialised(parameter, value):
    """Return what Triton compiles into a kernel of an argument."""
    if torch.is_tensor(value):
        return value.dtype, value.storage_offset() * value.itemsize % 16
    assert type(value) in (int, float, bool, str)
    if parameter.is_constexpr:
        return value
    return () if parameter.do_not_specialize else (value == 1, value % 16 == 0)


class Launches(TorchDispatchMode):
    """Counts the work that would be queued on a device, and keeps each form of a Triton kernel."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts, self.forms = collections.Counter(), {}
        monkeypatch.setattr(
            JITFunction, "run", lambda *given, grid, warmup, **options: self._note(*given, **options)
        )

    def _note(self, kernel, *arguments, **options):
        self.counts["triton"] += 1
        form = [_specialised(*pair) for pair in zip(kernel.params, arguments, strict=True)]
        assert all(value.is_contiguous() and value.is_meta for value in arguments if torch.is_tensor(value))
        self.forms[kernel.__name__, *form] = kernel, arguments, options

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = [
            value for value in torch.utils._pytree.tree_leaves((arguments, options)) if torch.is_tensor(value)
        ]
        if function is not torch.ops.aten._to_copy.default:
            assert len({value.device for value in given if value.ndim}) <= 1, f"{function} mixes devices"
        made = result[0] if isinstance(result, tuple | list) else result
        is_view = (
            any(torch._C._is_alias_of(made, value) for value in given) and not function._schema.is_mutable
        )
        if torch.is_tensor(made) and made.is_meta and not is_view and "empty" not in function.__name__:
            self.counts["copy" if given and not given[0].is_meta else "torch"] += 1
        return result


def on_shapes_alone(selector):
    with runtime.computing(META):
        model = selector._network.load(Fused(META, torch.float16), selector._layers)
        model(selector._network.test_batch())
    return selection.Loaded(model, backends.Backend("triton", "float16"))


# Of three layers. Each launch costs the host some 10 µs, whatever the batch holds.
MOST_LAUNCHES = {
    "wav2vec2": 115,
    "wavlm-large": 90,
    "w2v-bert": 140,
    "whisper": 75,
    "bert": 45,
    "encodec": 180,
    "dac": 300,
    "mimi": 260,
    "fbank": 40,
}


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_batch_never_waits_for_the_device_and_its_launches_do_not_grow(name, tiny, monkeypatch):
    launches, kind = Launches(monkeypatch), "codec" if name in CODECS else "text" if name in TEXT else "ssl"
    monkeypatch.setattr(selection.Selector, "load", on_shapes_alone)
    monkeypatch.setattr(spot_check, "is_due", lambda *_: False)
    settings = {"extractor": name} if name == "fbank" else {"extractor": kind, "model": tiny(name)}
    extractor = loaded("meta", **settings).extractor
    at_load, counts = set(launches.forms), []
    for items in (3, 3, 29):  # the first batch may still arrange weights
        sizes = np.linspace(3, 20, items, dtype=int)
        inputs = [[5] * size if name in TEXT else np.zeros(size * 331, np.float32) for size in sizes]
        launches.counts.clear()
        with launches:
            extractor.start(inputs)
        counts.append(dict(launches.counts))
    assert counts[1] == counts[2]
    assert sum(counts[2].values()) <= MOST_LAUNCHES[name]
    assert set(launches.forms) == at_load, "a kernel would be compiled after loading, and never kept"


_LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096, "num_hidden_layers": 1}
FULL_WIDTH = {
    "wav2vec2-base": lambda: tf.Wav2Vec2Config(num_hidden_layers=1),
    "wavlm-large": lambda: tf.WavLMConfig(**_LARGE, feat_extract_norm="layer", do_stable_layer_norm=True),
    "w2v-bert": lambda: tf.Wav2Vec2BertConfig(**_LARGE),
    "whisper": lambda: tf.WhisperConfig(encoder_layers=1, decoder_layers=1),
}


def forms_at_full_width(folder, dtype, capability):
    """Return each form of a kernel that the real architectures launch."""
    with pytest.MonkeyPatch.context() as monkeypatch, runtime.computing(META):
        launches, ops = Launches(monkeypatch), Fused(META, dtype)
        ops.on_hopper = capability == 90
        ops.snake(torch.empty(99, 64, dtype=dtype, device=META), torch.empty(64, device=META))
        (folder / "model.safetensors").touch()
        for name, make in FULL_WIDTH.items():
            (config := make()).save_pretrained(folder)
            with META:
                tensors = tf.AutoModel.from_config(config).state_dict()
            monkeypatch.setattr(weights, "tensors_in", lambda _, t=tensors: {n: t[n].clone for n in t})
            family = speech_models.family_of(Checkpoint(folder), name, True, None)
            family.load(ops, family.all_layers())(family.test_batch())
    return launches.forms


class Card:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda _: 0


def compiled(form, capability):
    kernel, arguments, options = form
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(triton.runtime.jit, "driver", type("Drivers", (), {"active": Card(capability)}))
        return kernel.run(*arguments, grid=(1,), warmup=True, **options)


def stack_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_for_ampere_and_hopper(capability, tmp_path):
    """By default, one form of each kernel and bias. FEATSHARD_TEST_ALL_KERNELS=1 takes all, in both types."""
    every = os.environ.get("FEATSHARD_TEST_ALL_KERNELS")
    forms = forms_at_full_width(tmp_path, torch.float16, capability)
    if every:
        forms |= forms_at_full_width(tmp_path, torch.bfloat16, capability)
    else:
        forms = {(key[0], key[0] == "attend" and key[12]): forms[key] for key in reversed(forms)}
    names = {
        name for name, value in vars(kernels).items() if isinstance(value, JITFunction) and name[0] != "_"
    }
    assert {key[0] for key in forms} == names
    with kernel_cache.kept_in(tmp_path):
        for key, form in forms.items():
            kernel = compiled(form, capability)
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= (SHARED_BYTES if capability == 80 else 227 * 1024), key
            if key[0] in ("convolve", "attend"):
                assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in kernel.asm["ptx"], key
                assert "cp.async.cg" in kernel.asm["ptx"], f"{key} does not load 16 bytes at a time"
            if Version(triton.__version__) >= Version("3.8") and key[0] != "snake":  # the sine has a stack
                assert stack_bytes(kernel, tmp_path) == 0, f"{key} spills registers"
                assert "gated" not in key or "cp.async.ca" not in kernel.asm["ptx"], (
                    "a narrow load of the bias"
                )


def test_kernels_are_compiled_once_and_kept_in_one_file(tmp_path, monkeypatch):
    x = torch.empty(9, 40, dtype=torch.float16, device=META)
    (output := tmp_path / "output").mkdir()
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it can be removed
    monkeypatch.delenv("TRITON_CACHE_DIR")

    def in_a_new_job(folder):
        """Return whether the compiler ran."""
        kernel = triton.jit(kernels.snake.fn)
        before = calls.total()
        with kernel_cache.kept_in(folder):
            assert compiled((kernel, (x, x.float(), x, 9, 40, 64, 32), {}), 90).asm["cubin"]
        return calls.total() > before

    calls, backend = collections.Counter(), triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    stages = type(backend).add_stages
    monkeypatch.setattr(type(backend), "add_stages", lambda *given: calls.update("1") or stages(*given))
    assert in_a_new_job(output) and not in_a_new_job(output)
    assert not in_a_new_job(shutil.move(output, tmp_path / "moved"))
    (tmp_path / "moved" / verdicts.KERNELS).write_bytes(b"damaged")
    assert in_a_new_job(tmp_path / "moved") and not in_a_new_job(tmp_path / "moved")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [verdicts.KERNELS]


def test_tritons_library_is_not_hashed_in_each_job(tmp_path, monkeypatch):
    cache = triton.runtime.cache
    if not hasattr(cache, "triton_key"):
        pytest.skip(f"Triton {triton.__version__} makes its keys elsewhere")
    monkeypatch.setattr(cache, "triton_key", lambda: pytest.fail("it read 500 MB"))
    x = torch.empty(9, 40, dtype=torch.float16, device=META)
    with kernel_cache.kept_in(tmp_path):
        assert compiled((triton.jit(kernels.snake.fn), (x, x.float(), x, 9, 40, 64, 32), {}), 80).asm["cubin"]


def test_kernels_are_unpacked_where_code_may_be_loaded(tmp_path, small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk.path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    for options, is_used in [("exec", True), ("noexec", False)]:
        small_disk.remount(options)
        with kernel_cache.kept_in(tmp_path):
            cache = Path(os.environ["TRITON_CACHE_DIR"])
            assert (cache.parent == small_disk.path) == is_used
            assert ctypes.CDLL(shutil.copy(np.fft._pocketfft_umath.__file__, cache / "launcher.so"))


def needs_kernels():
    if not backends.runs_triton(torch.device("cuda")):
        pytest.skip("the kernels need an NVIDIA card from Ampere on")


HALVES = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


@pytest.mark.cuda
@HALVES
def test_kernels_give_the_plain_values_on_a_card(precision):
    needs_kernels()
    with runtime.computing("cuda"):
        kernel_checks.check_steps("cuda", getattr(torch, precision))


@pytest.mark.cuda
@HALVES
@pytest.mark.parametrize("name", SPEECH + TEXT)
def test_models_run_with_kernels_on_a_card_and_never_wait(name, precision, tiny, monkeypatch):
    needs_kernels()
    monkeypatch.setattr(selection.Selector, "_plain_is_faster", lambda *_: False)
    engine = loaded(
        "cuda", extractor="text" if name in TEXT else "ssl", model=tiny(name), precision=precision
    )
    if name in TEXT:
        texts = ["a", "seven green bottles"]
        inputs = [engine.prepare(Example(text=text)) for text in texts]
        expected = [references.text_states(tiny(name), text)[:, -1] for text in texts]
    else:
        inputs = [speech(33, 1), speech(0.5, 2) / 100, speech(2.29506, 3) + 0.05]
        expected = [references.speech_states(tiny(name), wave)[1] for wave in inputs]
    engine.extractor(inputs)  # the first batch waits, for its spot check
    assert engine.extractor.runner.backend == ("triton", precision)
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [engine.extractor.start(inputs) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    first, *others = (wait()[0] for wait in waits)
    for found, alone, *again in zip(first, expected, *others, strict=True):
        assert relative_error(found, alone) < (6e-3 if precision == "float16" else 5e-2)
        assert all(np.array_equal(found, array) for array in again), "a moving result is a race"


@pytest.mark.cuda
def test_kernels_reach_past_32_bit_offsets():
    needs_kernels()
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB on the card")
    ops, rows = Fused(torch.device("cuda"), torch.float16), 2**31 // 512 + 2048
    with runtime.computing("cuda"):
        x = torch.empty(rows, 512, dtype=torch.float16, device="cuda").normal_()
        conv = kernel_checks.Convolution(torch.randn(512, 512, 1, device="cuda") / 20, x[0].clone())
        norm, frames = kernel_checks.Norm(x[1].clone(), x[2].clone(), 1e-5), 256

        def attend(qkv):
            packing = kernel_checks.Packing([frames] * (len(qkv) // frames), ops.device)
            return ops.attend(qkv, qkv.new_empty(len(qkv), 128), 2, packing, None)

        wide = x.flatten()[: x.numel() // (384 * frames) * 384 * frames].view(-1, 384)
        for step, given in [
            (lambda x: ops.convolve(x, conv), x),
            (lambda x: ops.norm(x, norm), x),
            (attend, wide),
        ]:
            torch.testing.assert_close(step(given)[-frames:], step(given[-frames:].clone()))
