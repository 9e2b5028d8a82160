"""Running a layer's projections as part of one op, which is possible when nothing surrounds their calls.

Each linear layer is still called, on a stand-in that `F.linear` hands the weights to. The op runs within those calls.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf.layers.swap import Swap, is_plain
from logitless.ops.linear import Linear
from logitless.ops.witness import Witness

WATCHED = "other code, such as an engine's, has watched its projections"
Op = Callable[[Tensor, list[Linear], Witness | None], Tensor]


class Projection(NamedTuple):
    linears: tuple[nn.Module, ...]
    """One layer, or LoRA's base and its two factors."""
    scale: float = 1.0


def run(swap: Swap, x: Tensor, projections: Sequence[Projection | str], op: Op) -> Tensor | None:
    """The op's result, or None with the reason in the report. A string among the projections is such a reason."""
    reasons = [each if isinstance(each, str) else _obstacle(each.linears) for each in projections]
    # Checkpointing must find the same path when it recomputes, and a hook may be gone by then.
    swap.was_watched = swap.was_watched or WATCHED in reasons
    outcome: Tensor | str | None = WATCHED if swap.was_watched else next(filter(None, reasons), None)
    if outcome is None:
        usable = [each for each in projections if not isinstance(each, str)]
        modules = [module for each in usable for module in each.linears]
        outcome = _within(modules, [], lambda tensors: _apply(op, x, usable, tensors))
    swap.report.count_joining(swap.kind, outcome if isinstance(outcome, str) else None)
    return None if isinstance(outcome, str) else outcome


def _obstacle(modules: Sequence[nn.Module]) -> str | None:
    if any(type(module) is not nn.Linear for module in modules):
        return "a projection is not a plain nn.Linear"
    is_stock = F.linear is torch._C._nn.linear and binding.origin(nn.Linear.forward) == nn.Linear.__module__
    if not is_stock or torch._C._is_torch_function_mode_enabled() or not all(map(binding.is_bare, modules)):
        return WATCHED
    return None


class _Visitor:
    def __init__(self, visit: Callable[[Tensor, Tensor | None], Any]) -> None:
        self.visit = visit

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        visitor, weight, bias = args
        return visitor.visit(weight, bias)


def _within(modules: Sequence[nn.Module], found: list[Any], work: Callable[[list[Any]], Any]) -> Any:
    """`work` on each module's weight and bias, one after another."""
    if not modules:
        return work(found)
    return modules[0](_Visitor(lambda *tensors: _within(modules[1:], [*found, *tensors], work)))


def _apply(op: Op, x: Tensor, projections: Sequence[Projection], tensors: list[Any]) -> Tensor | str:
    present = [each for each in tensors if each is not None]
    if not all(is_plain(each) and each.layout == torch.strided and each.device == x.device for each in present):
        return "a weight is not a plain tensor on the input's device"
    dtypes, kind = {x.dtype, *(each.dtype for each in present)}, x.device.type
    is_cast = torch.is_autocast_enabled(kind) and torch.float64 not in dtypes
    if not is_cast and len(dtypes) > 1:
        return "its weights differ in dtype from the input, with no autocast"
    dtype = torch.get_autocast_dtype(kind) if is_cast else x.dtype
    tensors, linears = [each if each is None else each.to(dtype) for each in tensors], []
    for modules, scale in projections:
        (weight, bias, *factors), tensors = tensors[: 2 * len(modules)], tensors[2 * len(modules) :]
        if any(each is not None for each in factors[1::2]):
            return "a LoRA factor has a bias"
        linears.append(Linear(weight, bias, *factors[::2])._replace(scale=scale))
    # PEFT would save a wide copy of the input, where we save the input itself.
    is_shared = is_cast and x.dtype == dtype and any(each.first is not None for each in linears)
    return op(x.to(dtype), linears, Witness(x, "lora") if is_shared else None)
