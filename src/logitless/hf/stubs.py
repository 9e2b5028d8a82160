"""A stand-in for a model that runs the model's own forward, but none of its backbone and none of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from logitless.hf.report import UnsupportedModelError


class _BackboneOutput:
    """Answers as any backbone's output would: the hidden states first, and nothing else."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return (self.last_hidden_state,)[index]
        return self.last_hidden_state if index in (0, "last_hidden_state") else None

    def __getattr__(self, name: str) -> None:
        return None

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


class _Hollow:
    """Stands in for a module with weights. It passes hidden states through, and makes some up from anything else."""

    def __init__(self, module: nn.Module, hidden: torch.Tensor, call: Callable[..., Any] | None = None) -> None:
        self._module, self._hidden, self._call = module, hidden, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return self._call(*args, **kwargs)
        # Of all that the probe makes up, only the logits require a gradient.
        if any(torch.is_tensor(value) and value.requires_grad for value in (*args, *kwargs.values())):
            raise UnsupportedModelError(f"the logits pass through {type(self._module).__name__}, which has weights")
        if args and torch.is_tensor(args[0]) and args[0].is_floating_point():
            return args[0]
        return _BackboneOutput(self._hidden)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _Hollow(value, self._hidden) if isinstance(value, nn.Module) else value


def shell(module: nn.Module, head: nn.Module, hidden: torch.Tensor, logits: Callable[..., Any], training: bool) -> Any:
    """Copy the modules from `module` down to `head`, and those without weights. The head calls `logits` instead."""
    if module is head:
        return _Hollow(module, hidden, logits)
    descendants = list(module.modules())
    if head not in descendants and any(map(has_weights, descendants)):
        return _Hollow(module, hidden)
    copy = bare_copy(module)
    state = vars(copy)
    state["training"] = training
    state["_modules"] = {
        name: None if child is None else shell(child, head, hidden, logits, training)
        for name, child in module._modules.items()
    }
    return copy


def bare_copy(module: nn.Module) -> Any:
    """A shallow copy without hooks and instance forwards. Those belong to engines, which must not see a probe."""
    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        if "hooks" in name and isinstance(value, dict):
            vars(copy)[name] = type(value)()
        elif name not in ("forward", "_compiled_call_impl"):
            vars(copy)[name] = value.copy() if type(value) is dict else value
    return copy


def has_weights(module: nn.Module) -> bool:
    # FSDP1 turns parameters into plain attributes.
    return bool(module._parameters) or "weight" in vars(module)
