"""The ways in which a module can hold a projection's weight. Each has one file here and one entry in `READERS`."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from logitless.hf.layers.weights import dense, four_bit
from logitless.hf.snapshot import Snapshot
from logitless.ops.layers.weights import Weight


class Reader(Protocol):
    @property
    def KEEPS_DTYPE(self) -> bool:
        """Whether the module's output has its input's dtype even under autocast."""

    def accepts(self, module: Any, snapshot: Snapshot, x: Tensor) -> bool:
        """Tell whether the module's forward is this kind's matmul plus its bias, and note what that rests on.

        The verdict is for inputs of x's dtype and device, under the autocast that is active.
        """

    def read(self, module: Any, cast: Callable[[Any], Any]) -> tuple[Weight, Tensor | None]:
        """Take the weight and bias for one call, or raise `Unsupported`. `cast` gives a tensor the call's dtype."""


READERS: list[Reader] = [dense, four_bit]
