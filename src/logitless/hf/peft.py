"""What the head and the layers both need from PEFT's layers, and the only place that uses PEFT's private names."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.modules import children, stored, without_fsdp
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_stock_linear, require_unhooked
from logitless.hf.snapshot import Snapshot
from logitless.hf.stubs import call_stub, stub
from logitless.ops.backend import in_new_thread

ADAPTER_CHOICE = ("_active_adapter", "_disable_adapters")
SWITCHES = (*ADAPTER_CHOICE, "merged_adapters")
"""The attributes that say which adapters are at work."""
_LORA_PARTS = ("base_layer", "lora_A", "lora_B", "lora_dropout", "scaling", "lora_variant")


def is_lora(module: nn.Module) -> bool:
    return "lora_A" in children(module) and "base_layer" in children(module)


def adapters_of(model: nn.Module) -> tuple[int, ...]:
    """Return a value that changes when PEFT adds layers to the model, which may be after the patch."""
    return tuple(map(id, model.__dict__.get("peft_config", {}).values()))


def active_adapters(layer: Any, table: str = "lora_A") -> tuple[str, ...]:
    """Name the adapters at work. With none, PEFT's own forward calls the base layer, after any unmerging."""
    if layer.disable_adapters or layer.merged:
        return ()
    adapters = children(layer)[table]
    return tuple([name for name in layer.active_adapters if name in adapters])


def has_switches(module: nn.Module) -> bool:
    return any(name in vars(module) or hasattr(type(module), name) for name in SWITCHES)


def switches_of(layers: Sequence[nn.Module]) -> tuple[str, ...]:
    """Return a value that tells apart the states of these layers' adapters."""
    return tuple([str([each.__dict__.get(name) for name in SWITCHES]) for each in layers])


def note_switches(layer: nn.Module, snapshot: Snapshot) -> None:
    for value in snapshot.attributes(layer, SWITCHES):
        if type(value) is list:
            snapshot.contents(value)


def require_plain_adapters(layer: Any, names: Sequence[str], snapshot: Snapshot) -> None:
    """Refuse adapters that are more than a scaled `B(A(dropout(x)))`, with linear factors and no bias on B."""
    snapshot.attributes(layer, _LORA_PARTS)
    for name in names:
        if (variant := snapshot.item(layer.lora_variant, name)) is not None:
            raise Unsupported(f"it is a variant of LoRA, {type(variant).__name__}", "plain LoRA is faster")
        factors = [snapshot.item(children(each), name) for each in (layer.lora_A, layer.lora_B)]
        if None in factors:  # AdaLoRA's are bare parameters.
            raise Unsupported("its LoRA factors are not linear layers", "plain LoRA is faster")
        a, b = map(without_fsdp, factors)
        for factor in (a, b):
            require_stock_linear(factor, "a LoRA factor", Trust.ENGINES, snapshot)
        snapshot.attributes(b, ["bias"])
        if stored(b, "bias") is not None:
            raise Unsupported("LoRA's B has a bias", "lora_bias=False is faster")


def require_unhooked_factors(layer: Any, names: Sequence[str], trust: Trust, snapshot: Snapshot) -> None:
    for name in names:
        for factor in (layer.lora_A[name], layer.lora_B[name]):
            for module in {factor, without_fsdp(factor)}:
                require_unhooked(module, "a LoRA factor", trust, snapshot)


def scale(layer: Any, name: str) -> float:
    """Read an adapter's scaling, which schedules and `rescale_adapter_scale` change between calls."""
    if not isinstance(value := layer.scaling[name], (int, float)):
        raise Unsupported("LoRA's scaling is not a number")
    return float(value)


def call_a(layer: Any, name: str, x: Tensor, *, cast: bool = True) -> Tensor:
    """Compute `A(dropout(x))`, `[..., rank]`, through those modules' own calls."""
    a = layer.lora_A[name]
    return a(layer.lora_dropout[name](layer._cast_input_dtype(x, a.weight.dtype) if cast else x))


def call_b(layer: Any, name: str, xa: Tensor) -> Tensor:
    """Get B as `[rank, outputs]` by calling it on an identity matrix, so that engines gather it as usual."""
    make = _new_identity if torch.compiler.is_compiling() else _shared_identity
    return layer.lora_B[name](make(xa.shape[-1], xa.dtype, xa.device))


def _new_identity(rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(rank, dtype=dtype).to(device)


@functools.cache
def _shared_identity(*options: Any) -> Tensor:
    # Made outside any checkpoint and inference mode, since later calls will share it.
    return in_new_thread(lambda: _new_identity(*options))


class _StubLinear:
    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        self.weight = probing.synthetic((outputs, inputs), seed)

    def __call__(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-2) * self.weight).sum(-1)  # Not a matmul, which autocast and TF32 would round.


def probe_lora(layer: Any, snapshot: Snapshot, **options: Any) -> None:
    """Refuse unless the layer's own forward, around two synthetic adapters, adds their scaled products to the base."""

    def probe() -> None:
        x, base, names = probing.synthetic((2, 3, 8), 0), _StubLinear(8, 6, 1), ["one", "two"]
        a = {name: _StubLinear(8, 4, 2 + seed) for seed, name in enumerate(names)}
        b = {name: _StubLinear(4, 6, 4 + seed) for seed, name in enumerate(names)}
        dropout, scaling = {"one": torch.sin, "two": torch.cos}, {"one": 2.0, "two": 0.25}
        values: tuple[Any, ...] = base, a, b, dropout, scaling, {}, names, False, []
        got = call_stub(stub(layer, **dict(zip((*_LORA_PARTS, *SWITCHES), values, strict=True))), x)
        want = base(x) + sum(b[name](a[name](dropout[name](x))) * scaling[name] for name in names)
        weights = [each.weight for each in (base, *a.values(), *b.values())]
        if not probing.is_same_function(got, want.to(getattr(got, "dtype", want.dtype)), [x, *weights]):
            raise Unsupported("its LoRA does more than add scaled low-rank products")

    probing.probed(probe, snapshot, [layer], ignored=(*_LORA_PARTS, *SWITCHES), **options)


def parameter_wrappers(module: Any) -> tuple[list[Any], Any]:
    """Return the nested layers of `target_parameters` from `module` inwards, if any, and the module that they wrap."""
    wrappers = []
    while "parameter_name" in module.__dict__ and is_lora(module):
        wrappers.append(module)
        module = children(module)["base_layer"]
    return wrappers, module


def is_presenting_merged_weights(module: nn.Module) -> bool:
    """Tell whether PEFT's own forward of `target_parameters` is calling the module."""
    tables = children(module).get("parametrizations")
    return tables is not None and any(type(each[-1]).__module__.startswith("peft.") for each in tables.values())


class _StubStack(nn.Module):
    """A module that returns its one weight, as PEFT presents that during a call."""

    def __init__(self, name: str, weight: Tensor) -> None:
        super().__init__()
        self.name = name
        self.register_parameter(name, nn.Parameter(weight, requires_grad=False))

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self, self.name) * x


def probe_parameter_lora(layer: Any, snapshot: Snapshot) -> bool:
    """Refuse unless the layer adds `scale * B[e] @ A[e]` to each expert's weight, or its transpose. Say if the first.

    Which of the two it is depends on the model and on PEFT's version, and a square weight's shape does not tell.
    """
    count, rank, size, scaling = 3, 2, 4, {"one": 2.0, "two": 0.25}
    parts = (*_LORA_PARTS, *SWITCHES, "num_experts")

    def fit(names: list[str]) -> bool:
        x, weight = (probing.synthetic((count, size, size), seed).detach() for seed in (0, 1))
        a = {name: _StubLinear(size, count * rank, 2 + seed) for seed, name in enumerate(names)}
        b = {name: _StubLinear(rank * count, size, 4 + seed) for seed, name in enumerate(names)}
        base = _StubStack(layer.parameter_name, weight.clone())
        values: tuple[Any, ...] = base, a, b, {}, scaling, {}, names, False, [], count
        got = call_stub(stub(layer, **dict(zip(parts, values, strict=True))), x)
        factors = [
            (b[n].weight.view(size, rank, count), a[n].weight.view(count, rank, size), scaling[n]) for n in names
        ]
        update: Any = sum(torch.einsum("ore,eri->eoi", left, right) * each for left, right, each in factors)
        leaves = [each.weight for each in (*a.values(), *b.values())]
        for b_first in (True, False):
            if probing.is_same_function(got, (weight + (update if b_first else update.mT)) * x, leaves):
                return b_first
        raise Unsupported("its LoRA does more than add a scaled low-rank product to each expert")

    def probe() -> bool:
        if (b_first := fit(["one"])) != fit(["one", "two"]):
            raise Unsupported("its LoRA treats one adapter and two differently")
        return b_first

    return probing.probed(probe, snapshot, [layer], ignored=parts)


def weight_with_tokens(layer: Any, names: Sequence[str]) -> Tensor:
    """Build the weight of a trainable-tokens layer with its trained rows in place."""
    layer._check_overlapping_tokens(list(names))
    return layer.get_merged_weights(list(names))


def probe_trainable_tokens(layer: Any, snapshot: Snapshot) -> None:
    """Refuse unless the layer's own forward projects by that weight and adds the base layer's bias."""
    has_bias = stored(layer.base_layer, "bias") is not None

    def probe() -> None:
        x, weight = probing.synthetic((2, 3, 8), 0), probing.synthetic((6, 8), 1)
        base = nn.utils.skip_init(nn.Linear, 8, 6, has_bias, dtype=torch.float32)
        for seed, parameter in enumerate(base.parameters()):
            parameter.data = probing.synthetic(parameter.shape, 2 + seed).detach()
        parts = {"base_layer": base, "get_merged_weights": lambda _: weight, "_check_overlapping_tokens": len}
        switches = dict(zip(SWITCHES, (["one"], False, []), strict=True))
        got = call_stub(stub(layer, trainable_tokens_delta={"one": None}, **parts, **switches), x)
        if not probing.is_same_function(got, nn.functional.linear(x, weight, base.bias), [x, weight]):
            raise Unsupported("this PEFT's trainable tokens do not apply the head as it is", "upgrade peft")

    probing.probed(probe, snapshot, [layer], ignored=(*SWITCHES, "trainable_tokens_delta"))
