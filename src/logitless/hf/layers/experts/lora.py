"""PEFT's wrappers around an experts module, without the merged weights that they build on each call.

There is one wrapper for each targeted weight. The outermost reads the factors of all, as their own forwards would, and
calls the experts with them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from logitless.compat.modules import children, stored
from logitless.hf import binding, peft
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.layers.experts import layer, stacks
from logitless.hf.layers.swap import SWAP, Swap, is_plain
from logitless.hf.snapshot import Snapshot


def probe_wrappers(module: Any, snapshot: Snapshot, **_: Any) -> list[bool]:
    """Return for each wrapper whether its B, and not its A, spans the stored weight's second axis."""
    wrappers, base = peft.parameter_wrappers(module)
    for wrapper in wrappers:
        snapshot.item(children(wrapper), "base_layer")
        if (name := snapshot.item(vars(wrapper), "parameter_name")) not in stacks.names_of(base):
            raise Unsupported(f"LoRA also targets its `{name}`")
    return [peft.probe_parameter_lora(wrapper, snapshot) for wrapper in wrappers]


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrappers, base = peft.parameter_wrappers(module)
    active = [peft.active_adapters(wrapper) for wrapper in wrappers]
    # PEFT's new layers are in training mode even inside a model that is not.
    if not any(active) or not (base.training or torch.is_grad_enabled() or local.call is not None):
        return binding.call_inner(module, *args, **kwargs)
    if any(wrapper.disable_adapters and wrapper.merged for wrapper in wrappers):
        raise Unsupported("an adapter is yet to be unmerged")
    if (inner := base.__dict__.get(SWAP)) is None:
        raise Unsupported("the experts under its LoRA are stock")
    inner.require_unhooked()
    form = layer.examine(inner, base, args, kwargs)
    orders = swap.probe(args[0], (), _examine)
    dtype, updates = layer.compute_dtype(base, form, args[0]), layer.Updates()
    for wrapper, names, b_first in zip(wrappers, active, orders, strict=True):
        for name in names:
            update = _read(wrapper, name, b_first, stacks.shape_of(base, target := wrapper.parameter_name), dtype)
            updates[target] = _together(updates[target], update) if target in updates else update
    swap.report.count(swap.report.joined_calls, swap.kind)
    return base(*args, **{layer.UPDATES: updates})


def _examine(module: Any, snapshot: Snapshot, **_: Any) -> list[bool]:
    wrappers, base = peft.parameter_wrappers(module)
    for skipped in wrappers[1:]:
        require_unhooked(skipped, "an inner LoRA layer", Trust.ENGINES, snapshot)
    # Other code around the experts would expect the update in their weights.
    require_unhooked(base, "the experts under its LoRA", Trust.ENGINES, snapshot)
    return probe_wrappers(module, snapshot)


def _read(
    wrapper: Any, name: str, b_first: bool, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor, float]:
    """Return an adapter's part of `Updates`. A's rows are ordered by expert first, and B's columns by rank first."""
    factors = wrapper.lora_A[name], wrapper.lora_B[name]
    if not all(is_plain(stored(each, "weight")) for each in factors):
        raise Unsupported("a LoRA factor is wrapped, sharded or offloaded")
    (a, b), count = (each.weight for each in factors), shape[0]
    outputs, inputs = shape[1:] if b_first else shape[:0:-1]
    if a.dim() != 2 or len(a) % count or (a.shape[1], *b.shape) != (inputs, outputs, len(a)):
        raise Unsupported(f"LoRA's factors of shapes {list(a.shape)} and {list(b.shape)} do not fit its weight")
    rank = len(a) // count
    cast = functools.partial(Tensor.to, dtype=dtype, memory_format=torch.contiguous_format, copy=True)
    a, b = cast(a.view(count, rank, inputs)), cast(b.view(outputs, rank, count).permute(2, 0, 1))
    return (b, a, peft.scale(wrapper, name)) if b_first else (a.mT, b.mT, peft.scale(wrapper, name))


def _together(*updates: tuple[Tensor, Tensor, float]) -> tuple[Tensor, Tensor, float]:
    """Several adapters are one of their summed ranks."""
    return torch.cat([b * scale for b, _, scale in updates], 2), torch.cat([a for _, a, _ in updates], 1), 1.0
