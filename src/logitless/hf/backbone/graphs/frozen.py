"""All that a graph takes for granted: the decoder's code and settings, and where its tensors lie."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from logitless.compat import modules
from logitless.compat.autograd import (
    count_dispatch_modes,
    has_storage,
    is_in_backward,
    may_be_recomputed,
    may_hook_saving,
)
from logitless.compat.dispatch import WithoutStorage
from logitless.compat.modules import is_sharded
from logitless.hf import binding
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_stock_sdpa, require_unhooked
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import autocast_dtype, forced_route

_DEPTH = 4
_OPAQUE = type, types.ModuleType, types.FunctionType, nn.Module
_FORM = attrgetter("dtype", "shape")


def mode_of(model: nn.Module, device: torch.device) -> Hashable:
    """Return what chooses kernels from outside the model. Each value has graphs of its own."""
    # A reentrant checkpoint's recomputation is eager. So is its forward, or their dropout masks could differ.
    is_checkpointed = is_in_backward() or (may_be_recomputed() and not torch.is_grad_enabled())
    if count_dispatch_modes() or not may_hook_saving() or is_checkpointed or torch.is_anomaly_enabled():
        raise Unsupported("a dispatch mode, saved-tensor hooks, an outer checkpoint or anomaly detection is active")
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        model.training,
        torch.is_grad_enabled(),
        device,
        autocast_dtype(device),
        forced_route(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32,
        (matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def require_replayable(model: Any, snapshot: Snapshot) -> None:
    """Refuse unless nothing but the modules' own code runs in the decoder, on weights that stay where they are."""
    require_stock_sdpa(snapshot)
    exempt = {model, model.get_input_embeddings(), *model.get_output_embeddings().modules()}
    for name, module in model.named_modules():
        snapshot.contents(modules.children(module))
        if is_sharded(module):
            raise Unsupported("its weights are sharded")
        if module not in exempt:
            require_unhooked(module, name, Trust.REPLAY, snapshot)


def require_flat_embedding(embedding: nn.Module, snapshot: Snapshot) -> None:
    """Its hooks run on each call, so they are no part of a recording. TRL adds one in every step."""
    require_unhooked(embedding, "the embedding", Trust.REPLAY, snapshot)


class Weights:
    """Every tensor that the backbone's modules lead to. Making this notes those modules' attributes in `snapshot`."""

    def __init__(self, model: Any, backbone: nn.Module, device: torch.device, snapshot: Snapshot) -> None:
        self.device, self._modules = device, list(backbone.modules())
        self.embedding: nn.Module = model.get_input_embeddings()
        if self.embedding not in self._modules:
            raise Unsupported("the embedding is not a part of the decoder")
        found: dict[int, Any] = {}
        for module in self._modules:
            snapshot.size(state := vars(module))
            for name in [name for name in state if _may_be_read(name)]:
                _note(snapshot.item(state, name), snapshot, found, _DEPTH)
        self.tensors = [t for t in found.values() if isinstance(t, Tensor) and not isinstance(t, WithoutStorage)]
        if not all(has_storage(each) and not hasattr(each, "__tensor_flatten__") for each in self.tensors):
            raise Unsupported("a weight is sharded, or is a tensor subclass that wraps others")
        self._places = self._locate()
        self._checkpointed = [vars(each) for each in self._modules if modules.CHECKPOINT_FUNCTION in vars(each)]
        self._checkpoints = self._describe_checkpoints()
        snapshot.field(self, "are_in_place")
        snapshot.field(self, "are_checkpointed_as_before")
        parameters = list(backbone.parameters())
        self.trainable = [each for each in parameters if snapshot.field(each, "requires_grad")]
        if any(each.device != device for each in parameters):
            raise Unsupported("its weights are offloaded, or spread over several devices")
        if any(type(each) is not nn.Parameter for each in self.trainable):
            raise Unsupported("a trained weight is not a plain parameter")

    @property
    def are_in_place(self) -> bool:
        """The tensors are kept and not their storage, so that moving the model off the GPU frees that."""
        return self._locate() == self._places

    @property
    def are_checkpointed_as_before(self) -> bool:
        """By value, since TRL switches checkpointing off and on in every step, which makes new partial functions."""
        return self._describe_checkpoints() == self._checkpoints

    def _describe_checkpoints(self) -> list[Any]:
        found = [each[modules.CHECKPOINT_FUNCTION] for each in self._checkpointed]
        return [(f.func, f.args, dict(f.keywords)) if isinstance(f, functools.partial) else f for f in found]

    def _locate(self) -> list[list[Any]]:
        return [list(map(read, self.tensors)) for read in (Tensor.data_ptr, Tensor.stride, _FORM)]

    @contextlib.contextmanager
    def aliased(self) -> Iterator[list[nn.Parameter]]:
        """Put new parameters on the same memory in place of the trainable ones, and yield them.

        A recording's backward then touches no `.grad` and runs no hook. Nor does it meet DDP's autograd nodes, which
        belong to another stream and would break the capture.
        """
        aliases = {id(each): nn.Parameter(each.detach()) for each in self.trainable}
        tables = [vars(module)[modules.PARAMETERS] for module in self._modules]
        with _replaced([(t, name, aliases[id(p)]) for t in tables for name, p in t.items() if id(p) in aliases]):
            yield list(aliases.values())

    @contextlib.contextmanager
    def embedding_with(self, look_up: Callable[..., Tensor]) -> Iterator[None]:
        """Have `look_up` answer the embedding's calls, in place of its hooks and its forward."""
        state = vars(self.embedding)
        try:
            state[modules.COMPILED_CALL] = look_up
            yield
        finally:
            del state[modules.COMPILED_CALL]

    def without_saved_random_state(self) -> contextlib.AbstractContextManager[None]:
        """For a decoder that draws nothing. Older versions of torch cannot save the generator during a capture."""
        key = modules.CHECKPOINT_FUNCTION
        states = [each for each in self._checkpointed if getattr(each[key], "func", None) is checkpoint]
        return _replaced([(each, key, functools.partial(each[key], preserve_rng_state=False)) for each in states])


@contextlib.contextmanager
def _replaced(changes: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    originals = [(table, key, table[key]) for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        yield
    finally:
        for table, key, value in originals:
            table[key] = value


def _may_be_read(name: str) -> bool:
    """Leave out what is noted in another way, and the methods that each `bind` makes anew."""
    others = "__", modules.REPLICATE, modules.CHECKPOINT_FUNCTION, binding.INNER
    return not name.startswith(others) and not modules.keeps_hooks(name)


def _note(value: Any, snapshot: Snapshot, found: dict[int, Any], depth: int) -> None:
    """Note what `value` holds, down to a 4-bit weight's nested scales."""
    if isinstance(value, (int, float, str, type(None), *_OPAQUE)) or id(value) in found:
        return
    found[id(value)] = value
    if isinstance(value, dict | list):
        inner = snapshot.contents(value)
    elif isinstance(value, tuple | set):
        snapshot.size(value)
        inner = list(value)
    elif type(value) in (Tensor, nn.Parameter):
        return
    elif type(value).__module__.startswith(("logitless.", "logging")) and not isinstance(value, Tensor):
        return  # Not 4-bit experts, whose codes a graph reads.
    else:
        inner = snapshot.contents(vars(value)) if type(getattr(value, "__dict__", None)) is dict else []
    for each in inner if depth else ():
        _note(each, snapshot, found, depth - 1)
