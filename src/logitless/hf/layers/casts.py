"""Casting LoRA's fp32 factors for autocast: all of a model's in one launch, and not again in a recomputation.

No cast outlives its call's graph, since an optimizer may change a parameter without a trace.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat import modules
from logitless.compat.autograd import copy_each, count_dispatch_modes, is_checkpointed, is_in_backward, version
from logitless.compat.modules import is_sharded
from logitless.hf import peft
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.snapshot import Memo, Snapshot
from logitless.ops.layers.parameters import stand_in

Factors = dict[nn.Module, None]
"""The modules of A and B, as an ordered set."""


class _Pending:
    """The checkpointed forwards that have cast one factor. It lives as long as any of their casts."""

    only: Callable[[], Tensor | None]
    """The cast, if there was one such forward. Between two, the factor may have been swapped through `.data`."""


_pending: weakref.WeakValueDictionary[tuple[Any, ...], _Pending] = weakref.WeakValueDictionary()


class JointCast:
    """The casts of one forward of a model. It casts ahead the factors that the last forward used."""

    def __init__(self, model: nn.Module, memo: Memo) -> None:
        self.model, self.memo, self.used = model, memo, Factors()
        self.casts: dict[tuple[Any, ...], Tensor] | None = None

    def take(self, factor: nn.Module, key: tuple[Any, ...], dtype: torch.dtype) -> Tensor | None:
        """Hand out the factor's cast, if it was made ahead and is still right, and note it for the next forward."""
        if self.casts is None:
            self.casts = {}
            with contextlib.suppress(Unsupported):
                self.used = self.memo.get("factors to cast", functools.partial(_require_left_alone, self.model))
                self.casts = _cast_together(self.used, dtype)
                self.used.clear()
        self.used[factor] = None
        return self.casts.pop(key, None)

    def restart(self) -> None:
        """Begin another forward within the same call."""
        self.casts = None


def cast_factor(factor: nn.Module, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
    """Return a stand-in in `dtype` for the factor's weight. See `ops/layers/parameters.py`."""
    key, cast, is_recomputed = _key(parameter, dtype), None, is_in_backward()
    if not count_dispatch_modes():  # Selective checkpointing must see the same ops in both passes.
        if is_recomputed:
            cast = pending.only() if is_checkpointed() and (pending := _pending.get(key)) else None
        elif local.call is not None and local.call.casts is not None:
            cast = local.call.casts.take(factor, key, dtype)
    if cast is None:
        cast = stand_in(parameter.detach().to(dtype), parameter)
    if not is_recomputed and is_checkpointed():
        _keep_for_recomputation(key, cast)
    return cast


def _keep_for_recomputation(key: tuple[Any, ...], cast: Tensor) -> None:
    pending = cast.__dict__["pending"] = _pending.setdefault(key, first := _Pending())
    pending.only = weakref.ref(cast) if pending is first else lambda: None


def _key(parameter: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """A cast keeps its parameter alive, so the id is not reused."""
    return id(parameter), version(parameter), parameter.data_ptr(), dtype


def _cast_together(factors: Factors, dtype: torch.dtype) -> dict[tuple[Any, ...], Tensor]:
    parameters = [each for factor in list(factors) if type(each := modules.stored(factor, "weight")) is nn.Parameter]
    with torch.no_grad():
        casts = [torch.empty_like(each, dtype=dtype) for each in parameters]
        copy_each(casts, parameters)
    return {_key(each, dtype): stand_in(cast, each) for cast, each in zip(casts, parameters, strict=True)}


def _require_left_alone(model: nn.Module, snapshot: Snapshot) -> Factors:
    """Refuse if an engine or a hook around the projections could change a factor between its cast and its use."""
    pending = [model]
    while pending:
        if is_sharded(module := pending.pop()):
            raise Unsupported("its weights are sharded")
        inner = [each for each in modules.children(module).values() if each is not None]
        if inner and module is not model and not modules.is_container(module):
            require_unhooked(module, "a layer", Trust.REPLAY, snapshot)
        pending += [each for each in inner if not peft.is_lora(each)]
    return {}
