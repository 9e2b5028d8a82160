"""What ZeRO-3 keeps on parameters and in its own modules."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return the shape that the parameter has when it is gathered."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


@contextlib.contextmanager
def outside_zero_init() -> Iterator[None]:
    """Suspend `deepspeed.zero.Init`, within which torch would make every tensor on the GPU and in 16 bits."""
    zero: Any = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if not hasattr(zero, "shutdown_init_context"):
        yield
        return
    zero.shutdown_init_context()
    try:
        yield
    finally:
        zero.restore_init_context()
