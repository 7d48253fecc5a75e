"""The Triton kernels beside their plain forms in float64. As a script, it checks them under the interpreter.

That needs a process of its own: Triton reads TRITON_INTERPRET when it is imported.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from featshard.extractors.neural import speech_models
from featshard.extractors.neural.checkpoint import Checkpoint
from featshard.extractors.neural.network import speech_sample
from featshard.extractors.neural.ops.fused import Fused
from featshard.extractors.neural.ops.parts import (
    Convolution,
    FirstLayer,
    GatedBias,
    Linear,
    Norm,
    RelativeKeys,
)
from featshard.extractors.neural.ops.plain import Plain
from featshard.extractors.neural.packing import Packing

TOLERANCES = {torch.float32: 2e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def steps(ops, rounded_to):
    """Yield each step's result on the same random values, at sizes on and off the tiles."""
    random, device = torch.Generator().manual_seed(0), ops.device
    exact = torch.float64 if ops.dtype == torch.float64 else torch.float32

    def values(*shape, scale=1.0, dtype=ops.dtype):
        return (torch.randn(shape, generator=random) * scale).to(rounded_to).to(device, dtype)

    def conv(outputs, inputs, taps, *more):
        weight = values(outputs, inputs, taps, scale=(inputs * taps) ** -0.5, dtype=exact)
        return Convolution(weight, values(outputs), *more)

    for width, count, activation in [(128, 130, "gelu"), (72, 3, "silu")]:
        layer = Linear(values(width + 8, width, scale=width**-0.5), values(width + 8))
        yield f"linear {width}", ops.linear(values(count, width), layer, activation)
        norm = Norm(values(width), values(width), 1e-3)
        yield f"norm {width}", ops.norm(values(3, width) + 3, norm, None, activation)
        yield f"add and norm {width}", torch.cat(ops.add_and_norm(values(3, width), values(3, width), norm))
        yield f"snake {width}", ops.snake(values(33, width), values(width, dtype=exact).abs() + 0.5)
    for taps, stride in [(3, 2), (2, 2), (3, 1)]:
        yield f"convolve {taps} {stride}", ops.convolve(values(301, 32), conv(48, 32, taps, stride), "gelu")
    owners = torch.tensor([0, 2, 2, 1], device=device)
    for shape in [(24,), (3, 24)]:
        weight, bias, scale, shift = (values(*size, dtype=exact) for size in [(10, 24), (24,), shape, shape])
        layer = FirstLayer(weight, bias, 5, 32, scale, shift)
        yield f"first layer {shape}", ops.first_layer(values(645, dtype=exact), layer, owners)

    packing = Packing([131, 1, 64, 5], device, key_counts=[130, 1, 64, 5])
    yield "positions", ops.convolve_items(values(201, 32), conv(32, 16, 16, 1, 2, 8), packing, "gelu")
    yield "depthwise", ops.convolve_items(values(201, 136), conv(136, 1, 7, 1, 136, 6), packing)
    gated = GatedBias(*(values(*shape, scale=0.5, dtype=exact) for shape in [(2, 41), (2, 16), (2,), (2,)]))
    for width, bias in [(64, None), (80, None), (16, gated), (16, RelativeKeys(values(16, 16) / 4, 9, 3))]:
        qkv, x = values(201, 6 * width), values(201, 2 * width)
        yield f"attend {width} {type(bias).__name__}", ops.attend(qkv, x, 2, packing, bias)
    far = gated._replace(by_distance=values(1, 129, dtype=exact), gate_scale=gated.gate_scale[:1])
    yield (
        "past the bias's reach",
        ops.attend(values(260, 48), values(260, 16), 1, Packing([260], device), far),
    )


def error(found, expected):
    assert found.shape == expected.shape
    return float((found.cpu().double() - expected).norm() / expected.norm())


def check_steps(device, dtype):
    expected = dict(steps(Plain(torch.device("cpu"), torch.float64), dtype))
    for name, found in steps(Fused(torch.device(device), dtype), dtype):
        assert error(found, expected[name]) < TOLERANCES[dtype], (name, error(found, expected[name]))


def check_model(folder, device, dtype, seconds, tolerance):
    family, speech = speech_models.family_of(Checkpoint(Path(folder)), folder, None, None), speech_sample()
    waves = [np.resize(speech[9000:], int(16_000 * length)) / (1 + 9 * n) for n, length in enumerate(seconds)]
    layers = family.all_layers()
    expected = family.load(Plain(torch.device("cpu"), torch.float32), layers)(waves)
    for found, exact in zip(
        family.load(Fused(torch.device(device), dtype), layers)(waves), expected, strict=True
    ):
        assert error(found, exact) < tolerance, (folder, error(found, exact))


if __name__ == "__main__":
    torch.use_deterministic_algorithms(
        True
    )  # it fills new tensors with NaN, which shows what no kernel wrote
    with torch.inference_mode():
        check_steps("cpu", torch.float32)
        check_steps("cpu", torch.float16)
        for model in sys.argv[1:]:
            check_model(model, "cpu", torch.float32, [0.071, 0.046], 1e-4)
    print("all agree")
