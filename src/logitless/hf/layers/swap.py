"""What is kept on a swapped layer, and the choice on each call between our op and the stock forward."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from logitless.compat.autograd import is_in_backward, may_be_recomputed
from logitless.hf import binding
from logitless.hf.context import local
from logitless.hf.errors import Hooked, Unsupported
from logitless.hf.hooks import Trust, require_no_mode, require_own_forward
from logitless.hf.report import Report
from logitless.hf.snapshot import Memo, Snapshot
from logitless.ops.backend import autocast_dtype, is_traced, triton_unsupported_reason

SWAP = f"{binding.PREFIX}_swap"
Verdict = TypeVar("Verdict")
Run = Callable[["Swap", Any, tuple[Any, ...], dict[str, Any]], Any]
"""Computes a layer's call with our op, or raises `Unsupported` before it has done anything."""


class Swap:
    def __init__(self, module: nn.Module, kind: str, run: Run, report: Report) -> None:
        self.module: Any = module
        """What is examined. nn.DataParallel calls replicas, which share its code and hooks and last for one call."""
        self.kind, self.run, self.report, self.memo = kind, run, report, Memo()
        # A hook may be gone when checkpointing recomputes, which must take the forward's path. So these stay set.
        self.stock_since: str | None = None
        self.unjoined_since: str | None = None
        self.drew_masks = False
        """Whether the last call that checkpointing may repeat had our dropout masks."""
        self.group: Swap | None = None
        """On an attention module, that of its q, k and v as one op."""

    def probe(
        self, x: Tensor, key: Hashable, probe: Callable[..., Verdict], *arguments: Any, into: Snapshot | None = None
    ) -> Verdict:
        """Return the verdict of `probe(module, snapshot, *arguments, autocast=...)` for calls with an input like x."""
        device = x.device
        autocast = autocast_dtype(device)

        def examine(snapshot: Snapshot) -> Verdict:
            reason = triton_unsupported_reason(device, x.dtype)
            self.report.layer_route = "triton" if reason is None else f"torch, as {reason}"
            require_own_forward(self.module, "the layer", Trust.ENGINES, snapshot, outer=False)
            return probe(self.module, snapshot, *arguments, autocast=(device.type, autocast))

        return self.memo.get((key, device, x.dtype, autocast, self.module.training), examine, into)

    def count(self) -> None:
        self.report.count(self.report.layer_calls, self.kind)

    def note_masks(self, drew: bool) -> None:
        if may_be_recomputed() and not is_in_backward():
            self.drew_masks = drew

    def give_up_masks(self, error: Unsupported) -> None:
        """PEFT draws other masks from the same seed, and reentrant checkpointing compares nothing."""
        if self.drew_masks and is_in_backward():
            raise RuntimeError(
                f"LoRA's dropout cannot be recomputed, as the model has changed since the forward pass: {error}. "
                "Make that change between steps."
            )
        self.note_masks(False)

    def fall_back(self, error: Unsupported) -> None:
        self.give_up_masks(error)
        self.stock_since = self.stock_since or lasting_reason(error)
        self.report.count(self.report.layer_fallbacks, f"{self.kind}: {error}")

    def require_unhooked(self) -> None:
        if self.stock_since is not None:
            raise Unsupported(self.stock_since)
        require_no_mode()


def lasting_reason(error: Unsupported) -> str | None:
    lasts = isinstance(error, Hooked) and may_be_recomputed()
    return f"earlier, {error}; patch again once that is gone" if lasts else None


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The handler of every swapped layer.

    torch.compile does better with the stock formulas, and inference, `generate` with it, keeps its exact results.
    A checkpointed layer runs again in another thread, and must get the same answer: there gradients are on.
    """
    is_wanted = not is_traced() and (module.training or torch.is_grad_enabled() or local.call is not None)
    if is_wanted and (swap := module.__dict__.get(SWAP)) is not None:
        try:
            swap.require_unhooked()
            return swap.run(swap, module, args, kwargs)
        except Unsupported as error:
            swap.fall_back(error)
    return binding.call_inner(module, *args, **kwargs)


def is_plain(tensor: Any) -> bool:
    """A subclass, such as DTensor, has arithmetic of its own."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point() and not tensor.is_meta


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if len(args) != 1 or kwargs or not is_plain(args[0]) or not args[0].dim():
        raise Unsupported("it is not called with one plain tensor")
    return args[0]
