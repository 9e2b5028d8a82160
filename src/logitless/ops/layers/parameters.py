"""LoRA's factors inside the layers' Functions: cast without an autograd node, and saved without checkpointing's hooks.

A decoder layer with LoRA has 14 factors. A node for each cast and three hooks for each saved tensor
would take the host longer than the layer's matmuls. So a cast is made outside autograd and remembers its parameter. A
Function is given the parameter, which gets the gradient, and computes with the cast.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.autograd import retains_graph

_PARAMETER = "logitless_parameter"


def stand_in(cast: Tensor, parameter: nn.Parameter) -> Tensor:
    """Mark `cast`, which has no gradient of its own, as the values of `parameter` in another dtype."""
    cast.__dict__[_PARAMETER] = parameter
    return cast


def tracked(tensor: Any) -> Any:
    """Return what a Function is to be given for `tensor`: the parameter that it stands in for, or else itself."""
    return getattr(tensor, _PARAMETER, tensor)


def save(ctx: Any, tensors: Iterable[Tensor | None]) -> None:
    """As `save_for_backward`, but keep the stand-ins on `ctx`.

    Not the other weights: a hook on the decoder layer may stream those in, and again for a recomputation.
    """
    kept, hooked = list[Tensor | None](), list[Tensor | None]()
    for each in tensors:
        if type(each) is nn.Parameter:
            # Its memory, as a stock layer saves it, since a hook may lend it other `.data` for just this call.
            kept.append(each if each.requires_grad else None)
            hooked.append(each.detach())
        else:
            is_kept = hasattr(each, _PARAMETER)
            kept.append(each if is_kept else None)
            hooked.append(None if is_kept else each)
    ctx.kept = kept
    ctx.save_for_backward(*hooked)


def saved(ctx: Any) -> list[Any]:
    """Return what `save` was given. Call it once in a backward pass."""
    hooked, kept = ctx.saved_tensors, ctx.kept
    if kept is None:
        raise RuntimeError("Trying to backward through the graph a second time: the first needs retain_graph=True")
    if not retains_graph():
        ctx.kept = None  # A loss that is kept for logging must not keep the casts.
    pairs = zip(hooked, kept, strict=True)
    if torch.is_grad_enabled():  # A second derivative has to reach the parameters.
        return [one if other is None else tracked(other).to(other.dtype) for one, other in pairs]
    return [other if one is None else one for one, other in pairs]
