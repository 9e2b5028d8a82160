"""What DeepSpeed keeps on parameters and in its own modules. A parameter without its marks counts as unmanaged."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def is_gathered(parameter: Tensor) -> bool:
    """Tell whether ZeRO-3 partitions the parameter, and gathers it for each use."""
    return hasattr(parameter, "ds_id")


def is_partitioned(parameter: Tensor) -> bool:
    """Tell whether ZeRO-1 or ZeRO-2 partitions the parameter's optimizer state."""
    return hasattr(parameter, "_hp_mapping")


def gathering_groups(parameters: Iterable[Tensor]) -> list[Any]:
    """List the process groups over which ZeRO-3 gathers these parameters. None is the default group."""
    return list(dict.fromkeys(getattr(each, "ds_process_group", None) for each in filter(is_gathered, parameters)))


def gradient_part(weight: Any) -> Tensor | None:
    """Return the flat part that this rank has reduced, if any. ZeRO's public way would gather the whole."""
    mapping = weight._hp_mapping
    if mapping is None:
        return None
    part, address = mapping.get_lp_grad_fragment(weight._index_in_param_group).flatten(), mapping.lp_fragment_address
    return part.narrow(0, address.start, address.numel) if part.numel() == weight.numel() else part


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
