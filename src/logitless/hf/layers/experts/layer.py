"""One call of an experts module. Its weights are read inside that call, so engines gather them as usual."""

from typing import Any

import torch
from torch import Tensor

from logitless.compat.modules import stored
from logitless.hf import binding, peft
from logitless.hf.errors import Unsupported
from logitless.hf.layers.experts import probe, stacks
from logitless.hf.layers.experts.four_bit import FourBitStack
from logitless.hf.layers.experts.probe import Form
from logitless.hf.layers.swap import Swap, is_plain
from logitless.ops.backend import autocast_dtype
from logitless.ops.checks import FP8_ALL
from logitless.ops.layers.experts.mixture import mix
from logitless.ops.layers.experts.stacks import Stack

UPDATES = "logitless_lora"
"""The keyword by which PEFT's wrappers hand over `Updates`. A stock forward refuses it, so none can be lost."""
Updates = dict[str, tuple[Tensor, Tensor, float]]
"""For a weight's name, `b`, `a` and `scale`, such that `scale * b @ a` is added to the weight as it is stored."""
_EXACT = "the experts' matmuls stay exact under fp8-all"


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if peft.is_presenting_merged_weights(module):  # The report has the reason why its wrapper runs.
        return binding.call_inner(module, *args, **kwargs)
    form = examine(swap, module, args, {name: each for name, each in kwargs.items() if name != UPDATES})
    gate_up, down = (_read(module, name, form, kwargs.get(UPDATES, {})) for name in form.names)
    swap.count()
    if swap.report.precision == FP8_ALL and _EXACT not in swap.report.notes:
        swap.report.notes.append(_EXACT)
    return mix(args[0], args[1], args[2], gate_up, down, form.gate, compute_dtype(module, form, args[0]))


def examine(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
    """Return the module's formula if this call can be fused. It gathers nothing, so it may precede the call."""
    if kwargs or len(args) != 3 or not is_plain(args[0]) or not is_plain(args[2]) or type(args[1]) is not Tensor:
        raise Unsupported("it is not called with plain tokens, chosen experts and their weights")
    x, chosen, weights = args
    if x.dim() != 2 or chosen.dim() != 2 or chosen.is_floating_point() or weights.shape != chosen.shape:
        raise Unsupported("it is not given one index and one weight for each choice")
    stacks.require_readable(module, swap.memo)
    form = swap.probe(x, (), probe.probe, x.dtype)
    first, second = (stacks.shape_of(module, name) for name in form.names)
    count, hidden, inner = form.experts, x.shape[1], second[-2 if form.transposed else -1] if len(second) == 3 else 0
    wanted = [(form.gate.parts * inner, hidden), (hidden, inner)]
    shapes = [(count, *(each[::-1] if form.transposed else each)) for each in wanted]
    if [first, second] != shapes or len(x) != len(chosen):
        raise Unsupported(f"its weights of shapes {list(first)} and {list(second)} do not fit its call")
    return form


def compute_dtype(module: Any, form: Form, x: Tensor) -> torch.dtype:
    """Without autocast the tokens take the weights' dtype, as in transformers' grouped matmuls."""
    weight = stored(module, form.names[0])
    dtype = weight.compute_dtype if isinstance(weight, FourBitStack) else weight.dtype
    return dtype if dtype is torch.float64 else autocast_dtype(x.device) or dtype


def _read(module: Any, name: str, form: Form, updates: Updates) -> Stack:
    stack = stacks.read(module, name, form.has_bias, form.transposed)
    if name not in updates:
        return stack
    b, a, scale = updates[name]
    return stack._replace(a=b.mT, b=a.mT, scale=scale) if form.transposed else stack._replace(a=a, b=b, scale=scale)
