"""Counting what a layer saves, during a forward in which checkpointing throws all of that away. So it costs nothing."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat import autograd
from logitless.compat.dispatch import WithoutStorage
from logitless.hf.backbone.memory.sizes import Sample


class Tally:
    """`given` holds the layer's arguments. Those exist anyway, as do its weights."""

    def __init__(self, layer: nn.Module, given: Any) -> None:
        weights = [*layer.parameters(), *layer.buffers()]
        self._weight_sizes = {each.numel() for each in weights if each.dim() > 1}
        # By identity and not by address, which the next tensor may have too.
        storages = map(_storage, weights + autograd.tensors_in(given))
        self._seen = weakref.WeakSet(each for each in storages if each is not None)
        self._saved: list[tuple[int, bool]] = []
        self._has_counted = False

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Pass each saved tensor on to checkpointing's hooks, which must be the innermost."""
        inner, unpack = autograd.saving_hooks()
        self._has_counted = inner is not None

        def pack(tensor: Tensor) -> Any:
            if (storage := _storage(tensor)) is not None and storage not in self._seen:
                self._seen.add(storage)
                self._saved.append((storage.nbytes(), tensor.numel() in self._weight_sizes))
            return inner(tensor)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack) if inner else contextlib.nullcontext():
            yield

    def sample(self, hidden: Tensor, width: int, mlp: int, is_tiled: bool) -> Sample | None:
        """`mlp` is the bytes of a joined MLP's gate and up, which were not saved if it `is_tiled`."""
        if not self._has_counted:
            return None
        kept = sum(size for size, _ in self._saved) + hidden.nbytes + (mlp if is_tiled else 0)
        fixed = sum(size for size, is_like_a_weight in self._saved if is_like_a_weight)
        # A weight's copy is among these, since its gradient is as large.
        largest = max((size for size, _ in self._saved if size not in (mlp, mlp // 2)), default=0)
        return Sample(hidden.shape[:-1].numel(), width, kept, fixed, largest, mlp)


def _storage(tensor: Tensor) -> Any:
    is_wrapper = isinstance(tensor, WithoutStorage) or hasattr(tensor, "__tensor_flatten__")
    return tensor.untyped_storage() if autograd.has_storage(tensor) and not is_wrapper else None
