"""The marks that DeepSpeed leaves on a parameter. One without them counts as unmanaged."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def is_managed_by_deepspeed(parameter: Tensor) -> bool:
    """Tell whether ZeRO partitions the parameter (stage 3) or its optimizer state (stages 1 and 2)."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def gathering_groups(parameters: Iterable[Tensor]) -> list[Any]:
    """List the process groups over which ZeRO-3 gathers these parameters for each use. None is the default group."""
    return list(dict.fromkeys(getattr(each, "ds_process_group", None) for each in parameters if hasattr(each, "ds_id")))
