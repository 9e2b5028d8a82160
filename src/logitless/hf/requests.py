"""Having a patched model's head answer a request other than the model's own loss."""

from typing import Any

from torch import Tensor, nn

from logitless.hf import head as heads
from logitless.hf.call import Call, Request, local
from logitless.hf.forward import STATE, State, examine
from logitless.hf.report import UnsupportedModelError
from logitless.hf.tail import Tail
from logitless.ops.targets import Targets

IGNORED = -100


def require_patched(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    patched = patched_within(model)
    if patched is None:
        raise ValueError(f"this {type(model).__name__} is not patched: call logitless.patch(model) and read its report")
    return patched


def patched_within(model: nn.Module) -> Any:
    return next((module for module in model.modules() if STATE in vars(module)), None)


def open_call(model: Any, state: State, request: Request, aligned: Tensor) -> Call:
    """A call in which the model's head answers `request`, or builds its logits if it cannot be fused."""
    try:
        parts, tail = examine(model, state)
        heads.bind(parts)
        switched = parts.switched
    except UnsupportedModelError as error:
        state.report.fall_back(str(error))
        tail, switched = Tail(), []
    return Call(
        state.report,
        tail,
        request,
        labels=aligned,
        aligned=aligned,
        preshifted=True,
        ignore_index=IGNORED,
        count=None,
        modules=switched,
        targets=Targets(aligned, ignore_index=IGNORED),
    )


def during(call: Call, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, local.call = local.call, call
    try:
        output = function(*args, **kwargs)
    finally:
        local.call = outer
    if call.result is None and call.modules:
        raise RuntimeError(f"logitless: the forward of this {call.report.model} did not call its own head")
    return output
