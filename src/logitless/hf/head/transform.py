"""What a model does to its logits between the head and the loss, and the check on every call that it still does.

The link holds known values. After the model's own code has run on it, they show what would have been done to logits.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

WAY_OUT = "Pass skip_logits=False or call logitless.unpatch(model) to use the stock head."
_SPAN = 64.0


@dataclass(frozen=True)
class Tail:
    """`softcap * tanh(scale * logits[..., :width] / softcap)`, and how the forward calls its loss."""

    scale: float = 1.0
    softcap: float | None = None
    width: int | None = None
    shifts: bool = True
    """False where the labels are already aligned with the logits."""
    passed_on: tuple[str, ...] = ("ignore_index", "num_items_in_batch")
    """The keywords that the forward hands to its loss. Some forwards drop them, and then so do we."""

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits[..., : self.width] * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def terms(self) -> list[str]:
        terms = [f"scale {self.scale:g}"] if self.scale != 1 else []
        terms += [f"soft-cap {self.softcap:g}"] if self.softcap is not None else []
        return terms + ([f"first {self.width} entries"] if self.width is not None else [])


def link_values(count: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Values that are small and large beside any soft-cap in use, and differ from token to token."""
    return torch.linspace(-_SPAN, _SPAN, count, device=device, dtype=torch.float32).to(dtype)


def tie(
    loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, tail: Tail, *, untouched: bool, wait: bool
) -> torch.Tensor:
    """Make `loss` depend on `seen`, which is what the model made of the link's values `sent`, and check `seen`.

    The dependence makes autograd pass every hook that an engine put on the link before it reaches the fused op.
    With `wait` the check is made now. Otherwise it is made when the backward pass ends: before any optimiser step,
    and with the whole backward pass queued on the GPU, which therefore never runs dry. A link that is `untouched`
    needs no check.
    """
    if wait and not untouched:
        loss = _Checked.apply(loss, sent, seen.detach(), tail)
    return _Tie.apply(loss, sent, seen, None if untouched or wait else tail) if seen.requires_grad else loss


class _Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, tail: Tail) -> torch.Tensor:
        return _check(loss, sent, seen, tail.scale, tail.softcap, False)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, None, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, tail: Tail | None
    ) -> torch.Tensor:
        ctx.tail = tail
        ctx.save_for_backward(sent, seen)
        return loss.clone()  # Callers scale the loss in place, which a view would forbid.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sent, seen = ctx.saved_tensors
        if ctx.tail is not None:
            gradient = _check(gradient, sent, seen.detach(), ctx.tail.scale, ctx.tail.softcap, True)
        return gradient, None, torch.zeros_like(seen), None


# An op of its own, so that a compiled graph runs it as it stands. It returns a copy of `carrier` to stay in the graph.
@torch.library.custom_op("logitless::check_tail", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _check(
    carrier: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, scale: float, softcap: float | None, later: bool
) -> torch.Tensor:
    compare = functools.partial(_compare, _fetch(sent), _fetch(seen), Tail(scale, softcap))
    if later:
        torch.autograd.Variable._execution_engine.queue_callback(compare)
    else:
        compare()
    return carrier.clone()


@_check.register_fake
def _(carrier: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(carrier)


def _fetch(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy to the host. The result waits for that copy alone, not for the work queued behind it."""
    if not values.is_cuda:
        copy = values.to("cpu", copy=True)
        return lambda: copy
    copy = values.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(values.device).record_event()

    def wait() -> torch.Tensor:
        arrived.synchronize()
        return copy

    return wait


def _compare(fetch_sent: Callable[[], torch.Tensor], fetch_seen: Callable[[], torch.Tensor], tail: Tail) -> None:
    sent, seen = fetch_sent().flatten(), fetch_seen().flatten()
    # A scale and a soft-cap are at most four roundings of half a unit each, in the coarser of the two dtypes.
    coarse = max(torch.finfo(sent.dtype), torch.finfo(seen.dtype), key=lambda info: info.eps)
    expected = tail(sent.float())
    close = torch.isclose(seen.float(), expected, rtol=max(2.5 * coarse.eps, 1e-5), atol=coarse.tiny)
    if not close.all():
        index = int(close.logical_not().nonzero()[0])
        raise RuntimeError(
            f"logitless: the model changed its logits in a way that the patch did not foresee: {sent[index]:g} became "
            f"{seen[index]:g}, not {expected[index]:g}. Do not use this call's loss or gradients. {WAY_OUT}"
        )


def has_other_inputs(seen: torch.Tensor, head: Any) -> bool:
    """Whether `seen` owes a gradient to anything but the node `head`. The link passes on zeros, so that would be lost.

    A learned scale that is still 1 is such an input.
    """
    ahead, visited = [seen.grad_fn], {head}
    while ahead:
        node = ahead.pop()
        if node is not None and node not in visited:
            if not node.next_functions:
                return True
            visited.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
    return False
