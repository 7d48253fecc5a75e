"""How far each `precision` is from the stock model in float32, on real weights. It downloads 3.5 GB.

Without a GPU it emulates one: operands and results are rounded, and sums are taken in float32.

example: python benchmarks/precision.py SPEECH.flac ...      (16 kHz; on a CPU, 30 s for each second of them)
"""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch

from featshard.extractors.neural import backends, runtime, speech_models
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.models import blocks
from featshard.extractors.neural.ops import cpu, parts, plain
from featshard.features import hub

MODELS = ("facebook/wav2vec2-base-960h", "facebook/w2v-bert-2.0", "openai/whisper-tiny")
CHOICES = ("float32", "tf32", "float16", "bfloat16", "float16, keys not centred")
DEVICE = runtime.device_of("cuda" if torch.cuda.is_available() else "cpu")


def as_tf32(x: torch.Tensor) -> torch.Tensor:
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class EmulatedTf32(cpu.Cpu):
    """Attention stays in float32, as in PyTorch's kernel for that type."""

    def linear(self, x: Any, layer: Any, activation: Any = None) -> Any:
        return super().linear(as_tf32(x), layer._replace(weight=as_tf32(layer.weight)), activation)

    def convolve(self, x: Any, conv: Any, activation: Any = None) -> Any:
        return plain.Plain.convolve(self, as_tf32(x), self._rounded(conv), activation)

    def convolve_items(self, x: Any, conv: Any, packing: Any, activation: Any = None) -> Any:
        return super().convolve_items(as_tf32(x), self._rounded(conv), packing, activation)

    @staticmethod
    def _rounded(conv: Any) -> Any:
        return parts.Convolution(as_tf32(conv.weight), conv.bias, conv.stride, conv.groups, conv.left)


def states_of(family: Any, choice: str, waves: list[np.ndarray]) -> list[np.ndarray]:
    precision, _, not_centred = choice.partition(",")
    if DEVICE.type == "cuda":
        ops = backends.ops_for(backends.backends_for(DEVICE, precision)[0], DEVICE)
    else:
        ops = {"float32": cpu.Cpu, "tf32": EmulatedTf32}.get(precision, cpu.Widened)(
            DEVICE, runtime.dtype_of(precision)
        )
    centre = (lambda *_: None) if not_centred else blocks.Attention._centre_keys
    with runtime.computing(DEVICE, precision), mock.patch.object(blocks.Attention, "_centre_keys", centre):
        model = family.load(ops, family.all_layers())
        if precision.endswith("16") and not not_centred:
            model(family.test_batch())
        return [runtime.to_numpy(state) for state in model(waves)]


def main(files: list[str]) -> None:
    waves = [soundfile.read(file, dtype="float32")[0] for file in files]
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "emulated on CPU"
    print(f"{where}; {sum(map(len, waves)) / 16_000:.1f} s; relative L2 of the middle layer, and of the last")
    print("| precision | " + " | ".join(MODELS) + " |")
    cells: dict[str, list[str]] = {choice: [] for choice in CHOICES}
    for name in MODELS:
        hub.fetch(model := hub.resolve(name, None), tokenizer=False)
        family = speech_models.family_of(Checkpoint(Path(model.folder)), name, None, None)
        with runtime.computing("cpu"):
            exact = [state.numpy() for state in family.load_stock("cpu", family.all_layers())(waves)]
        for choice in CHOICES:
            found = states_of(family, choice, waves)
            errors = [family.error(found[layer], exact[layer]) for layer in (family.depth // 2, -1)]
            cells[choice].append(", ".join(f"{error:.1e}".replace("e-0", "e-") for error in errors))
    for choice, row in cells.items():
        print(f"| {choice} | " + " | ".join(row) + " |")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
