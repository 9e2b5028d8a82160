"""Running a layer's projections as part of one op, which is possible when nothing surrounds their calls.

Each linear layer is still called, on a stand-in that `F.linear` hands the weights to. The op runs within those calls.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._device import DeviceContext

from logitless.hf import binding
from logitless.hf.layers.swap import Swap
from logitless.ops.layers.projection import Linear
from logitless.ops.layers.saving import Witness

WATCHED = "other code, such as an engine's, has watched its projections"
_CAST_BY_AUTOCAST = {torch.float32, torch.bfloat16, torch.float16}
_NO_CHANGE = nullcontext()
Op = Callable[[Tensor, list[Linear], Witness | None], Tensor]


class Projection(NamedTuple):
    linears: tuple[nn.Module, ...]
    """One layer, or LoRA's base and its two factors."""
    scale: float = 1.0


def run(swap: Swap, x: Tensor, projections: Sequence[Projection | str], op: Op) -> Tensor | None:
    """The op's result, or None with the reason in the report. A string among the projections is such a reason."""
    usable = [each for each in projections if not isinstance(each, str)]
    modules = [module for each in usable for module in each.linears]
    is_watched = swap.was_watched or WATCHED in projections or _is_watched(modules)
    if is_watched and torch.is_grad_enabled():
        swap.was_watched = True  # Checkpointing must find the same path when it recomputes, even if a hook has gone.

    def counted(x: Tensor, linears: list[Linear], witness: Witness | None) -> Tensor:
        swap.report.count_joining(swap.kind, None)  # First, since a recomputation stops within the op.
        return op(x, linears, witness)

    # The backward pass of a loss that is a tensor subclass runs with `__torch_function__` switched off.
    with _NO_CHANGE if torch._C._is_torch_function_enabled() else torch._C._EnableTorchFunction():
        reason = WATCHED if is_watched else _obstacle(projections, modules)
        result = reason or _within(modules, [], lambda tensors: _apply(counted, x, usable, tensors))
    if isinstance(result, str):
        swap.report.count_joining(swap.kind, result)
        return None
    return result


def _is_watched(modules: Sequence[nn.Module]) -> bool:
    scope = getattr(nn.Linear.forward, "__globals__", None)
    if F.linear is not torch._C._nn.linear or scope is not vars(nn.modules.linear) or binding.has_global_hooks():
        return True
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else ()
    return any(type(mode) is not DeviceContext for mode in modes) or not all(map(binding.is_bare, modules))


def _obstacle(projections: Sequence[Projection | str], modules: Sequence[nn.Module]) -> str | None:
    for each in projections:
        if isinstance(each, str):
            return each
    return None if set(map(type, modules)) == {nn.Linear} else "a projection is not a plain nn.Linear"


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
    device, present = x.device, [each for each in tensors if each is not None]
    if any(type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided for each in present):
        return "a weight is not a plain tensor"
    dtypes = {x.dtype, *[each.dtype for each in present]}
    is_cast = dtypes <= _CAST_BY_AUTOCAST and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else x.dtype
    if not is_cast and len(dtypes) > 1:
        return "its weights differ in dtype from the input, with no autocast"
    if is_cast:
        tensors = [each if each is None or each.dtype == dtype else each.to(dtype) for each in tensors]
    linears = _linears(projections, tensors)
    if linears is None:
        return "a LoRA factor has a bias"
    if x.dtype != dtype:
        return op(x.to(dtype), linears, None)
    has_lora = any(each.first is not None for each in linears)
    # PEFT would save a wide copy of the input, where we save the input itself.
    return op(x, linears, Witness(x, "lora") if is_cast and has_lora else None)


def _linears(projections: Sequence[Projection], tensors: list[Any]) -> list[Linear] | None:
    linears, left = [], iter(tensors)
    for modules, scale in projections:
        if len(modules) == 1:
            linears.append(Linear(next(left), next(left)))
            continue
        weight, bias, first, first_bias, second, second_bias = itertools.islice(left, 6)
        if first_bias is not None or second_bias is not None:
            return None
        linears.append(Linear(weight, bias, first, second, scale))
    return linears
