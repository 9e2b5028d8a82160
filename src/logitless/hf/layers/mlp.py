"""Gated MLPs, `down(activation(gate(x)) * up(x))`, with two projections in or one packed one.

The projections are called as modules, so adapters, quantisation and engines act on them as before. Where none of them
needs a call of its own, the calls are joined into one op.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf import probing as trial
from logitless.hf.layers import lora
from logitless.hf.layers import projections as joining
from logitless.hf.layers.swap import NOT_ONE_TENSOR, SWAP, Swap, at_work, is_plain, only_input, settings
from logitless.hf.stubs import bare_copy, has_weights
from logitless.ops.layers.glu import ACTIVATIONS, formula, gated
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.projection import Linear
from logitless.ops.layers.saving import Witness, recomputing

# These hook every module, to move or gather weights that an activation does not have.
_ENGINES = ("accelerate.hooks", "deepspeed.")
_READERS = (*_ENGINES, "torch.", "peft.", "bitsandbytes.")


class Gating(NamedTuple):
    inputs: tuple[str, ...]
    """The projections of x, in the order of their calls."""
    gate_first: bool
    activation: str
    down: str
    skipped: tuple[str, ...]
    """The submodules without weights, which our op stands in for."""


def _projections(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if any(map(has_weights, child.modules()))}


def is_candidate(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) or not 2 <= len(module._modules) <= 8:
        return False
    found = _projections(module).values()
    return len(found) in (2, 3) and all(hasattr(each, "out_features") for each in found)


def recognise(module: nn.Module) -> str:
    return "swiglu" if _fit(module, 3).activation == "silu" else "geglu"


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if (swap := at_work(module)) is not None:
        if (x := only_input(args, kwargs)) is None:
            swap.decline(NOT_ONE_TENSOR)
        elif gating := swap.form(module, x, (x.dim(), *_inside(module)), lambda: _probe(module, x)):
            skipped = (each for name in gating.skipped for each in _family(module._modules[name]))
            if not any(binding.onlooker(each, _ENGINES) for each in skipped):
                swap.count()
                joined = _run_joined(swap, module._modules, gating, x)
                return _run(module._modules, gating, x) if joined is None else joined
            swap.decline("other code watches its activation")
    return binding.call_inner(module, *args, **kwargs)


def _inside(module: nn.Module) -> Iterator[Any]:
    """The settings of all that the probe runs. It has stand-ins for the projections."""
    for child in module._modules.values():
        yield from [None] if child is None or hasattr(child, "out_features") else map(settings, _family(child))


def _family(module: nn.Module) -> Iterable[nn.Module]:
    """`module.modules()`, which takes long even to find that there are no others."""
    return module.modules() if module._modules else (module,)


def _run_joined(swap: Swap, children: Any, gating: Gating, x: Tensor) -> Tensor | None:
    names = gating.inputs if gating.gate_first else gating.inputs[::-1]
    modules = [children[name] for name in (*names, gating.down)]
    parts = [lora.as_projection(module, x) for module in modules]
    if len(names) == 1 and not gating.gate_first:
        parts.append("it packs up before gate")

    def joined(x: Tensor, linears: list[Linear], witness: Witness | None) -> Tensor:
        for module in modules:
            if SWAP in module.__dict__:  # A LoRA layer, whose work is done here.
                module.__dict__[SWAP].count()
        return mlp(x, linears[:-1], linears[-1], gating.activation, witness)

    return joining.run(swap, x, parts, joined)


def _run(children: Any, gating: Gating, x: Tensor) -> Any:
    down = children[gating.down]
    gate, up = _gate_and_up([children[name](x) for name in gating.inputs], gating.gate_first)
    if not is_plain(gate) or not (up is None or (is_plain(up) and (up.shape, up.dtype) == (gate.shape, gate.dtype))):
        return down(formula(gate, up, gating.activation))  # Such as a tensor-parallel DTensor.
    compute = functools.partial(gated, gate, up, gating.activation)
    if not all(map(_only_reads, down.modules())):
        return down(compute())
    product = compute(private=True)
    with recomputing(product, compute):
        return down(product)


def _only_reads(module: nn.Module) -> bool:
    """Unknown code may keep its input's gradient, or edit the input through `.data`, which recomputing would undo."""
    # The class alone would not do: parametrisations and FSDP2 wrap any module's in one of torch's.
    sources = type(module).__module__, binding.origin(getattr(type(module), "forward", None))
    return all(each.startswith(_READERS) for each in sources) and binding.onlooker(module, _READERS) is None


def _gate_and_up(outputs: list[Tensor], gate_first: bool) -> tuple[Tensor, Tensor | None]:
    if len(outputs) == 1:
        return (outputs[0], None) if gate_first else (outputs[0].chunk(2, -1)[1], outputs[0].chunk(2, -1)[0])
    return (outputs[0], outputs[1]) if gate_first else (outputs[1], outputs[0])


class _Projection:
    """Records its call and makes up a result, in rows of sizes from 1 to 10,000."""

    def __init__(self, name: str, width: int, dtype: torch.dtype, calls: list["_Projection"]) -> None:
        self.name, self.width, self.dtype, self.calls = name, width, dtype, calls

    def __call__(self, x: Tensor) -> Tensor:
        self.input, self.modes = x, _modes(x)
        self.leaf = trial.made_up((*x.shape[:-1], self.width), len(self.calls), torch.float64)
        sizes = torch.logspace(0, 4, x[..., 0].numel(), dtype=torch.float64).view(*x.shape[:-1], 1)
        self.output = (self.leaf * sizes).to(x.device, self.dtype)
        self.calls.append(self)
        return self.output


def _modes(x: Tensor) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type), torch.get_autocast_dtype(x.device.type)


def _trace(module: Any, dimensions: int, like: Tensor, projected: torch.dtype) -> list[_Projection]:
    """Run the module's forward on an input `like` this one. The last call that is returned is the down projection."""
    projections, calls = _projections(module), list[_Projection]()
    stand_in = bare_copy(module)
    stand_in._modules = {
        name: _Projection(name, child.out_features, projected, calls) if name in projections else _weightless(child)
        for name, child in module._modules.items()
        if child is not None
    }
    width = next(iter(projections.values())).in_features
    x = trial.made_up((*[1] * (dimensions - 2), 5, width), 9).to(like.device, like.dtype)
    output = type(module).forward(stand_in, x)
    if sorted(each.name for each in calls) != sorted(projections):
        raise trial.Unrecognised("it does not call each projection once")
    *inputs, down = calls
    untouched = (
        all(each.input is x for each in inputs) and output is down.output and not (x._version or output._version)
    )
    if not untouched or down.input.dtype != projected or any(each.modes != _modes(x) for each in calls):
        raise trial.Unrecognised("it does more than project, gate and project back")
    return calls


def _fit(module: nn.Module, dimensions: int) -> Gating:
    """In float64 the comparison is sharp, and any cast on the way shows."""
    if any(each is not None for each in (*module._parameters.values(), *module._buffers.values())):
        raise trial.Unrecognised("it has tensors of its own")
    *inputs, down = _trace(module, dimensions, torch.empty(0, dtype=torch.float64), torch.float64)
    names = tuple(each.name for each in inputs)
    skipped = tuple(name for name, _ in module.named_children() if name not in (*names, down.name))
    for gate_first, activation in _matches(inputs, down.input):
        return Gating(names, gate_first, activation, down.name, skipped)
    raise trial.Unrecognised("it is not a SwiGLU or GeGLU")


def _probe(module: nn.Module, like: Tensor) -> Gating:
    """The forward may go another way in the call's own dtype or under autocast, as one that guards fp16 does."""
    gating, (_, is_cast, cast) = _fit(module, like.dim()), _modes(like)
    *inputs, down = _trace(module, like.dim(), like, cast if is_cast and like.dtype != torch.float64 else like.dtype)
    outputs = [each.output for each in inputs]
    want = formula(*_gate_and_up(outputs, gating.gate_first), gating.activation)
    first, second = torch.cat(outputs, -1).float().chunk(2, -1)
    allowed = max(8 * torch.finfo(want.dtype).eps, 1e-5) * (first * second).abs() + torch.finfo(want.dtype).tiny
    if not ((down.input == want) | ((down.input - want).abs() <= allowed)).all():
        raise trial.Unrecognised(f"it computes something else in {want.dtype}")
    return gating


def _matches(inputs: list[_Projection], product: Tensor) -> Iterator[tuple[bool, str]]:
    if sum(each.width for each in inputs) != 2 * product.shape[-1]:
        return
    for gate_first in (True, False):
        for activation in ACTIVATIONS:
            want = formula(*_gate_and_up([each.output for each in inputs], gate_first), activation)
            # The two forms of GELU differ by only 5e-4.
            if trial.is_close(product, want, 2e-6) and trial.is_same_function(product, want, [e.leaf for e in inputs]):
                yield gate_first, activation


def _weightless(module: nn.Module) -> Any:
    copy = bare_copy(module)
    copy._modules = {name: _weightless(child) for name, child in module._modules.items() if child is not None}
    return copy
