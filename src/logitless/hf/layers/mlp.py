"""Gated MLPs, `down(activation(gate(x)) * up(x))`, with two projections in or one packed one.

The projections are joined into one op where they can be. Otherwise they are called as modules, so that adapters,
quantisation and engines act on them as before, and only the gating is ours.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.compat.autograd import version
from logitless.compat.modules import children, own_tensors
from logitless.hf import peft, probing
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, origin, require_stock_linear, require_unhooked
from logitless.hf.layers import projections
from logitless.hf.layers.swap import SWAP, Swap, is_plain, only_input
from logitless.hf.snapshot import Snapshot
from logitless.hf.stubs import call_stub, holds_weights, require_one_input, stub, unhooked_activations
from logitless.ops.backend import autocast_dtype
from logitless.ops.layers.glu import ACTIVATIONS, formula, gated
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.mlp_tiles import mlp_in_tiles
from logitless.ops.layers.saving import recomputing

KINDS = ("swiglu", "geglu")


class Gating(NamedTuple):
    inputs: tuple[str, ...]
    """The projections of x, in the order of their calls."""
    gate_first: bool
    activation: str
    down: str


def is_candidate(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) or not 2 <= len(children(module)) <= 8:
        return False
    found = _projections(module).values()
    return len(found) in (2, 3) and all(hasattr(each, "out_features") for each in found)


def recognise(module: nn.Module, snapshot: Snapshot) -> str:
    require_one_input(module)
    return "swiglu" if probing.probed(lambda: _fit(module, 3), snapshot, [module]).activation == "silu" else "geglu"


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, modules = only_input(args, kwargs), children(module)
    gating = swap.probe(x, x.dim(), _probe, x)
    swap.count()
    layers = [modules[name] for name in (*gating.inputs, gating.down) if SWAP in modules[name].__dict__]
    adapters = tuple([peft.active_adapters(layer) for layer in layers if peft.is_lora(layer)])
    if (joined := projections.join(swap, module, x, (gating, adapters), _find_sources, gating)) is None:
        return _call_one_by_one(swap, modules, gating, x)
    for layer in layers:
        layer.__dict__[SWAP].count()  # A LoRA layer, whose work is done here.
    y = _run_joined(joined, gating.activation)
    return y if joined.dtype is None else y.to(joined.dtype)


def _run_joined(joined: projections.Joined, activation: str) -> Tensor:
    x, layer = joined.x, local.recomputed
    if layer is not None:
        tokens = x.shape[:-1].numel()
        layer.whole_bytes = tokens * sum(each.weight.outputs for each in joined.projections[:-1]) * x.element_size()
        layer.was_tiled = layer.tile is not None and tokens > layer.tile
        if layer.tile is not None and layer.was_tiled:
            return mlp_in_tiles(x, joined.projections, activation, joined.guard, layer.tile)
    return mlp(x, joined.projections, activation, joined.guard)


def _projections(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if holds_weights(child)}


def _find_sources(module: Any, snapshot: Snapshot, x: Tensor, gating: Gating, **_: Any) -> list[projections.Source]:
    names = (*(gating.inputs if gating.gate_first else gating.inputs[::-1]), gating.down)
    if len(names) == 2 and not gating.gate_first:
        raise Unsupported("it packs up before gate")
    return [projections.find_source(snapshot.item(children(module), name), x, snapshot) for name in names]


def _call_one_by_one(swap: Swap, modules: dict[str, Any], gating: Gating, x: Tensor) -> Any:
    down = modules[gating.down]
    gate, up = _gate_and_up([modules[name](x) for name in gating.inputs], gating.gate_first)
    if not is_plain(gate) or not (up is None or (is_plain(up) and (up.shape, up.dtype) == (gate.shape, gate.dtype))):
        return down(formula(gate, up, gating.activation))  # Such as a tensor-parallel DTensor.
    compute = functools.partial(gated, gate, up, gating.activation)
    if not swap.memo.get(gating.down, functools.partial(_only_reads_input, swap.module, gating.down)):
        return down(compute())
    product = compute(owns_grad=True)
    with recomputing(product, compute):
        return down(product)


def _only_reads_input(module: nn.Module, name: str, snapshot: Snapshot) -> bool:
    """Unknown code may keep its input's gradient, or edit the input through `.data`, which recomputing would undo."""
    try:
        for each in snapshot.item(children(module), name).modules():
            snapshot.contents(children(each))
            require_unhooked(each, "the down projection", Trust.LIBRARIES, snapshot)
            if type(each).forward is nn.Linear.forward:
                require_stock_linear(each, "the down projection", Trust.LIBRARIES, snapshot)
            # The class alone would not do: parametrizations and FSDP2 wrap any module's in one of torch's.
            if not all(
                s.startswith(Trust.LIBRARIES.value) for s in (type(each).__module__, origin(type(each).forward))
            ):
                return False
    except Unsupported:
        return False
    return True


def _gate_and_up(outputs: list[Tensor], gate_first: bool) -> tuple[Tensor, Tensor | None]:
    if len(outputs) == 1:
        return (outputs[0], None) if gate_first else (outputs[0].chunk(2, -1)[1], outputs[0].chunk(2, -1)[0])
    return (outputs[0], outputs[1]) if gate_first else (outputs[1], outputs[0])


class _StubProjection:
    """Records its call and returns synthetic values, in rows of sizes from 1 to 10,000."""

    def __init__(self, name: str, width: int, dtype: torch.dtype, calls: list["_StubProjection"]) -> None:
        self.name, self.width, self.dtype, self.calls = name, width, dtype, calls

    def __call__(self, x: Tensor) -> Tensor:
        self.input, self.modes = x, _modes(x)
        self.leaf = probing.synthetic((*x.shape[:-1], self.width), len(self.calls), torch.float64)
        sizes = torch.logspace(0, 4, x[..., 0].numel(), dtype=torch.float64).view(*x.shape[:-1], 1)
        self.output = (self.leaf * sizes).to(x.device, self.dtype)
        self.calls.append(self)
        return self.output


def _modes(x: Tensor) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), autocast_dtype(x.device)


def _record_calls(module: Any, dimensions: int, like: Tensor, projected: torch.dtype) -> list[_StubProjection]:
    """Run the module's forward on an input `like` this one. The last call that is returned is the down projection."""
    found, calls = _projections(module), list[_StubProjection]()
    stubs = {name: _StubProjection(name, child.out_features, projected, calls) for name, child in found.items()}
    width = next(iter(found.values())).in_features
    x = probing.synthetic((*[1] * (dimensions - 2), 5, width), 9).to(like.device, like.dtype)
    output = call_stub(stub(module, **stubs), x)
    if sorted(each.name for each in calls) != sorted(found):
        raise Unsupported("it does not call each projection once")
    *inputs, down = calls
    is_direct = all(each.input is x for each in inputs) and output is down.output and down.input.dtype == projected
    if not is_direct or version(x) != 0 or version(output) != 0 or any(each.modes != _modes(x) for each in calls):
        raise Unsupported("it does more than project, gate and project back")
    return calls


def _fit(module: nn.Module, dimensions: int) -> Gating:
    """In float64 the comparison is sharp, and any cast on the way shows."""
    if any(each is not None for each in own_tensors(module).values()):
        raise Unsupported("it has tensors of its own")
    *inputs, down = _record_calls(module, dimensions, torch.empty(0, dtype=torch.float64), torch.float64)
    for gate_first, activation in _matches(inputs, down.input):
        return Gating(tuple(each.name for each in inputs), gate_first, activation, down.name)
    raise Unsupported("it is not a SwiGLU or GeGLU")


def _probe(module: nn.Module, snapshot: Snapshot, like: Tensor, **options: Any) -> Gating:
    """The forward may go another way in the call's own dtype or under autocast, as one that guards fp16 does."""
    skipped = unhooked_activations(module, snapshot)
    projected = like.dtype if like.dtype == torch.float64 else options["autocast"][1] or like.dtype

    def probe() -> Gating:
        gating = _fit(module, like.dim())
        *inputs, down = _record_calls(module, like.dim(), like, projected)
        outputs = [each.output for each in inputs]
        want = formula(*_gate_and_up(outputs, gating.gate_first), gating.activation)
        first, second = torch.cat(outputs, -1).float().chunk(2, -1)
        allowed = max(8 * torch.finfo(want.dtype).eps, 1e-5) * (first * second).abs() + torch.finfo(want.dtype).tiny
        if not ((down.input == want) | ((down.input - want).abs() <= allowed)).all():
            raise Unsupported(f"it computes something else in {want.dtype}")
        return gating

    return probing.probed(probe, snapshot, [module, *skipped], ignored=_projections(module), **options)


def _matches(inputs: list[_StubProjection], product: Tensor) -> Iterator[tuple[bool, str]]:
    if sum(each.width for each in inputs) != 2 * product.shape[-1]:
        return
    leaves = [each.leaf for each in inputs]
    for gate_first in (True, False):
        for activation in ACTIVATIONS:
            want = formula(*_gate_and_up([each.output for each in inputs], gate_first), activation)
            # The two forms of GELU differ by only 5e-4.
            if probing.is_close(product, want, 2e-6) and probing.is_same_function(product, want, leaves):
                yield gate_first, activation
