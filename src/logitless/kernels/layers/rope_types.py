"""The forms that a rotary embedding takes. This file needs no Triton."""

from typing import NamedTuple

import torch


class Rotation(NamedTuple):
    heads_first: bool
    """`[batch, heads, length, width]` rather than `[batch, length, heads, width]`."""
    interleaved: bool
    """Whether a channel of the input is paired with its neighbour, and not with the one half way along."""
    dtypes: tuple[torch.dtype, ...]
    """Of the results."""
    stepwise: bool = False
    """Round the two products to that dtype before adding them."""
    regroups: bool = False
    """Whether neighbours in the input come out half way apart, as in DeepSeek-V3."""
    per_pair: bool = False
    """Whether cos and sin have one entry for each pair, and not one for each channel of the output."""
