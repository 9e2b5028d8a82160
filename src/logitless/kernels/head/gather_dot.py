"""Single entries of `x @ w.T`, in fp32. Each reads one row of both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import FUSED

BLOCK = tl.constexpr(1024)


@triton.jit
def dot(x_ptr, w_ptr, hidden_size):
    terms = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, hidden_size, BLOCK):
        steps = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + steps, steps < hidden_size, 0.0).to(tl.float32)
        terms += x * tl.load(w_ptr + steps, steps < hidden_size, 0.0).to(tl.float32)
    return tl.sum(terms)


@triton.jit(do_not_specialize=["count"])
def _gather_dot(x_ptr, w_ptr, ids_ptr, out_ptr, count, hidden_size):
    at = tl.program_id(0).to(tl.int64)
    tl.store(
        out_ptr + at, dot(x_ptr + at // count * hidden_size, w_ptr + tl.load(ids_ptr + at) * hidden_size, hidden_size)
    )


def gather_dot(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    """Return `(x @ w.T).gather(1, ids)` without the matmul. `ids` is [tokens, K]."""
    out = x.new_empty(ids.shape, dtype=torch.float32)
    _gather_dot[(ids.numel(),)](
        x.contiguous(), w.contiguous(), ids.contiguous(), out, ids.shape[1], x.shape[1], **FUSED
    )
    return out
