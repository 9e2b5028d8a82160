"""Which modules make up a head, and the switch that fuses them during a patched model's call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from logitless.hf import binding
from logitless.hf import peft as adapters
from logitless.hf.head.call import local
from logitless.hf.head.fused import linear_forward
from logitless.hf.report import UnsupportedModelError

# These packages hook or wrap a head only to move, gather or cast tensors, so the link serves them as logits do.
_ENGINES = (
    "accelerate.hooks",
    "deepspeed.",
    "torch.distributed.fsdp.",
    "torch.distributed.tensor.",
    "transformers.distributed.",
    "transformers.integrations.tensor_parallel",
    "trl.models.activation_offloading",
)


@dataclass
class Parts:
    """A head, taken apart."""

    switched: list[nn.Module]
    """The modules whose forward changes while fusing."""
    linears: list[nn.Linear]
    kinds: list[str | None]

    def terms(self) -> list[str]:
        """Words for the report."""
        size = f"linear {self.linears[-1].in_features} x {self.linears[-1].out_features}"
        return [size, *(term for kind, term in _TERMS.items() if kind in self.kinds)]


def take_apart(head: nn.Module | None) -> Parts:
    """Raises UnsupportedModelError for a head that holds anything unknown."""
    if head is None:
        raise UnsupportedModelError("the model has no output embeddings")
    parts = Parts([], [], [])
    _visit(head, parts)
    return parts


def _visit(module: Any, parts: Parts) -> None:
    _require_no_onlookers(module)
    kind = _kind(module)
    if kind in _FUSED:
        parts.switched.append(module)
    parts.kinds.append(kind)
    if kind == "linear":
        parts.linears.append(module)
    elif kind == "lora" and (reason := adapters.lora_obstacle(module)):
        raise UnsupportedModelError(reason)
    elif kind is None:
        raise UnsupportedModelError(f"the head is a {type(module).__module__}.{type(module).__name__}")
    for child in _inside(module, kind):
        _visit(child, parts)


_KINDS = {
    ("torch.nn.modules.linear", "Linear"): "linear",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"): "fsdp",
    ("peft.tuners.lora.layer", "Linear"): "lora",
    ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"): "tokens",
    ("peft.utils.other", "AuxiliaryTrainingWrapper"): "wrapper",
}
_TERMS = {"lora": "LoRA as a low-rank term", "tokens": "trainable tokens"}
_FUSED: dict[str | None, Callable[..., torch.Tensor | None]] = {
    "linear": linear_forward,
    "lora": adapters.lora_forward,
    "tokens": adapters.trainable_tokens_forward,
}


def _kind(module: nn.Module) -> str | None:
    """Go by the class that defines the forward, so that a subclass with arithmetic of its own is unknown."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in cls.__dict__)
    return _KINDS.get((owner.__module__, owner.__name__))


def _inside(module: Any, kind: str | None) -> list[nn.Module]:
    if kind == "fsdp":
        return [module.module]
    if kind in ("lora", "tokens"):
        return [module.base_layer]
    if kind == "wrapper":
        children = module._modules
        if "token_adapter" in children:
            return [children["token_adapter"]]
        if "modules_to_save" in children:
            return [children["original_module"], *children["modules_to_save"].values()]
        raise UnsupportedModelError(f"the head is a {type(module).__module__}.{type(module).__name__}")
    return []


def _require_no_onlookers(module: nn.Module) -> None:
    """Other code that handles the head's output expects logits, and could not tell that it got the link."""
    if torch.compiler.is_compiling():
        return  # Not traceable. `patch` has looked, and the link's values are still checked on each call.
    if source := binding.foreign_forward(module, _ENGINES, outer=True):
        raise UnsupportedModelError(f"the head's forward was replaced by code from {source}")
    if source := binding.hook_source(module, _ENGINES, binding.OUTPUT_HOOKS):
        raise UnsupportedModelError(f"a hook from {source} watches the head's output")


def bind(parts: Parts) -> None:
    for module in parts.switched:
        if not binding.is_bound(module):
            binding.bind(module, switch)


def switch(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    call = local.call
    if call is not None and any(module is each for each in call.modules):
        if len(args) != 1 or kwargs:
            call.decline(f"the head is called with more than hidden states ({', '.join(kwargs) or 'positional'})")
        elif (link := _FUSED[_kind(module)](module, call, args[0])) is not None:
            return link
    return binding.call_inner(module, *args, **kwargs)
