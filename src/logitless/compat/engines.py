"""The marks that DeepSpeed leaves on a parameter. One without them counts as unmanaged."""

from torch import Tensor


def is_managed_by_deepspeed(parameter: Tensor) -> bool:
    """Tell whether ZeRO partitions the parameter (stage 3) or its optimizer state (stages 1 and 2)."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")
