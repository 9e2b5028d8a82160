"""Noticing that a saved tensor was changed in place, which autograd does not under checkpointing or offloading.

It matters where we save a tensor itself and the stock layer saves a wider copy, so that such a change is legal there.
"""

from torch import Tensor


class Witness:
    def __init__(self, tensor: Tensor, kind: str) -> None:
        self.kind, self.counter = kind, None
        if not tensor.is_inference():
            # It shares the tensor's count of changes, but not its memory.
            self.counter = tensor.detach()
            self.counter.data = tensor.new_empty(0)
            self.version = self.counter._version

    def check(self) -> None:
        if self.counter is not None and self.counter._version != self.version:
            raise RuntimeError(
                f"logitless: the input of {self.kind} was changed in place, and its backward pass needs it as it was. "
                f"Change a copy, or leave {self.kind!r} out of the `layers` given to logitless.patch."
            )
