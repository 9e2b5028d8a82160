"""Gated MLPs, `down(activation(gate(x)) * up(x))`, with two projections in or one packed one.

The projections are called as modules, so adapters, quantisation and engines act on them as before.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf.layers import trial
from logitless.hf.layers.swap import NOT_ONE_TENSOR, at_work, is_plain, only_input, settings
from logitless.hf.shell import bare_copy, has_weights
from logitless.ops.gated import ACTIVATIONS, formula, gated
from logitless.ops.recompute import recomputing

# These hook every module, to move or gather weights that an activation does not have.
_ENGINES = ("accelerate.hooks", "deepspeed.")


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
    return _kind(_probe(module, 3))


def _kind(gating: Gating) -> str:
    return "swiglu" if gating.activation == "silu" else "geglu"


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if (swap := at_work(module)) is not None:
        x, children = only_input(args, kwargs), module._modules
        inside = [settings(child) for child in children.values() if child is not None]
        if x is None:
            swap.decline(NOT_ONE_TENSOR)
        elif gating := swap.form(module, x, (x.dim(), *inside), lambda: _probe(module, x.dim())):
            if not any(binding.onlooker(children[name], _ENGINES) for name in gating.skipped):
                swap.count()
                return _run(children, gating, x)
            swap.decline("other code watches its activation")
    return binding.call_inner(module, *args, **kwargs)


def _run(children: Any, gating: Gating, x: Tensor) -> Any:
    gate, up = _gate_and_up([children[name](x) for name in gating.inputs], gating.gate_first)
    if not is_plain(gate) or not (up is None or (is_plain(up) and (up.shape, up.dtype) == (gate.shape, gate.dtype))):
        return children[gating.down](formula(gate, up, gating.activation))  # Such as a tensor-parallel DTensor.
    compute = functools.partial(gated, gate, up, gating.activation)
    product = compute()
    with recomputing(product, compute):
        return children[gating.down](product)


def _gate_and_up(outputs: list[Tensor], gate_first: bool) -> tuple[Tensor, Tensor | None]:
    if len(outputs) == 1:
        return (outputs[0], None) if gate_first else (outputs[0].chunk(2, -1)[1], outputs[0].chunk(2, -1)[0])
    return (outputs[0], outputs[1]) if gate_first else (outputs[1], outputs[0])


class _Projection:
    """Records its call and makes up a result. In float64, any cast on the way shows as another tensor."""

    def __init__(self, name: str, width: int, calls: list["_Projection"]) -> None:
        self.name, self.width, self.calls = name, width, calls

    def __call__(self, x: Tensor) -> Tensor:
        self.input = x
        self.leaf = trial.made_up((*x.shape[:-1], self.width), len(self.calls), torch.float64)
        self.output = self.leaf * torch.logspace(0, 4, x[..., 0].numel(), dtype=torch.float64).view(*x.shape[:-1], 1)
        self.calls.append(self)
        return self.output


def _probe(module: nn.Module, dimensions: int) -> Gating:
    if any(each is not None for each in (*module._parameters.values(), *module._buffers.values())):
        raise trial.Unrecognised("it has tensors of its own")
    projections, calls = _projections(module), list[_Projection]()
    stand_in = bare_copy(module)
    stand_in._modules = {
        name: _Projection(name, projections[name].out_features, calls) if name in projections else _weightless(child)
        for name, child in module._modules.items()
    }
    width = next(iter(projections.values())).in_features
    x = trial.made_up((*[1] * (dimensions - 2), 5, width), 9, torch.float64)
    output = type(module).forward(stand_in, x)
    if sorted(each.name for each in calls) != sorted(projections):
        raise trial.Unrecognised("it does not call each projection once")
    *inputs, down = calls
    untouched = all(each.input is x for each in inputs) and output is down.output
    if not untouched or any(each._version for each in (x, output)) or down.input.dtype != torch.float64:
        raise trial.Unrecognised("it does more than project, gate and project back")
    skipped = tuple(name for name, child in module._modules.items() if name not in projections and child is not None)
    for gate_first, activation in _matches(inputs, down.input):
        return Gating(tuple(each.name for each in inputs), gate_first, activation, down.name, skipped)
    raise trial.Unrecognised("it is not a SwiGLU or GeGLU")


def _matches(inputs: list[_Projection], product: Tensor) -> Iterator[tuple[bool, str]]:
    if sum(each.width for each in inputs) != 2 * product.shape[-1]:
        return
    for gate_first in (True, False):
        for activation in ACTIVATIONS:
            want = formula(*_gate_and_up([each.output for each in inputs], gate_first), activation)
            # The two forms of GELU differ by only 5e-4.
            if trial.is_close(product, want, 2e-6) and trial.is_same_function(product, want, [e.leaf for e in inputs]):
                yield gate_first, activation


def _weightless(module: nn.Module | None) -> Any:
    if module is None:
        return None
    copy = bare_copy(module)
    copy._modules = {name: _weightless(child) for name, child in module._modules.items()}
    return copy
