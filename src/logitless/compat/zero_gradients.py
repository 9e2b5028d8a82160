"""A rank's part of a gradient under ZeRO-1 and ZeRO-2, whose public way would gather the whole on every step."""

from typing import Any

import torch


def is_partitioned(weight: Any) -> bool:
    return hasattr(weight, "_hp_mapping")


def gradient_part(weight: Any) -> torch.Tensor | None:
    """Return the flat part that this rank has reduced, or None if it has no part of this weight."""
    mapping = weight._hp_mapping
    if mapping is None:
        return None
    part, address = mapping.get_lp_grad_fragment(weight._index_in_param_group).flatten(), mapping.lp_fragment_address
    return part.narrow(0, address.start, address.numel) if part.numel() == weight.numel() else part
