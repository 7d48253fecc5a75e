"""The first launch on a GPU, with stand-ins for the driver's tool and for PyTorch's build."""

import os

import pytest
import torch

from featshard import FeatshardError
from featshard.extractors.neural import device

CU130 = "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CU126 = "12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that sets up a machine on which the launch fails."""

    def fail():
        raise RuntimeError("CUDA error: it does not start\nFor debugging consider passing")

    def set_up(*cards, build=CU130):
        lines = "".join(f"echo '{n}, GPU-{n}abc, {card}'\n" for n, card in enumerate(cards))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines or 'echo No devices were found; exit 6'}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", build[0])
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: build[1], raising=False)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(device, "_launch", fail)
    return set_up


@pytest.mark.parametrize(
    ("card", "build", "advice"),
    [
        ("NVIDIA A100-SXM4-80GB, 535.104.05, 8.0", CU130, "cu126"),
        ("Tesla V100-SXM2-32GB, 580.65.06, 7.0", CU130, "cu126"),
        ("NVIDIA B200, 570.86.10, 10.0", CU130, "cu128"),
        ("NVIDIA GeForce RTX 5090, 580.65.06, 12.0", CU126, "cu130"),
        ("NVIDIA H100, 580.65.06, 9.0", (None, None), "cu130"),
        ("Tesla T4, 515.65.01, 7.5", CU126, "driver updated to 525"),
        ("NVIDIA L40S, 580.65.06, 8.9", CU130, "busy or faulty"),
    ],
)
def test_a_card_that_cannot_be_used_names_the_build_to_install(machine, card, build, advice):
    machine(card, build=build)
    with pytest.raises(FeatshardError, match=rf"\({card.split(',')[0]}, driver .*not start\n.*{advice}"):
        device.usable_gpu()


@pytest.mark.parametrize("visible", ["1", "GPU-1a", "1,0"])
def test_the_advice_is_for_the_jobs_own_card(machine, monkeypatch, visible):
    machine("NVIDIA H100, 580.65.06, 9.0", "Tesla V100, 580.65.06, 7.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(FeatshardError, match="cu126"):
        device.usable_gpu()


def test_only_a_job_without_a_card_goes_on_without_one(machine, monkeypatch, tmp_path):
    machine()
    assert device.usable_gpu() is None
    (tmp_path / "nvidia0").touch()
    with pytest.raises(FeatshardError, match="Check the driver"):
        device.usable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.usable_gpu() is None


def test_the_real_launch_fails_cleanly_without_a_card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine has a card")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.usable_gpu() is None


@pytest.mark.cuda
def test_a_working_card_gives_its_uuid():
    assert len(device.usable_gpu().removeprefix("GPU-")) == 36
