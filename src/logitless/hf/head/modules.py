"""Which modules make up a head, and the handler that fuses them during a patched model's call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from logitless.compat.modules import children, without_fsdp
from logitless.hf import binding, peft
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.head import fused
from logitless.hf.head.outputs import Placeholder
from logitless.hf.hooks import Trust, origin, require_stock_linear, require_unhooked
from logitless.hf.snapshot import Memo, Snapshot

Path = tuple[str, ...]
"""The names that lead from the model to a module. Unlike the module itself, they also serve a replica."""

_KINDS = {
    ("torch.nn.modules.linear", "Linear"): "linear",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"): "fsdp",
    ("peft.tuners.lora.layer", "Linear"): "lora",
    ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"): "tokens",
    ("peft.utils.other", "AuxiliaryTrainingWrapper"): "wrapper",
}
_TERMS = {"lora": "LoRA as a low-rank term", "tokens": "trainable tokens"}
_FUSED: dict[str | None, Callable[..., torch.Tensor | None]] = {
    "linear": fused.linear_forward,
    "lora": fused.lora_forward,
    "tokens": fused.trainable_tokens_forward,
}


class Part(NamedTuple):
    path: Path
    module: Any
    kind: str


def find_head(model: Any, snapshot: Snapshot) -> Path:
    head = model.get_output_embeddings()
    name = next((name for name, module in model.named_modules() if module is head), None)
    if not name:
        raise Unsupported("the model has no output embeddings", "patch the model that has the LM head")
    for step in (path := tuple(name.split("."))):
        model = snapshot.item(children(model), step)
    return path


def follow(model: nn.Module, path: Path) -> Any:
    for name in path:
        model = getattr(model, name)
    return model


def take_apart(module: Any, path: Path, memo: Memo, snapshot: Snapshot) -> Iterator[Part]:
    """Yield the head's modules from the outside in. Refuse any that is unknown, or whose output other code reads."""
    require_unhooked(module, "the head", Trust.SHARDING, snapshot, inputs=False)
    kind, inside = _kind(module), children(module)
    snapshot.contents(inside)
    if kind == "linear":
        require_stock_linear(module, "the head", Trust.SHARDING, snapshot)
        below = list[Path]()
    elif kind in ("lora", "tokens"):
        _require_plain_adapter(module, kind, path, memo, snapshot)
        below = [("base_layer",)]
    elif kind == "fsdp":
        below = [(name,) for name, child in inside.items() if child is without_fsdp(module)]
    elif kind == "wrapper" and "token_adapter" in inside:
        below = [("token_adapter",)]
    elif kind == "wrapper" and "modules_to_save" in inside:
        snapshot.contents(children(module.modules_to_save))
        below = [("original_module",), *(("modules_to_save", name) for name in module.modules_to_save)]
    else:
        raise Unsupported(f"the head is a {type(module).__module__}.{type(module).__name__}", "use an nn.Linear")
    if kind in ("fsdp", "wrapper"):
        _require_own_methods(type(module), snapshot)
    yield Part(path, module, kind)
    for steps in below:
        yield from take_apart(follow(module, steps), (*path, *steps), memo, snapshot)


def first_linear(parts: list[Part]) -> Any:
    """Return the model's own linear layer. A copy that PEFT has tied to the embedding misstates its sizes."""
    return next(part.module for part in parts if part.kind == "linear")


def describe(parts: list[Part]) -> list[str]:
    """Put the head into words for the report."""
    linear, kinds = first_linear(parts), {part.kind for part in parts}
    return [f"linear {linear.in_features} x {linear.out_features}", *(_TERMS[each] for each in _TERMS if each in kinds)]


def bind(parts: list[Part], watch_output: bool) -> tuple[Path, ...]:
    """Put the handler on the modules whose forward changes while fusing, and return their paths."""
    switched = [part for part in parts if part.kind in _FUSED]
    for part in switched:
        binding.bind(part.module, _switch)
    if watch_output:
        binding.add_last_hook(parts[0].module, _as_placeholder)
    return tuple(part.path for part in switched)


def _kind(module: nn.Module) -> str | None:
    """Go by the class that defines the forward, so that a subclass with arithmetic of its own is unknown."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in cls.__dict__)
    return _KINDS.get((owner.__module__, owner.__name__))


def _require_plain_adapter(layer: Any, kind: str, path: Path, memo: Memo, snapshot: Snapshot) -> None:
    peft.note_switches(layer, snapshot)
    probe = peft.probe_lora if kind == "lora" else peft.probe_trainable_tokens
    try:
        if kind == "lora":
            peft.require_plain_adapters(layer, peft.active_adapters(layer), snapshot)
            peft.require_unhooked_factors(layer, peft.active_adapters(layer), Trust.SHARDING, snapshot)
        memo.get((path, id(layer)), functools.partial(probe, layer), snapshot)
    except Unsupported as error:
        raise Unsupported(f"the head's adapter cannot be fused: {error}") from error


def _require_own_methods(cls: type, snapshot: Snapshot) -> None:
    """A wrapper's forward runs on the placeholder, and cannot be probed without its weights."""
    for name in {name for owner in cls.__mro__ for name in vars(owner) if "forward" in name}:
        method = snapshot.class_attribute(cls, name)
        if callable(method) and not origin(method).startswith(Trust.LIBRARIES.value):
            raise Unsupported(f"{cls.__name__}.{name}, around the head, was replaced by code from {origin(method)}")


def _switch(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    call = local.call
    if call is not None and any(module is each for each in call.modules):
        try:
            if len(args) != 1 or kwargs:
                raise Unsupported(f"the head is called with more than hidden states: {', '.join(kwargs) or 'a tensor'}")
            if (placeholder := _FUSED[_kind(module)](module, call, args[0])) is not None:
                return placeholder
        except Unsupported as error:
            call.decline(str(error))
    return binding.call_inner(module, *args, **kwargs)


def _as_placeholder(module: nn.Module, args: Any, output: Any) -> Any:
    """A hook and not the handler does this, so that the engines' hooks before it get a plain tensor."""
    call = local.call
    is_placeholder = call is not None and call.watched_head is module and call.result is not None
    return output.as_subclass(Placeholder) if is_placeholder and type(output) is torch.Tensor else None
