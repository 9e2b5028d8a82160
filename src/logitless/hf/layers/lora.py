"""PEFT's linear LoRA layers, without the casts, scalings and additions over whole activations."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from logitless.hf import binding, peft
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust
from logitless.hf.layers import projections, qkv
from logitless.hf.layers.swap import Swap, only_input
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import autocast_dtype
from logitless.ops.layers.linear import linear
from logitless.ops.layers.lora import add_lora
from logitless.ops.layers.saving import VersionGuard

KINDS = ("lora",)
is_candidate = peft.is_lora


def recognise(layer: Any, snapshot: Snapshot) -> str:
    """One plain adapter is enough, since any of them may be the active one later."""
    error = Unsupported("its LoRA factors are not linear layers")
    for name in layer.lora_A:
        try:
            peft.require_plain_adapters(layer, [name], snapshot)
        except Unsupported as found:
            error = found
        else:
            peft.probe_lora(layer, snapshot)
            return "lora"
    raise error


def run(swap: Swap, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (names := peft.active_adapters(layer)):
        return binding.call_inner(layer, *args, **kwargs)  # Switched off or merged, it only calls the base layer.
    x = only_input(args, kwargs)
    if (y := qkv.project(swap, layer, x)) is not None:
        return y
    if (joined := projections.join(swap, layer, x, names, _find_sources, swap, names)) is not None:
        swap.count()
        y = linear(joined.x, joined.projections[0], joined.guard)
        return y if joined.dtype is None else y.to(joined.dtype)
    swap.probe(x, names, _examine_factors, x, swap, names)
    scales = [peft.scale(layer, name) for name in names]
    swap.count()
    return _call_one_by_one(layer, dict(zip(names, scales, strict=True)), x)


def _find_sources(layer: Any, snapshot: Snapshot, x: Tensor, swap: Swap, names: Sequence[str], **_: Any) -> Any:
    swap.probe(x, (), peft.probe_lora, into=snapshot)
    return [projections.find_lora_source(layer, names, x, snapshot)]


def _examine_factors(layer: Any, snapshot: Snapshot, x: Tensor, swap: Swap, names: Sequence[str], **_: Any) -> None:
    swap.probe(x, (), peft.probe_lora, into=snapshot)
    peft.require_plain_adapters(layer, names, snapshot)
    # Tensor parallelism is not among these: it also acts on the gradient of B's input, which would be lost.
    peft.require_unhooked_factors(layer, names, Trust.ENGINES, snapshot)


def _call_one_by_one(layer: Any, scales: dict[str, float], x: Tensor) -> Tensor:
    # Autocast would only round PEFT's fp32 copy of the input back again.
    is_cast = autocast_dtype(x.device) == x.dtype
    compute, guard = functools.partial(layer.base_layer, x), VersionGuard(x, "lora") if is_cast else None
    for name, scale in scales.items():
        xa = peft.call_a(layer, name, x, cast=not is_cast)
        compute = functools.partial(add_lora, compute, xa, peft.call_b(layer, name, xa), scale, guard)
    return compute()
