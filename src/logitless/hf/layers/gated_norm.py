"""RMSNorm modules that are also given a gate: those of delta nets, and Mamba's, which may normalise in groups."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.deepspeed import full_shape
from logitless.compat.modules import own_tensors, stored
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.layers import rms_norm
from logitless.hf.layers.swap import Swap, is_plain
from logitless.hf.snapshot import Snapshot
from logitless.hf.stubs import call_stub, stub
from logitless.ops.layers.gated_norm import GatedNorm, formula, gated_norm

KINDS = ("rms_norm",)
_OPEN = 32.0
"""A gate at which a sigmoid is 1 in fp32."""


def is_candidate(module: nn.Module) -> bool:
    return rms_norm.is_candidate(module) and list(inspect.signature(type(module).forward).parameters)[2:3] == ["gate"]


def recognise(module: Any, snapshot: Snapshot) -> str:
    probing.probed(lambda: _fit(module, (2, 4, full_shape(stored(module, "weight"))[-1])), snapshot, [module])
    return "rms_norm"


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    given, weight = (*args, *kwargs.values()), stored(module, "weight")
    if len(given) == 1:
        return rms_norm.run(swap, module, args, kwargs)
    if len(given) != 2 or kwargs.keys() - {"gate"} or not all(map(is_plain, given)) or given[0].shape != given[1].shape:
        raise Unsupported("it is not called with a plain tensor and a gate of its shape")
    x, gate = given
    if not is_plain(weight) or weight.shape != x.shape[-1:] or not weight.device == x.device == gate.device:
        raise Unsupported("its weight is sharded, parametrized or on another device")
    norm = swap.probe(x, ("gated", x.dim(), x.shape[-1], gate.dtype, weight.dtype), _probe, (x, gate, weight))
    swap.count()
    return gated_norm(x, gate, weight, norm)


def _call(module: nn.Module, x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    return call_stub(stub(module, weight=weight), x, gate)


def _synthetic(shape: tuple[int, ...], spread: int) -> list[Tensor]:
    gate = (probing.synthetic(shape, 1) * torch.logspace(-2, 6, shape[-1], base=2)).detach().requires_grad_()
    return [probing.synthetic(shape, 0, spread=spread), gate, probing.synthetic(shape[-1:], 2)]


def _fit(module: nn.Module, shape: tuple[int, ...]) -> GatedNorm:
    if any(each is not None for name, each in own_tensors(module).items() if name != "weight"):
        raise Unsupported("it holds more than a weight")
    ones, weight = torch.ones(shape, dtype=torch.float32), torch.ones(shape[-1], dtype=torch.float32)
    offset = float(_call(module, ones, ones * _OPEN, weight * 0).any())
    # Far below the square root of epsilon, a value is only divided by that root.
    gain = _call(module, ones * 2.0**-40, ones * _OPEN, weight - offset).flatten()[0].item() * 2.0**40
    # A NaN spoils its own group and no other.
    spoilt = _call(module, ones.index_fill(-1, torch.tensor(0), torch.nan), ones, weight).isnan()
    size, (x, gate, weight) = int(spoilt.sum()) * shape[-1] // ones.numel(), _synthetic(shape, 14)
    got = _call(module, x, gate, weight)
    for gate_first, silu in itertools.product((False, True), (True, False)) if gain and size else ():
        norm = GatedNorm(float(f"{(gain / _OPEN if silu else gain) ** -2:.6g}"), offset, gate_first, silu, size)
        if shape[-1] % size == 0 and probing.is_same_function(got, formula(x, gate, weight, norm), (x, gate, weight)):
            return norm
    raise Unsupported("it is not an RMSNorm with a gate before it or after it")


def _probe(module: nn.Module, snapshot: Snapshot, like: tuple[Tensor, ...], **options: Any) -> GatedNorm:
    if any(each.dtype is torch.float64 for each in like):
        raise Unsupported("it is given float64, which stock norms round")
    shape = (*[2] * (like[0].dim() - 2), 8, like[0].shape[-1])

    def probe() -> GatedNorm:
        norm = _fit(module, shape)
        x, gate, weight = (each.detach().to(other) for each, other in zip(_synthetic(shape, 4), like, strict=True))
        got = _call(module, x, gate, weight)
        coarse = max(torch.finfo(each.dtype).eps for each in (*like, got))
        if not probing.is_close(got, formula(x, gate, weight, norm), max(4 * coarse, 2e-5)):
            raise Unsupported(f"it computes something else in {x.dtype}")
        return norm._replace(dtype=got.dtype)

    return probing.probed(probe, snapshot, [module], **options)
