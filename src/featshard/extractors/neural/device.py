"""Finds out, before any work, whether this build of PyTorch can use the job's GPU."""

import logging
import os
import re
import socket
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple

from featshard.errors import FeatshardError
from featshard.extractors.neural.runtime import torch

_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
_DEVICE_FILES = Path("/dev")
log = logging.getLogger("featshard")


class Card(NamedTuple):
    name: str
    driver: int
    capability: int  # 80 for 8.0


def usable_gpu() -> str | None:
    """Return the UUID of the job's GPU, after a small launch on it; None if the job has no NVIDIA card.

    A card that cannot be used is an error: on the CPU instead, the job would only run out of time.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    log.debug("CUDA_VISIBLE_DEVICES=%s", visible)
    try:
        with warnings.catch_warnings(action="ignore"):  # the error below says it once
            return _launch()
    except (RuntimeError, AssertionError) as error:  # the second is that of a build without CUDA
        cause = str(error).strip().partition("\n")[0]
    if visible in ("", "-1"):
        return None
    card = _card(visible.partition(",")[0] if visible else "0")
    if card is None and not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    which = f" ({card.name}, driver {card.driver})" if card else ""
    raise FeatshardError(
        f"PyTorch {torch.__version__} cannot use the GPU of {socket.gethostname()}{which}: {cause:.200}\n"
        f"{_way_out(card)}, or set `device: cpu`."
    )


def uuid_of(device: "torch.device | int") -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _launch() -> str:
    if (total := torch.ones(8, device="cuda").sum().item()) != 8:
        raise RuntimeError(f"eight ones added up to {total}")
    return uuid_of(torch.cuda.current_device())


def _card(name: str) -> Card | None:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    rows = re.findall(r"^(\d+), (\S+), (.+), (\d+)[\d.]*, (\d+)\.(\d)$", answer, re.MULTILINE)
    # Under Slurm's cgroups, or on a MIG slice, CUDA and the driver name a card differently.
    rows.sort(key=lambda row: not (row[0] == name or row[1].startswith(name)))
    return Card(rows[0][2], int(rows[0][3]), int(rows[0][4] + rows[0][5])) if rows else None


def _way_out(card: Card | None) -> str:
    if card is None:
        return "`nvidia-smi` does not describe the card either. Check the driver"
    if _build_fits(card):
        return "This build fits the card, which is busy or faulty. Run again, leave that node out"
    if card.capability < 50:
        return "No build of PyTorch supports so old a card. Use a newer one"
    if card.driver >= _OLDEST_DRIVER[13] and card.capability >= 75:
        cuda = "13.0"
    elif card.driver >= _OLDEST_DRIVER[12]:
        cuda = "12.8" if card.capability >= 100 else "12.6"
    else:
        return f"Have the driver updated to {_OLDEST_DRIVER[12]}, install PyTorch 2.7 for CUDA 11.8 (cu118)"
    build = f"CUDA {cuda} (cu{cuda.replace('.', '')})"
    return f"Install PyTorch's build for {build}, as https://pytorch.org/get-started/locally/ shows"


def _build_fits(card: Card) -> bool:
    if not torch.version.cuda:
        return False
    newest = max(_OLDEST_DRIVER.values())
    if card.driver < _OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), newest):
        return False
    # `get_arch_list` is empty where CUDA does not start.
    built = map(int, re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or ""))
    return any(code // 10 == card.capability // 10 and code <= card.capability for code in built)
