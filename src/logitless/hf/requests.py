"""Having a patched model's head answer a request other than the model's own loss."""

from typing import Any

from torch import Tensor

from logitless.hf import head as heads
from logitless.hf.call import Call, Request, during
from logitless.hf.report import UnsupportedModelError
from logitless.hf.state import State, examine
from logitless.hf.tail import Tail
from logitless.ops.targets import Targets

IGNORED = -100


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


def answered(call: Call, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, which must reach the head."""
    output = during(call, function, *args, **kwargs)
    if call.result is None and call.modules:
        raise RuntimeError(f"logitless: the forward of this {call.report.model} did not call its own head")
    return output
