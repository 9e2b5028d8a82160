"""PEFT's linear LoRA layers, without the casts, scalings and additions over whole activations.

Each factor comes from its own module's call. Where the calls cannot be joined, `lora_B` is called on an identity
matrix, which gives its weight.
"""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf import peft as adapters
from logitless.hf import probing as trial
from logitless.hf.layers import projections as joining
from logitless.hf.layers.swap import NOT_ONE_TENSOR, Swap, at_work, only_input
from logitless.hf.stubs import bare_copy
from logitless.ops.layers.lora import add_low_rank
from logitless.ops.layers.projection import Linear, adapted
from logitless.ops.layers.saving import Witness

# These only move, gather or cast a weight. Tensor parallelism also acts on the input's gradient, which would be lost.
_ENGINES = ("accelerate.hooks", "deepspeed.", "torch.distributed.fsdp.")
_VARIANT = "it is a variant, such as DoRA, or has a bias"


def is_candidate(module: nn.Module) -> bool:
    return "lora_A" in module._modules and "base_layer" in module._modules


def recognise(layer: Any) -> str:
    if not layer.lora_A or not all(map(_is_linear, [*layer.lora_A.values(), *layer.lora_B.values()])):
        raise trial.Unrecognised("its factors are not linear layers")
    if all(_is_variant(layer, name) for name in layer.lora_A):
        raise trial.Unrecognised(_VARIANT)
    _probe(layer)
    return "lora"


def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    # Switched off or merged, PEFT's own forward only calls the base layer.
    if (swap := at_work(layer)) is not None and (names := adapters.active(layer, layer.lora_A)):
        if (x := only_input(args, kwargs)) is None:
            swap.decline(NOT_ONE_TENSOR)
        elif (result := _run_either_way(swap, layer, names, x)) is not None:
            return result
    return binding.call_inner(layer, *args, **kwargs)


def _run_either_way(swap: Swap, layer: Any, names: list[str], x: Tensor) -> Tensor | None:
    if reason := _oddity(layer, names):
        return swap.decline(reason)
    if not swap.form(layer, x, (), lambda: _probe(layer)):
        return None

    def joined(x: Tensor, linears: list[Linear], witness: Witness | None) -> Tensor:
        swap.count()
        return adapted(x, linears[0], witness)

    if (result := joining.run(swap, x, [_joinable(layer, names)], joined)) is not None:
        return result
    if reason := _factors_obstacle(layer, names):
        return swap.decline(reason)
    swap.count()
    return _run(layer, names, x)


def as_projection(module: Any, like: Tensor) -> joining.Projection | str:
    """For a layer that joins this module's call, whether or not it has LoRA, with others."""
    if not is_candidate(module) or (swap := at_work(module)) is None:
        return joining.Projection((module,))
    if not binding.is_bare(module):
        return joining.WATCHED
    if not (names := adapters.active(module, module.lora_A)):
        return "a LoRA layer has no adapter at work"
    # Hooks on the factors are left for `joining` to find.
    if _oddity(module, names) or not swap.form(module, like, (), lambda: _probe(module)):
        return "a LoRA layer is left to PEFT"
    return _joinable(module, names)


def _joinable(layer: Any, names: list[str]) -> joining.Projection | str:
    if len(names) > 1:
        return "several adapters are active"
    (name,), dropout = names, layer.lora_dropout[names[0]]
    if not binding.is_bare(dropout):
        return joining.WATCHED
    if not (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))):
        return "LoRA has dropout"
    return joining.Projection((layer.base_layer, layer.lora_A[name], layer.lora_B[name]), float(layer.scaling[name]))


def _is_linear(module: Any) -> bool:
    return type(getattr(module, "_fsdp_wrapped_module", module)).forward is nn.Linear.forward


def _is_variant(layer: Any, name: str) -> bool:
    return name in layer.lora_variant or bool(layer.lora_bias.get(name))


def _oddity(layer: Any, names: list[str]) -> str | None:
    for name in names:
        if _is_variant(layer, name):
            return _VARIANT
        if not isinstance(layer.scaling[name], int | float):
            return "its scaling is not a number"
    return None


def _factors_obstacle(layer: Any, names: list[str]) -> str | None:
    for name in names:
        factors = layer.lora_A[name], layer.lora_B[name]
        if not all(map(_is_linear, factors)):
            return "its factors are not linear layers"
        if source := binding.onlooker(factors[0], _ENGINES) or binding.onlooker(factors[1], _ENGINES):
            return f"code from {source} watches its factors"
    return None


def _run(layer: Any, names: list[str], x: Tensor) -> Tensor:
    # Autocast would only round PEFT's wide copy of the input back again.
    is_cast = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) == x.dtype
    compute, witness = functools.partial(layer.base_layer, x), Witness(x, "lora") if is_cast else None
    for name in names:
        first = layer.lora_A[name]
        down = first(layer.lora_dropout[name](x if is_cast else layer._cast_input_dtype(x, first.weight.dtype)))
        up = layer.lora_B[name](_identity(down.shape[-1], down.dtype, down.device))
        compute = functools.partial(add_low_rank, compute, down, up, float(layer.scaling[name]), witness)
    return compute()


@functools.cache
def _identity(rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Made outside any checkpoint and inference mode, since later calls will share it.
    return trial.in_new_thread(lambda: torch.eye(rank, dtype=dtype).to(device))


class _Linear:
    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        self.weight = trial.made_up((outputs, inputs), seed)

    def __call__(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-2) * self.weight).sum(-1)  # Not a product, which autocast and TF32 would round.


def _probe(layer: Any) -> bool:
    """The layer's own forward, around two made-up adapters, must be the base plus their scaled products."""
    x, base, names = trial.made_up((2, 3, 8), 0), _Linear(8, 6, 1), ("one", "two")
    parts = types.SimpleNamespace(
        lora_A={name: _Linear(8, 4, 2 + seed) for seed, name in enumerate(names)},
        lora_B={name: _Linear(4, 6, 4 + seed) for seed, name in enumerate(names)},
        lora_dropout={"one": torch.sin, "two": torch.cos},
        scaling={"one": 2.0, "two": 0.25},
    )
    stand_in = bare_copy(layer)
    switches = {"_active_adapter": list(names), "_disable_adapters": False, "merged_adapters": [], "lora_variant": {}}
    vars(stand_in).update(vars(parts), base_layer=base, **switches)
    want = base(x) + sum(
        parts.lora_B[name](parts.lora_A[name](parts.lora_dropout[name](x))) * parts.scaling[name] for name in names
    )
    weights = [each.weight for each in (base, *parts.lora_A.values(), *parts.lora_B.values())]
    got = type(layer).forward(stand_in, x)
    if not trial.is_same_function(got, want.to(getattr(got, "dtype", want.dtype)), [x, *weights]):
        raise trial.Unrecognised("it does more than add its scaled low-rank products")
    return True
