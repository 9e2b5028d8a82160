"""How the layer kernels take a tensor with LoRA's update. This file needs no Triton."""

from typing import NamedTuple

from torch import Tensor


class Sum(NamedTuple):
    """`base + down @ up * scale`, not yet added. `down` is `[..., rank]` and `up` is `[rank, width]`, of one dtype."""

    base: Tensor
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return 0 if self.up is None else self.up.shape[0]

    def halves(self) -> list["Sum"]:
        ups = (None, None) if self.up is None else self.up.chunk(2, 1)
        return [Sum(base, self.down, up, self.scale) for base, up in zip(self.base.chunk(2, -1), ups, strict=True)]
