"""A copy of a model that runs the model's own forward, but none of its backbone and none of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from logitless.compat.modules import CHILDREN, children, stored, without_hooks
from logitless.hf.errors import Unsupported
from logitless.hf.stubs import holds_weights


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


class _Stub:
    """Stands in for a module with weights. It passes hidden states through, and returns some for anything else."""

    def __init__(self, module: nn.Module, hidden: torch.Tensor, call: Callable[..., Any] | None = None) -> None:
        self._module, self._hidden, self._call = module, hidden, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return self._call(*args, **kwargs)
        if _has_logits(args, kwargs):
            raise Unsupported(f"the logits pass through {type(self._module).__name__}, which has weights")
        if args and torch.is_tensor(args[0]) and args[0].is_floating_point():
            return args[0]
        return _BackboneOutput(self._hidden)

    def __getattr__(self, name: str) -> Any:
        if name == "forward":
            return self
        parametrized = children(self._module).get("parametrizations", {})
        # Reading a parametrized tensor could advance its state. A forward only asks for its dtype or device.
        value = stored(parametrized[name], "original") if name in parametrized else getattr(self._module, name)
        return _Stub(value, self._hidden) if isinstance(value, nn.Module) else value


def _has_logits(args: Any, kwargs: dict[str, Any]) -> bool:
    """Of all the synthetic tensors, only the logits require a gradient."""
    return any(torch.is_tensor(value) and value.requires_grad for value in (*args, *kwargs.values()))


class StubModel:
    """The modules from the model down to the head are copied, and so are those without weights."""

    def __init__(self, head: nn.Module, hidden: torch.Tensor, logits: Callable[..., Any], training: bool) -> None:
        self.head, self.hidden, self.logits, self.training = head, hidden, logits, training
        self.called: dict[nn.Module, bool] = {}
        """The real modules whose copies ran, and whether the logits passed through each."""

    def copy(self, module: nn.Module) -> Any:
        if module is self.head:
            return _Stub(module, self.hidden, self.logits)
        holds_head = any(each is self.head for each in module.modules())
        if not holds_head and holds_weights(module):
            return _Stub(module, self.hidden)

        def before_call(*args: Any, **kwargs: Any) -> None:
            self.called[module] = self.called.get(module) or holds_head or _has_logits(args, kwargs)

        copy = without_hooks(module, before_call)
        inside = {name: None if child is None else self.copy(child) for name, child in children(module).items()}
        vars(copy).update({"training": self.training, CHILDREN: inside})
        return copy
