"""LoRA's dropout module, and whether the kernels may stand in for it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import origin
from logitless.hf.snapshot import Snapshot
from logitless.kernels import hardware
from logitless.kernels.layers.types import Dropout
from logitless.ops.backend import uses_triton
from logitless.ops.layers.dropout import draw, dropout_grads, dropout_matmul, dropped


def find_rate(module: Any, snapshot: Snapshot) -> float:
    """Return the share of its input that the module zeroes now."""
    snapshot.attributes(module, ("forward", "training", "p", "inplace"))
    functions = type(module).forward, snapshot.item(vars(F), "dropout")
    if type(module) not in (nn.Identity, nn.Dropout) or not all(origin(f).startswith("torch.") for f in functions):
        raise Unsupported("LoRA's dropout is not torch's own nn.Dropout")
    if type(module) is nn.Identity or not (module.training and module.p):
        return 0.0
    if module.inplace or not 0 < module.p < 1:
        raise Unsupported("LoRA's dropout works in place or drops everything")
    return float(module.p)


def draw_for(a: Tensor, p: float) -> Dropout:
    """Draw a mask for the input of `a` `[rank, inputs]`, or refuse and draw nothing."""
    device, dtype, (rank, inputs) = a.device, a.dtype, a.shape
    if dtype is torch.float64 or not uses_triton(device, dtype):
        raise Unsupported("LoRA's dropout is joined only by a Triton kernel")
    # Triton compiles for the rank, and for whether the width is a multiple of 16.
    if (reason := _unsupported_reason(device, dtype, rank, 144 + (inputs % 16 != 0))) is not None:
        raise Unsupported(reason)
    return draw(p, device)


@functools.cache
def _unsupported_reason(device: torch.device, dtype: torch.dtype, rank: int, width: int) -> str | None:
    # A sum is split between programs along the side that does not fill the GPU. These take each kernel both ways.
    side = 128 * hardware.multiprocessors(device)
    shapes = (side + 6, width), (70, 2 * side + width)
    return probing.kernel_failure("dropout", lambda: all(_matches_torch(device, dtype, rank, *each) for each in shapes))


def _matches_torch(device: torch.device, dtype: torch.dtype, rank: int, height: int, width: int) -> bool:
    """Run each kernel, in each way that a projection does, beside plain torch with the same mask."""
    shapes = (height, width), (rank, width), (height, rank)
    x, a, dxa = (probing.synthetic(shape, seed).detach().to(device, dtype) for seed, shape in enumerate(shapes))
    dropout = Dropout(0.5, torch.tensor([271828182, -314159265, 141421356], dtype=torch.int32, device=device))
    mask = dropped(torch.ones_like(x), dropout).float()
    kept, dx = x * mask, dxa.float() @ a.float() * mask
    da, grads = dxa.float().T @ kept, functools.partial(dropout_grads, dxa, a, dropout)
    pairs = [
        (dropout_matmul(x, a, dropout), kept @ a.float().T),
        *zip(grads(x, True), (dx, da), strict=True),
        *zip(grads(x, True, x.clone()), (dx + x, da), strict=True),
        (grads(x, False)[1], da),
        (grads(None, True)[0], dx),
    ]
    return 0.95 < mask.mean().item() < 1.05 and all((got - want).norm() <= 1e-2 * want.norm() for got, want in pairs)
