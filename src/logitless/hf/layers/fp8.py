"""Which joined projections run in FP8 under `precision="fp8-all"`, and the norm's part in that.

The choice rests on the call's shapes, dtype and mode alone, so checkpointing's recomputation makes it again.
"""

import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.compat.autograd import version
from logitless.compat.cuda import has_scaled_mm
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.layers.swap import Swap
from logitless.hf.snapshot import Snapshot
from logitless.kernels import hardware
from logitless.kernels.layers.types import Fp8Rows
from logitless.ops.backend import forced_route, uses_triton
from logitless.ops.checks import FP8_ALL
from logitless.ops.layers import fp8
from logitless.ops.layers.linear import project_all, project_all_backward
from logitless.ops.layers.projection import PerTensor, Projection
from logitless.ops.layers.rms_norm import Norm, normalise
from logitless.ops.layers.weights import Dense


class Least(NamedTuple):
    """The smallest op that gains more in its matmuls than it spends on rounding."""

    tokens: int = 2048
    width: int = 1024
    """The multiply-adds for each entry of its input and its outputs. A square matrix has half its side."""
    multiply_adds: int = 25 * 10**9


LEAST = Least()
_EVALUATING = "the model is in evaluation mode"


class _Normed(NamedTuple):
    swap: Swap
    y: weakref.ref[Tensor]
    version: int | None
    rounded: list[Fp8Rows]


class _Local(threading.local):
    normed: _Normed | None = None
    """The last result that a norm has rounded in this thread."""


_local = _Local()
DECODER_NORMS: weakref.WeakSet[Swap] = weakref.WeakSet()
"""Those beside an attention module, whose results mostly go straight into projections."""


def choose(swap: Swap, given: Tensor, x: Tensor, projections: list[Projection]) -> list[Projection]:
    """Mark the projections for FP8 or leave them, and report which. `x` is the `given` input in the op's dtype."""
    report, rounded = swap.report, _take_from_norm(swap, given)
    if (reason := _unsupported_reason(swap.module.training, x, projections)) is None:
        report.count(report.layer_precisions, "fp8")
        return [fp8.in_fp8(each, None if rounded is None else (x, rounded)) for each in projections]
    leave_exact(swap, reason)
    return projections


def leave_exact(swap: Swap, reason: str) -> None:
    """Count a call that stays exact, and warn once of each reason why one does in training."""
    report, is_training = swap.report, swap.module.training
    report.count(report.layer_precisions, f"exact, as {reason if is_training else _EVALUATING}")
    if is_training:
        report.note(f"precision={FP8_ALL!r} leaves matmuls of the decoder exact, as {reason}")


def normalise_for_fp8(swap: Swap, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """Have the norm's kernel also round its result, where that is likely to be used."""
    is_large = x.shape[-1] >= LEAST.width and x.numel() >= LEAST.tokens * x.shape[-1]
    if not (is_large and swap in DECODER_NORMS and swap.module.training) or _device_reason(x.device):
        return normalise(x, weight, norm)
    y = normalise(x, weight, norm, rounded=(rounded := list[Fp8Rows]()))
    _local.normed = _Normed(swap, weakref.ref(y, lambda _: rounded.clear()), version(y), rounded)
    return y


def _take_from_norm(swap: Swap, x: Tensor) -> Fp8Rows | None:
    normed, _local.normed = _local.normed, None
    if normed is None or normed.y() is not x:
        return None
    is_fresh = normed.rounded and normed.version is not None and normed.version == version(x)
    return normed.rounded[0] if is_fresh and _is_unhooked(normed.swap) and _is_unhooked(swap) else None


def _is_unhooked(swap: Swap) -> bool:
    """A hook could edit the norm's result through `.data`, which no version counts."""

    def examine(snapshot: Snapshot) -> bool:
        try:
            require_unhooked(swap.module, "the layer", Trust.LIBRARIES, snapshot)
        except Unsupported:
            return False
        return True

    return swap.memo.get("unhooked", examine)


def _unsupported_reason(training: bool, x: Tensor, projections: list[Projection]) -> str | None:
    weights, inputs = [each.weight for each in projections], x.shape[-1]
    if not training:
        return _EVALUATING
    if reason := _device_reason(x.device):
        return reason
    if dtypes := {x.dtype, *[getattr(each, "dtype", None) or x.dtype for each in weights]} - {torch.bfloat16}:
        return f"they are in {dtypes.pop()}, not bfloat16"
    if any(each.inputs % fp8.MULTIPLE or each.outputs % fp8.MULTIPLE for each in weights):
        return f"a width is not a multiple of {fp8.MULTIPLE}"
    tokens, entries = x.numel() // inputs, sum(each.inputs * each.outputs for each in weights)
    width = entries / (inputs + sum(each.outputs for each in weights))
    if tokens < max(LEAST.tokens, 1) or width < LEAST.width or tokens * entries < LEAST.multiply_adds:
        return "the layer or the batch is too small to gain"
    return None


def _device_reason(device: torch.device) -> str | None:
    return _examine_device(device, forced_route())


@functools.cache
def _examine_device(device: torch.device, forced: str | None) -> str | None:
    if not (hardware.is_hopper(device) if forced is None else forced == "hopper"):
        return "the device is not a Hopper GPU"
    if not uses_triton(device, torch.bfloat16):
        return "Triton does not run here"
    if not has_scaled_mm():
        return "this torch has no FP8 matmul"
    return probing.kernel_failure("FP8", functools.partial(_matches_bf16, device))


def _matches_bf16(device: torch.device) -> bool:
    """Try the library's three FP8 matmuls, since what they take differs between its versions."""
    shapes = (37, 256), (144, 256), (37, 144)
    x, weight, dy = (
        probing.synthetic(shape, at).detach().to(device, torch.bfloat16) for at, shape in enumerate(shapes)
    )

    def results(projection: Projection) -> list[Any]:
        y = project_all(x, [projection])[0].base
        dx, (grads,) = project_all_backward([projection], [PerTensor(True, False, False, False)], x, [None], [dy], True)
        return [y, dx, grads.weight]

    exact = Projection(Dense(weight), weight[:, 0].contiguous())
    pairs = zip(results(fp8.in_fp8(exact)), results(exact), strict=True)
    return all((got - want).float().norm() <= 0.06 * want.float().norm() for got, want in pairs)
