"""How the layer kernels take a tensor with LoRA's update. This file needs no Triton."""

from typing import NamedTuple

from torch import Tensor


class LoraOutput(NamedTuple):
    """`base + xa @ lora_b.T * scale`, not yet added. `xa` is `[..., rank]` and `lora_b` is `[width, rank]`."""

    base: Tensor
    xa: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0

    def halves(self) -> list["LoraOutput"]:
        halves = (None, None) if self.lora_b is None else self.lora_b.chunk(2)
        return [
            LoraOutput(base, self.xa, lora_b, self.scale)
            for base, lora_b in zip(self.base.chunk(2, -1), halves, strict=True)
        ]
