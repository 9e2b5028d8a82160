"""Watching each op of one eager pass for what a graph cannot repeat.

Some of that would only fail the capture. The rest would be frozen into it in silence: a number drawn on the host, the
address of host memory, or a gradient for a tensor that is no parameter.
"""

import contextlib
import pickle
import random
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitless.compat.autograd import tensors_in
from logitless.compat.dispatch import TorchDispatchMode, WithoutStorage, copies, written_arguments
from logitless.hf.snapshot import Memo

_INDEXING = "aten.index.", "aten.index_put"


class Unrecordable(Exception):
    """Not `Unsupported`, which the swapped layers would catch."""


class Rehearsal(TorchDispatchMode):
    """`weights` are kept alive by others, and `trainable` are the only tensors that may get a gradient."""

    def __init__(self, device: torch.device, weights: Sequence[Tensor], trainable: Sequence[Tensor]) -> None:
        super().__init__()
        self.device, self._weights, self._trainable = device, set(map(_address, weights)), set(map(_address, trainable))
        self._originals = [each for each in weights if each.requires_grad]
        self._made: set[int] = set()
        self.others: dict[int, Tensor] = {}
        """What else was read, such as a cached constant. A graph must keep it, since its owner may not."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state = _host_random_state()
        with contextlib.ExitStack() as hooks:
            for each in self._originals:  # An op cannot tell them from their aliases, which have the same address.
                hooks.enter_context(each.register_hook(_refuse_gradient))
            with self:
                yield
        if _host_random_state() != state:
            raise Unrecordable("a layer draws random numbers on the host")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [each for each in tensors_in([args, kwargs]) if each.numel()]
        if any(isinstance(each, WithoutStorage) for each in inputs):
            _refuse("4-bit experts are not fused, and so are decoded by the model's own code")
        if _reads_values(op, args, kwargs):
            _refuse(f"a layer reads from the device, in {op}")
        if op is torch.ops.aten.lift_fresh.default:  # That is `torch.tensor`.
            if any(each.device.type != "cpu" for each in inputs):
                _refuse("a layer copies between the host and the device")
            self._made.update(map(_address, inputs))
        if any(self._is_older(each) for each in tensors_in(written_arguments(op, args, kwargs)) if each.numel()):
            _refuse(f"a layer changes a tensor that outlasts its call, in {op}")
        older = list(filter(self._is_older, inputs))
        if older and all(each.device != self.device for each in inputs) and not copies(op):
            return op(*args, **kwargs)  # As on a generator's state. The result counts as older too.
        for each in older:
            self._note_older(each)
        result = op(*args, **kwargs)
        outputs = [each for each in tensors_in(result) if each.numel()]
        self._made.update({*map(_address, outputs)}.difference(map(_address, inputs)))
        if copies(op) and len({each.device for each in inputs + outputs}) > 1:
            _refuse("a layer copies between the host and the device")
        if torch.Tag.nondeterministic_seeded in op.tags and outputs and outputs[0].device != self.device:
            _refuse("a layer draws random numbers on the host")
        return result

    def _is_older(self, tensor: Tensor) -> bool:
        return _address(tensor) not in self._made

    def _note_older(self, tensor: Tensor) -> None:
        address = _address(tensor)
        if tensor.device != self.device:
            _refuse("a layer reads a tensor from the host or another device")
        if tensor.requires_grad and address not in self._trainable:
            _refuse("a tensor that is not among the decoder's parameters needs a gradient")
        if address not in self._weights:
            self.others[address] = tensor


def _refuse(reason: str) -> None:
    """Let an examination's ops pass. A layer may be probed at any call, and the next one only finds the verdict."""
    if not any(frame.f_code is Memo.get.__code__ for frame, _ in traceback.walk_stack(None)):
        raise Unrecordable(reason)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _refuse_gradient(gradient: Tensor) -> None:
    raise Unrecordable("a layer reaches a tensor that needs a gradient other than through its module's parameters")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether the host has to wait for the op, to learn its result or that result's shape."""
    if str(op).startswith(_INDEXING):
        return any(each.dtype == torch.bool for each in tensors_in(args[1]))
    has_size = kwargs.get("output_size") is not None
    return torch.Tag.data_dependent_output in op.tags or (torch.Tag.dynamic_output_shape in op.tags and not has_size)
