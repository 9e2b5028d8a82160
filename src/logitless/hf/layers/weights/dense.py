"""The weight of a plain `nn.Linear`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from logitless.compat.modules import stored
from logitless.hf.hooks import Trust, require_stock_linear
from logitless.hf.snapshot import Snapshot
from logitless.ops.layers.weights import Dense

KEEPS_DTYPE = False


def accepts(module: Any, snapshot: Snapshot, x: Tensor) -> bool:
    # Not a subclass: a parametrization makes one, whose weight is computed on each read.
    if snapshot.field(module, "__class__") is not nn.Linear:
        return False
    require_stock_linear(module, "a projection", Trust.NOBODY, snapshot)
    return True


def read(module: Any, cast: Callable[[Any], Any]) -> tuple[Dense, Tensor | None]:
    bias = stored(module, "bias")
    return Dense(cast(stored(module, "weight"))), None if bias is None else cast(bias)
