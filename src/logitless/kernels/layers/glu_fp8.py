"""Gating without LoRA, for FP8 matmuls. These kernels write the matmuls' operands and nothing in 16 bits.

The forward holds a whole row, and so finds its scale. The backward writes transposed copies, so it takes tiles of many
rows, and must be given scales. For the gradients a bound does, as e4m3 has the same precision over 14 powers of two:
neither exceeds the row's largest dout times its largest factor, which the forward notes.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.glu import row_stride, share_and_slope
from logitless.kernels.layers.rounding import fp8_scale, paired_gain, to_fp8
from logitless.kernels.layers.types import Fp8Rows, Transposed, new_fp8_rows

STEEPEST = tl.constexpr(1.13)
"""No activation's derivative is larger."""


@triton.jit
def _glu_to_fp8(
    gate_ptr, up_ptr, out_ptr, scales_ptr, factors_ptr, gate_stride, up_stride,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    largest, factor, parts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), ()
    for start in tl.static_range(0, WIDTH, BLOCK):
        gate = tl.load(gate_ptr + row * gate_stride + start + steps, start + steps < WIDTH, 0.0).to(tl.float32)
        up = tl.load(up_ptr + row * up_stride + start + steps, start + steps < WIDTH, 0.0).to(tl.float32)
        share, _ = share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
        factor = tl.maximum(factor, tl.maximum(tl.abs(gate * share), STEEPEST * tl.abs(up)))
        part = gate * share * up
        largest, parts = tl.maximum(largest, tl.abs(part)), parts + (part,)  # type: ignore[assignment]  # noqa: RUF005
    scale = fp8_scale(tl.max(largest))
    tl.store(scales_ptr + row, scale)
    for at in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        columns = at * BLOCK + steps
        tl.store(out_ptr + row * WIDTH + columns, to_fp8(parts[at], 1.0 / scale), columns < WIDTH)
    tl.store(factors_ptr + row, tl.max(factor))


def forward(gate: Tensor, up: Tensor, activation: str) -> tuple[Fp8Rows, Tensor]:
    """Return the product and each row's largest factor, for rows no wider than `tiles.WIDEST_FP8_GLU`."""
    out, width = new_fp8_rows(gate), gate.shape[-1]
    factors, tile = out.scales.new_empty(out.scales.shape), tiles.fp8_glu_tile(width)
    numbers = row_stride(gate), row_stride(up), activation, width, tile.columns
    launch(_glu_to_fp8, gate.numel() // width, gate, up, *out, factors, *numbers, warps=tile.warps)
    return out, factors


@triton.jit(do_not_specialize=["height"])
def _glu_backward_to_fp8(
    gate_ptr, up_ptr, dout_ptr, d_ptr, d_scales_ptr, d_transposed_ptr, d_scale_ptr, d_partner_ptr,
    scales_ptr, transposed_ptr, scale_ptr, partner_ptr, gate_stride, up_stride, padded, height, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    down = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    along = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    rows, columns = down[:, None], along[None, :]
    inside = (rows < height) & (columns < width)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    dout = tl.load(dout_ptr + rows * width + columns, inside, 0.0).to(tl.float32)
    d_scales, scales = tl.load(d_scales_ptr + rows, rows < height, 1.0), tl.load(scales_ptr + rows, rows < height, 1.0)
    d_gain = paired_gain(d_scale_ptr, d_partner_ptr, d_scales, rows, height)
    gain = paired_gain(scale_ptr, partner_ptr, scales, rows, height)
    share, slope = share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
    dgate, dup, out = dout * up * (share + gate * slope), dout * (gate * share), up * (gate * share)
    tl.store(d_ptr + rows * 2 * width + columns, to_fp8(dgate, 1.0 / d_scales), inside)
    tl.store(d_ptr + rows * 2 * width + width + columns, to_fp8(dup, 1.0 / d_scales), inside)
    at, in_transposed = along[:, None] * padded + down[None, :], (along < width)[:, None] & (down < padded)[None, :]
    tl.store(d_transposed_ptr + at, tl.trans(to_fp8(dgate, d_gain)), in_transposed)
    tl.store(d_transposed_ptr + at + width.to(tl.int64) * padded, tl.trans(to_fp8(dup, d_gain)), in_transposed)
    tl.store(transposed_ptr + at, tl.trans(to_fp8(out, gain)), in_transposed)


def backward(
    gate: Tensor, up: Tensor, dout: Tensor, activation: str, d: tuple[Fp8Rows, Transposed], out: tuple[Any, Transposed]
) -> None:
    """Fill `d` with both gradients side by side, in both layouts, and `out` with the transposed product.

    `out` begins with the product's row scales. `dout` `[tokens, width]` and all the results are contiguous.
    """
    (height, width), tile = dout.shape, tiles.FP8_GLU_BACKWARD
    tensors = gate, up, dout, *d[0], *d[1], out[0], *out[1]
    numbers = row_stride(gate), row_stride(up), out[1].out.shape[1], height, width, activation, *tile[:2]
    launch(_glu_backward_to_fp8, tile.programs(height, width), *tensors, *numbers, warps=tile.warps)
