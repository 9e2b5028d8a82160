"""An attention module's q, k and v projections as one op, though its own forward calls them one by one.

The first of those calls computes all three, and the others find their results waiting. A result is handed over only
for the very input that it was computed from, unchanged and in the same mode, and none outlives the attention's call.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.autograd import saving_hooks, version
from logitless.compat.modules import children
from logitless.hf import peft
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.layers import projections
from logitless.hf.layers.swap import SWAP, Swap
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import autocast_dtype
from logitless.ops.layers.linear import linears

KIND = "qkv"
NAMES = "q_proj", "k_proj", "v_proj"
Waiting = dict[nn.Module, tuple[Tensor, tuple[Any, ...], Tensor] | None]
"""For each projection, the input, its stamp and the result, or None where there is nothing more to hand over."""


class _Local(threading.local):
    call: tuple[Any, Waiting] | None = None
    """The running attention module's mode at its start, and what is waiting, which is empty until it projects."""


current = _Local()


def new_call() -> tuple[Any, Waiting]:
    return _mode(), {}


def project(swap: Swap, layer: nn.Module, x: Tensor) -> Tensor | None:
    """Return the result of a swapped projection's call, or None if that has to compute its own."""
    if current.call is None or (attention := local.attention) is None or current.call[0] != _mode():
        return None
    if not (waiting := current.call[1]):
        _project_all(attention, layer, x, waiting)
    if (found := waiting.get(layer)) is None:
        return None
    waiting[layer] = None
    if found[0] is not x or found[1] != _stamp(x):
        return None
    swap.count()
    swap.report.count(swap.report.joined_calls, swap.kind)
    return found[2]


def _mode() -> tuple[Any, ...]:
    """A checkpoint inside the attention's forward changes this, and repeats its part outside that forward."""
    return torch.is_grad_enabled(), saving_hooks()


def _stamp(x: Tensor) -> tuple[Any, ...]:
    return version(x), autocast_dtype(x.device)


def _project_all(attention: Swap, first: nn.Module, x: Tensor, waiting: Waiting) -> None:
    found = [each for each in map(children(attention.module).get, NAMES) if each is not None and SWAP in each.__dict__]
    adapters = [peft.active_adapters(each) if peft.is_lora(each) else None for each in found]
    # A LoRA layer with no adapter at work only calls its base.
    layers = tuple([layer for layer, names in zip(found, adapters, strict=True) if names is None or names])
    if len(layers) < 2 or first not in layers or version(x) is None:
        return
    waiting[first] = None
    if attention.group is None:
        attention.group = Swap(attention.module, KIND, attention.run, attention.report)
    key = layers, tuple(adapters)
    if (joined := projections.join(attention.group, attention.module, x, key, _find_sources, layers)) is not None:
        stamp = _stamp(x)
        for layer, y in zip(layers, linears(joined.x, joined.projections, joined.guard), strict=True):
            waiting[layer] = x, stamp, y if joined.dtype is None else y.to(joined.dtype)


def _find_sources(_: Any, snapshot: Snapshot, x: Tensor, layers: Sequence[Any], **options: Any) -> list[Any]:
    sources = [projections.find_source(layer, x, snapshot) for layer in layers]
    if len({each.base.in_features for each in sources}) > 1:
        raise Unsupported("its projections differ in the width of their inputs")
    return sources
