"""The ways in which a module can hold a projection's weight. Each has one file here and one entry in `READERS`."""

from collections.abc import Callable
from typing import Any, Protocol

from logitless.hf.layers.weights import dense
from logitless.hf.snapshot import Snapshot
from logitless.ops.layers.weights import Weight


class Reader(Protocol):
    def accepts(self, module: Any, snapshot: Snapshot) -> bool:
        """Tell whether the module's forward is this kind's matmul plus its bias, and note what that rests on."""

    def read(self, module: Any, cast: Callable[[Any], Any]) -> Weight:
        """Take the weight for one call, or raise `Unsupported`. `cast` gives a plain tensor the call's dtype."""


READERS: list[Reader] = [dense]
