"""What is kept on a swapped layer, and the choice on each call between our op and the stock forward."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from logitless.hf import binding
from logitless.hf.head.call import local
from logitless.hf.probing import apart, attempt
from logitless.hf.report import Report
from logitless.ops.backend import is_traced, triton_unsupported_reason

SWAP = "_logitless_swap"
_SETTINGS = {float, bool}
Form = TypeVar("Form")


class Swap:
    was_watched = False
    """Whether other code has ever seen the calls of the layer's projections."""

    def __init__(self, kind: str, handler: binding.Handler, report: Report) -> None:
        self.kind, self.handler, self.report = kind, handler, report
        self.forms: dict[Hashable, Any] = {}
        """What each probe found, or its reason for refusing."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "forms": {}}  # The keys hold functions, and probing again is quick.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        outlast_hub_kernels()  # A model that is unpickled in a new process has not been through `patch` there.

    def form(self, module: nn.Module, x: Tensor, key: Hashable, probe: Callable[[], Form]) -> Form | None:
        """What `probe` finds for a call like this one. None means that the call is left to the stock forward."""
        device = x.device
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        key = key, device, x.dtype, autocast, settings(module)
        if (form := self.forms.get(key)) is None:
            form = self.forms[key] = apart(lambda: attempt(probe), device, autocast)
            reason = triton_unsupported_reason(device, x.dtype)
            self.report.layer_route = f"torch, as {reason}" if reason else "triton"
        return self.decline(form) if isinstance(form, str) else form

    def count(self) -> None:
        self.report.count_layer_call(self.kind)

    def decline(self, reason: str) -> Any:
        self.report.count_layer_fallback(f"{self.kind}: {reason}")


def outlast_hub_kernels() -> None:
    """With `kernels` installed, a loaded model resets its norms' forwards at each `train()` and `eval()`."""
    original = getattr(PreTrainedModel, "set_use_kernels", None)
    if original is None or hasattr(original, "keeps_swaps"):
        return

    @functools.wraps(original)
    def set_use_kernels(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        for module in model.modules():
            if (swap := vars(module).get(SWAP)) is not None:
                binding.bind_as_method(module, swap.handler)  # This leaves a kernel from the Hub in place.
        return result

    set_use_kernels.keeps_swaps = True  # type: ignore[attr-defined]
    PreTrainedModel.set_use_kernels = set_use_kernels


def settings(module: nn.Module) -> tuple[Any, ...]:
    """What a probe's result can depend on. Not the integers: engines count every call in those."""
    forward = getattr(type(module), "forward", None)  # A scripted module's class has none to show.
    return forward, *[value for value in module.__dict__.values() if type(value) in _SETTINGS]


def at_work(module: nn.Module) -> Swap | None:
    """The module's swap, unless this call is none of our business.

    torch.compile does better with the stock formulas, and inference, `generate` with it, keeps its exact results.
    A checkpointed layer runs again in another thread, and must get the same answer: there gradients are on.
    """
    if is_traced() or not (module.training or torch.is_grad_enabled() or local.call is not None):
        return None
    return module.__dict__.get(SWAP)


def is_plain(tensor: Any) -> bool:
    """A subclass, such as DTensor, has arithmetic of its own."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point() and not tensor.is_meta


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return args[0] if len(args) == 1 and not kwargs and is_plain(args[0]) and args[0].dim() else None


NOT_ONE_TENSOR = "it is not called with one plain tensor"
