"""How the layer kernels take a tensor with LoRA's update. This file needs no Triton."""

from typing import NamedTuple

from torch import Tensor


class Sum(NamedTuple):
    """`base + down @ up.T * scale`, not yet added. `down` is `[..., rank]` and `up` is `[width, rank]`."""

    base: Tensor
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0

    def halves(self) -> list["Sum"]:
        ups = (None, None) if self.up is None else self.up.chunk(2)
        return [Sum(base, self.down, up, self.scale) for base, up in zip(self.base.chunk(2, -1), ups, strict=True)]
