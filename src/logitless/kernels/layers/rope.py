"""Rotary position embedding of q and k in one launch, in fp32. `STEPWISE` rounds the products, as eager torch does.

For each pair of channels, `y1 = x1 * cos1 - x2 * sin1` and `y2 = x2 * cos2 + x1 * sin2`. The backward is the same with
`(sin1, sin2)` replaced by `(-sin2, -sin1)`. A program takes one token: it reads that token's cos and sin once, and
reads and writes each of its heads once. Pairs may lie side by side in the input, in the output, or in both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.types import Rotation


@triton.jit
def _sum(first, second, y_ptr, STEPWISE: tl.constexpr):
    if STEPWISE:
        first = first.to(y_ptr.dtype.element_ty).to(tl.float32)
        second = second.to(y_ptr.dtype.element_ty).to(tl.float32)
    return first + second


@triton.jit
def _rotate_heads(
    x_ptr, y_ptr, head_stride, tables, read, written,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr, GROUP: tl.constexpr, REST: tl.constexpr,
    STEPWISE: tl.constexpr,
):  # fmt: skip
    cos1, cos2, sin1, sin2 = tables
    first, second = written
    for start in range(0, HEADS, GROUP):
        heads = start + tl.arange(0, GROUP)[:, None]
        source, target = x_ptr + heads.to(tl.int64) * head_stride, y_ptr + heads * WIDTH
        inside = (heads < HEADS) & (tl.arange(0, first.shape[1])[None, :] < ROTATED // 2)
        x1 = tl.load(source + read[0], inside).to(tl.float32)
        x2 = tl.load(source + read[1], inside).to(tl.float32)
        tl.store(target + first, _sum(x1 * cos1, -x2 * sin1, y_ptr, STEPWISE), inside)
        tl.store(target + second, _sum(x2 * cos2, x1 * sin2, y_ptr, STEPWISE), inside)
        if ROTATED < WIDTH:
            rest = ROTATED + tl.arange(0, REST)[None, :]
            kept = (heads < HEADS) & (rest < WIDTH)
            tl.store(target + rest, tl.load(source + rest, kept).to(tl.float32), kept)


@triton.jit
def _channels(pairs, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = pairs, pairs + ROTATED // 2
    return first, second


@triton.jit(do_not_specialize=["length"])
def _rope(
    q_ptr, k_ptr, cos_ptr, sin_ptr, q_out_ptr, k_out_ptr, q_batch_stride, q_head_stride, q_token_stride, k_batch_stride,
    k_head_stride, k_token_stride, table_batch_stride, length,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    REGROUPS: tl.constexpr, PER_PAIR: tl.constexpr,
    STEPWISE: tl.constexpr, BACKWARD: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    batch, position = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    pairs = tl.arange(0, PAIRS)[None, :]
    read, written = _channels(pairs, ROTATED, INTERLEAVED), _channels(pairs, ROTATED, INTERLEAVED and not REGROUPS)
    first, second = (pairs, pairs) if PER_PAIR else written
    row, inside = batch * table_batch_stride + position * (ROTATED // 2 if PER_PAIR else ROTATED), pairs < ROTATED // 2
    cos1 = tl.load(cos_ptr + row + first, inside).to(tl.float32)
    cos2 = tl.load(cos_ptr + row + second, inside).to(tl.float32)
    sin1 = tl.load(sin_ptr + row + first, inside).to(tl.float32)
    sin2 = tl.load(sin_ptr + row + second, inside).to(tl.float32)
    if BACKWARD:
        sin1, sin2, read, written = -sin2, -sin1, written, read
    tables = cos1, cos2, sin1, sin2
    q, q_out = q_ptr + batch * q_batch_stride + position * q_token_stride, q_out_ptr + token * (Q_HEADS * WIDTH)
    _rotate_heads(q, q_out, q_head_stride, tables, read, written, Q_HEADS, WIDTH, ROTATED, GROUP, REST, STEPWISE)
    if k_ptr is not None:
        k, k_out = k_ptr + batch * k_batch_stride + position * k_token_stride, k_out_ptr + token * (K_HEADS * WIDTH)
        _rotate_heads(k, k_out, k_head_stride, tables, read, written, K_HEADS, WIDTH, ROTATED, GROUP, REST, STEPWISE)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate in the layout that projections give and attention kernels take: a token's heads are adjacent."""
    _, heads, length, width = x.shape
    return x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1), dtype=dtype)


def turn(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, rotation: Rotation, backward: bool
) -> tuple[Tensor, Tensor | None]:
    """Rotate `q` and any `k` [batch, heads, length, width] by `cos` and `sin` [batch or 1, length, angles]."""
    q, k = q if q.stride(3) == 1 else q.contiguous(), k if k is None or k.stride(3) == 1 else k.contiguous()
    (batch, heads, length, width), angles = q.shape, cos.shape[-1]
    q_out, k_out = _by_token(q, rotation.dtypes[0]), None if k is None else _by_token(k, rotation.dtypes[1])
    k_heads, k_strides = (0, (0, 0, 0)) if k is None else (k.shape[1], k.stride()[:3])
    rotated, table_stride = angles * (1 + rotation.per_pair), length * angles if cos.shape[0] > 1 else 0
    form = rotation.interleaved, rotation.regroups, rotation.per_pair, rotation.stepwise, backward
    shape = heads, k_heads, width, rotated, *form, *tiles.rope_tile(heads, width, rotated)
    tensors = q, k, cos.contiguous(), sin.contiguous(), q_out, k_out
    launch(_rope, batch * length, *tensors, *q.stride()[:3], *k_strides, table_stride, length, *shape, fuse=False)
    return q_out, k_out
