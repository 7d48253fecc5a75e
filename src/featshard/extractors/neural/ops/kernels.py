# mypy: ignore-errors
"""Triton kernels; fused.py launches them. With TRITON_INTERPRET=1 they also run on CPU tensors.

All compute in float32. Offsets into a batch are 64 bits wide. No size that varies with the batch is a
constant or is specialised on, so each kernel is compiled once for a model.
"""

import os

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def _reciprocal(x):
    """One instruction, good to one bit. The interpreter has no assembly."""
    if _INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        # erfc by formula 7.1.26 of Abramowitz and Stegun, within 2e-7. `tl.erf` makes `convolve` spill.
        size = tl.abs(x)
        t = _reciprocal(1 + size * (0.3275911 * 0.7071067811865476))
        series = t * (
            0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
        )
        x = 0.5 * (x + size - size * series * tl.exp2(x * x * (-0.5 * _LOG2_E)))
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def first_layer(
    samples, weight, bias, scale, shift, owners, out,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, FRAME: tl.constexpr, PER_ITEM: tl.constexpr,
    C: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows, channels = first + tl.arange(0, ROWS), tl.arange(0, BC)
    inside = channels < C
    y = tl.zeros((ROWS, BC), tl.float32)
    for tap in tl.static_range(TAPS):
        x = tl.load(samples + rows * STRIDE + tap)
        y += x[:, None] * tl.load(weight + tap * C + channels, inside, other=0.0)[None, :]
    if PER_ITEM:  # the group norm, folded into one scale and shift for each item
        at = tl.load(owners + first // FRAME).to(tl.int32) * C + channels
    else:  # a layer norm
        at = channels
        y += tl.load(bias + channels, inside, other=0.0)[None, :]
        y = tl.where(inside[None, :], y - tl.sum(y, 1)[:, None] / C, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1) / C + 1e-5)[:, None]
    y = y * tl.load(scale + at, inside, other=0.0)[None, :] + tl.load(shift + at, inside, other=0.0)[None, :]
    tl.store(out + rows[:, None] * C + channels[None, :], _activated(y, "gelu"), inside[None, :])


@triton.jit(do_not_specialize=["count", "steps"])
def convolve(
    x, weight, bias, out, count, steps, channels, advance, depth, each, width,
    EVEN: tl.constexpr, ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A matrix product whose rows overlap in memory: each starts `advance` values after the last.

    x is (groups, steps, channels), weight (groups, each, depth), and out (count, width). With these sizes
    as arguments, a model's layers share one compiled kernel. EVEN says that BK divides `depth`.
    """
    across = tl.cdiv(each, BN)
    group = tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) // across).to(tl.int64) * BM + tl.arange(0, BM)
    columns = tl.program_id(0) % across * BN + tl.arange(0, BN)
    inner = tl.arange(0, BK)
    a = x + group * steps * channels + tl.minimum(rows, count - 1)[:, None] * advance + inner[None, :]
    b = weight + group * each * depth + tl.minimum(columns, each - 1)[None, :] * depth + inner[:, None]
    y = tl.zeros((BM, BN), tl.float32)
    for done in range(0, depth, BK):
        if EVEN:
            y = tl.dot(tl.load(a), tl.load(b), y)
        else:
            left = inner < depth - done
            y = tl.dot(tl.load(a, left[None, :], other=0.0), tl.load(b, left[:, None], other=0.0), y)
        a += BK
        b += BK
    y += tl.load(bias + group * each + columns, columns < each, other=0.0).to(tl.float32)[None, :]
    at = rows[:, None] * width + group * each + columns[None, :]
    tl.store(out + at, _activated(y, ACTIVATION), (rows < count)[:, None] & (columns < each)[None, :])


@triton.jit(do_not_specialize=["count"])
def causal_depthwise(
    x, weight, bias, places, out, count,
    TAPS: tl.constexpr, C: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * BC + tl.arange(0, BC)
    inside = channels < C
    place = tl.load(places + rows, rows < count, other=-1)
    at = rows[:, None] * C + channels[None, :]
    y = tl.zeros((ROWS, BC), tl.float32)
    for back in range(TAPS):
        earlier = tl.load(x + at - back * C, (place >= back)[:, None] & inside[None, :], other=0.0)
        y += (
            earlier.to(tl.float32)
            * tl.load(weight + (TAPS - 1 - back) * C + channels, inside, other=0.0)[None, :]
        )
    y += tl.load(bias + channels, inside, other=0.0).to(tl.float32)[None, :]
    tl.store(out + at, y, (rows < count)[:, None] & inside[None, :])


@triton.jit(do_not_specialize=["count"])
def snake(x, alphas, out, count, C: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * BC + tl.arange(0, BC)
    at, inside = rows[:, None] * C + channels[None, :], (rows < count)[:, None] & (channels < C)[None, :]
    alpha = tl.load(alphas + channels, channels < C, other=1.0)[None, :]
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    sine = tl.sin(alpha * y)
    tl.store(out + at, y + sine * sine * (1 / (alpha + 1e-9)), inside)


@triton.jit
def norm(
    x, add, weight, bias, total, out,
    EPS: tl.constexpr, ADD: tl.constexpr, TOTAL: tl.constexpr, ACTIVATION: tl.constexpr,
    C: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, BC)
    inside = channels < C
    at = tl.program_id(0).to(tl.int64) * C + channels
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if ADD:
        y += tl.load(add + at, inside, other=0.0).to(tl.float32)
    if TOTAL:
        tl.store(total + at, y, inside)
    y = tl.where(inside, y - tl.sum(y) / C, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / C + EPS)
    y *= tl.load(weight + channels, inside, other=0.0).to(tl.float32)
    y += tl.load(bias + channels, inside, other=0.0).to(tl.float32)
    tl.store(out + at, _activated(y, ACTIVATION), inside)


@triton.jit
def attend(
    qkv, x, gate_weight, gate_bias, gate_scale, bias, starts, key_counts, tile_items, tile_firsts, out,
    BIAS: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr, SPAN: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """If "own", `bias` has SPAN distances from -LEFT on, for each frame and head.

    If "gated", it is (heads, BM, SPAN): a tile's values for the keys from LEFT before its first query on.
    """
    head, item = tl.program_id(1), tl.load(tile_items + tl.program_id(0))
    start = tl.load(starts + item)
    length = (tl.load(starts + item + 1) - start).to(tl.int32)
    key_count = tl.load(key_counts + item).to(tl.int32)
    first_query = tl.load(tile_firsts + tl.program_id(0)).to(tl.int32)
    queries = first_query + tl.arange(0, BM)
    own = tl.minimum(queries, length - 1)
    dims = tl.arange(0, BD)
    inside = dims < D
    base = qkv + start * (3 * H * D) + head * D
    q = tl.load(base + own[:, None] * (3 * H * D) + dims[None, :], inside[None, :], other=0.0)
    if BIAS == "gated":
        h = tl.load(
            x + (start + own)[:, None] * (H * D) + head * D + dims[None, :], inside[None, :], other=0.0
        )
        h = h.to(tl.float32)
        first = tl.sum(h * tl.load(gate_weight + dims, inside, other=0.0)[None, :], 1) + tl.load(gate_bias)
        second = tl.sum(h * tl.load(gate_weight + D + dims, inside, other=0.0)[None, :], 1)
        second = tl.sigmoid(second + tl.load(gate_bias + 1))
        gate = (tl.sigmoid(first) * (second * tl.load(gate_scale + head) - 1) + 2) * _LOG2_E
        bias += (head * BM + tl.arange(0, BM))[:, None] * SPAN + tl.arange(0, BN)[None, :]
    if BIAS == "own":
        bias += (start * H + head) * SPAN
    peak, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    y = tl.zeros((BM, BD), tl.float32)
    for at in range(0, key_count, BN):
        keys = at + tl.arange(0, BN)
        safe = tl.minimum(keys, key_count - 1)
        k = tl.load(base + H * D + safe[None, :] * (3 * H * D) + dims[:, None], inside[:, None], other=0.0)
        scores = tl.dot(q, k) * (_LOG2_E / D**0.5)
        if BIAS == "gated":  # past both ends of the table, all values are those of its last tile
            column = tl.minimum(tl.maximum(at - first_query + LEFT, 0), SPAN - BN) // BN * BN
            scores += gate[:, None] * tl.load(bias + column).to(tl.float32)
        if BIAS == "own":
            place = tl.minimum(tl.maximum(keys[None, :] - queries[:, None], -LEFT), RIGHT) + LEFT
            scores += tl.load(bias + own[:, None] * (H * SPAN) + place).to(tl.float32) * _LOG2_E
        scores = tl.where((keys < key_count)[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = tl.load(
            base + 2 * H * D + safe[:, None] * (3 * H * D) + dims[None, :], inside[None, :], other=0.0
        )
        y = tl.dot(weights.to(v.dtype), v, y * shrink[:, None])
        peak, total = higher, total * shrink + tl.sum(weights, 1)
    target = out + (start + queries)[:, None] * (H * D) + head * D + dims[None, :]
    tl.store(target, y / total[:, None], (queries < length)[:, None] & inside[None, :])
