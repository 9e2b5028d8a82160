"""What a model does to its logits between the head and the loss, and the check on every call that it still does.

The placeholder logits hold known values. After the model's own code has run on them, they show what would have been
done to real logits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from logitless.compat.autograd import after_backward

WAY_OUT = "Pass skip_logits=False or call logitless.unpatch(model) to use the stock head."
_SPAN = 64.0


class LogitTransform(NamedTuple):
    """`softcap * tanh(scale * logits[..., :width] / softcap)`, and how the forward calls its loss."""

    scale: float = 1.0
    softcap: float | None = None
    width: int | None = None
    shifts: bool = True
    """False where the labels are already aligned with the logits."""
    passed_on: tuple[str, ...] = ("ignore_index", "num_items_in_batch")
    """The keywords that the forward hands to its loss. Some forwards drop them, and then so do we."""

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits[..., : self.width] * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def terms(self) -> list[str]:
        terms = [f"scale {self.scale:g}"] if self.scale != 1 else []
        terms += [f"soft-cap {self.softcap:g}"] if self.softcap is not None else []
        return terms + ([f"first {self.width} entries"] if self.width is not None else [])


def placeholder_values(count: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Make values that are small and large beside any soft-cap in use, and differ from token to token."""
    return torch.linspace(-_SPAN, _SPAN, count, device=device, dtype=torch.float32).to(dtype)


def depend_and_check(
    loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, expected: LogitTransform | None, *, wait: bool
) -> torch.Tensor:
    """Add an autograd edge from `loss` to `seen`, which the model made of the placeholder's values `sent`.

    The edge makes FSDP's and ZeRO's backward hooks gather the weight before the fused op's backward pass runs.
    `seen` is also compared with the `expected` transform, if there is one. With `wait` that is done now. Otherwise it
    is done when the backward pass ends: before any optimiser step, and with the whole pass queued on the GPU.
    """
    if wait and expected is not None:
        loss = _Checked.apply(loss, sent, seen.detach(), expected)
    return _Depend.apply(loss, sent, seen, None if wait else expected) if seen.requires_grad else loss


class _Checked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, transform: LogitTransform
    ) -> torch.Tensor:
        return _check(loss, sent, seen, transform.scale, transform.softcap, False)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, None, None


class _Depend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, transform: LogitTransform | None
    ) -> torch.Tensor:
        ctx.transform = transform
        ctx.save_for_backward(sent, seen)
        return loss.clone()  # Callers scale the loss in place, which a view would forbid.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sent, seen = ctx.saved_tensors
        if ctx.transform is not None:
            gradient = _check(gradient, sent, seen.detach(), ctx.transform.scale, ctx.transform.softcap, True)
        return gradient, None, torch.zeros_like(seen), None


# An op of its own, so that a compiled graph runs it as it stands. It returns a copy of `carrier` to stay in the graph.
@torch.library.custom_op("logitless::check_transform", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _check(
    carrier: torch.Tensor, sent: torch.Tensor, seen: torch.Tensor, scale: float, softcap: float | None, later: bool
) -> torch.Tensor:
    compare = functools.partial(_compare, _fetch(sent), _fetch(seen), LogitTransform(scale, softcap))
    if later:
        after_backward(compare)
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


def _compare(
    fetch_sent: Callable[[], torch.Tensor], fetch_seen: Callable[[], torch.Tensor], transform: LogitTransform
) -> None:
    sent, seen = fetch_sent().flatten(), fetch_seen().flatten()
    # A scale and a soft-cap are at most four roundings of half a unit each, in the coarser of the two dtypes.
    coarse = max(torch.finfo(sent.dtype), torch.finfo(seen.dtype), key=lambda info: info.eps)
    expected = transform.apply(sent.float())
    close = torch.isclose(seen.float(), expected, rtol=max(2.5 * coarse.eps, 1e-5), atol=coarse.tiny)
    if not close.all():
        index = int(close.logical_not().nonzero()[0])
        raise RuntimeError(
            f"logitless: the model changed its logits in a way that the patch did not foresee: {sent[index]:g} became "
            f"{seen[index]:g}, not {expected[index]:g}. Do not use this call's loss or gradients. {WAY_OUT}"
        )


def has_other_inputs(seen: torch.Tensor, head: Any) -> bool:
    """Tell whether `seen` owes a gradient to anything but the node `head`, as to a learned scale that is still 1.

    The placeholder passes on zeros, so that gradient would be lost.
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


def same_values(tensor: Any, original: torch.Tensor) -> bool:
    """Tell, without reading a value, whether `tensor` is `original` or a plain view of all of it."""
    if tensor is original:
        return True
    return (
        type(tensor) is type(original) is torch.Tensor
        and (tensor.device, tensor.dtype, tensor.numel()) == (original.device, original.dtype, original.numel())
        and tensor.data_ptr() == original.data_ptr()
        and tensor.is_contiguous()
        and original.is_contiguous()
    )
