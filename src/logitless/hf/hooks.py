"""Whose code runs around a module's call, and whose may."""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.jit import ScriptModule

from logitless.compat import modules
from logitless.compat.autograd import function_modes
from logitless.hf import binding
from logitless.hf.errors import Hooked, Unsupported
from logitless.hf.snapshot import Snapshot

OURS = "logitless.hf."
_ENGINES = ("accelerate.hooks", "deepspeed.", "torch.distributed.fsdp.")
_TENSOR_PARALLEL = ("torch.distributed.tensor.", "transformers.distributed.", "transformers.integrations.tensor_par")
# They collect hidden states, make embeddings require a gradient, and checkpoint layers.
_RECORDERS = ("transformers.utils.output_capturing", "transformers.modeling_utils", "transformers.modeling_layers")
_LIBRARIES = ("accelerate", "bitsandbytes", "deepspeed", "huggingface_hub", "peft", "torch", "transformers", "trl")


class Trust(enum.Enum):
    """The packages whose hooks and wrappers a fast path can bear."""

    NOBODY = ()
    """For a module whose weight is read without calling it."""
    ENGINES = _ENGINES
    """They only move, gather or cast weights, so a weightless module can be skipped and B called on an identity."""
    SHARDING = (*_ENGINES, *_TENSOR_PARALLEL, "trl.models.activation_offloading")
    """They also move activations, and the placeholder serves them as logits do."""
    ANY_SHAPE = (*_ENGINES, *_RECORDERS, "trl.models.activation_offloading")
    """They treat a tensor the same whatever its shape, so a batch can be given to them as one flat row."""
    REPLAY = (*_RECORDERS, "accelerate.hooks")
    """They do the same on every call while the weights are on one device, so a graph may skip them."""
    LIBRARIES = tuple(f"{name}." for name in _LIBRARIES)
    """They neither compute with a tensor that passes through them nor keep its gradient."""
    TORCH = ("torch", "deepspeed.")
    """For torch's own functions. ZeRO-3 replaces some with its own, which compute the same."""


def origin(function: Any) -> str:
    """Name the module whose code `function` runs. `__module__` will not do, since functools.wraps overwrites it."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not isinstance(function, types.FunctionType):
        return type(function).__module__
    name = str(function.__globals__.get("__name__"))
    # torch's decorators, such as no_grad, and contextlib's go on anybody's function.
    is_decorator = name.startswith(("torch.", "contextlib")) and hasattr(function, "__wrapped__")
    inner = origin(vars(function)["__wrapped__"]) if is_decorator else name
    return name if inner == "builtins" else inner


def require_unhooked(module: nn.Module, what: str, trust: Trust, snapshot: Snapshot, *, inputs: bool = True) -> None:
    """Refuse unless only trusted code runs around the class's forward. Without `inputs`, pre-hooks are allowed."""
    if isinstance(module, ScriptModule):
        raise Unsupported(f"{what} is TorchScript, whose code cannot be examined")
    state, tables = vars(module), modules.OUTPUT_HOOKS + modules.INPUT_HOOKS * inputs
    for table in tables:
        # torch's own hooks on all modules only count and name the calls.
        everywhere = modules.global_hooks(table), () if trust is Trust.NOBODY else ("torch.",)
        for hooks, trusted in ((snapshot.item(state, table), trust.value), everywhere):
            for hook in snapshot.contents(hooks) if hooks is not None else [NotImplemented]:
                if not origin(hook).startswith((*trusted, OURS)):
                    raise Hooked(f"a hook from {origin(hook)} watches {what}", _remedy(origin(hook), "remove it"))
    if snapshot.item(state, modules.COMPILED_CALL) is not None and trust is not Trust.LIBRARIES:
        raise Hooked(f"{what} is compiled by itself", "compile the whole model, or its decoder layers")
    for name in modules.CALL:
        source = origin(snapshot.class_attribute(snapshot.field(module, "__class__"), name))
        if not source.startswith(("torch.", *trust.value)):
            raise Hooked(f"the `{name}` of {what} comes from {source}", "move that code out of the call")
    for source in _accelerate_hooks(snapshot.item(state, modules.ACCELERATE_HOOK), snapshot):
        if not source.startswith(trust.value):
            raise Hooked(f"a hook from {source} watches {what}", _remedy(source, "remove it"))
    require_own_forward(module, what, trust, snapshot, outer=True)


def require_own_forward(module: nn.Module, what: str, trust: Trust, snapshot: Snapshot, *, outer: bool) -> None:
    """Refuse if untrusted code replaces this instance's forward. Code around our handler counts only with `outer`."""
    slots = ("forward", modules.ACCELERATE_FORWARD) if outer or not binding.is_bound(module) else ()
    own = snapshot.class_attribute(snapshot.field(module, "__class__"), "forward")
    for forward in [snapshot.item(vars(module), slot) for slot in (*slots, binding.INNER)]:
        while forward is not None and getattr(forward, "__func__", forward) is not own:
            if (source := origin(forward)) == binding.__name__:
                break
            if not source.startswith((*trust.value, OURS)):
                raise Hooked(f"the forward of {what} was replaced by code from {source}", _remedy(source, "undo that"))
            forward = getattr(forward, "__wrapped__", None)
        if getattr(forward, "__self__", module) is not module:
            raise Hooked(f"the forward of {what} is that of another module", "undo that")


def require_stock_linear(module: nn.Module, what: str, trust: Trust, snapshot: Snapshot) -> None:
    """Refuse unless the class's forward is `F.linear` on the module's weight and bias, as torch wrote both."""
    forward = snapshot.class_attribute(snapshot.field(module, "__class__"), "forward")
    if not isinstance(module, nn.Linear) or (origin(forward), forward.__name__) != (nn.Linear.__module__, "forward"):
        raise Unsupported(f"{what} is not a plain nn.Linear: its forward comes from {origin(forward)}")
    snapshot.field(forward, "__code__")
    linear = snapshot.item(vars(F), "linear")
    is_torch_s = isinstance(linear, types.BuiltinFunctionType) and linear.__name__ == "linear"
    if not is_torch_s and (trust is Trust.NOBODY or not origin(linear).startswith("deepspeed.")):
        raise Hooked(f"F.linear was replaced by code from {origin(linear)}", _remedy(origin(linear), "undo that"))


def require_stock_sdpa(snapshot: Snapshot) -> None:
    """Refuse if torch's attention function was replaced, as it is under context parallelism."""
    if not isinstance(sdpa := snapshot.item(vars(F), "scaled_dot_product_attention"), types.BuiltinFunctionType):
        raise Unsupported(f"scaled_dot_product_attention was replaced by code from {origin(sdpa)}")


def require_no_replica(model: nn.Module) -> None:
    if modules.is_replica(model):
        raise Unsupported("the model is a replica of nn.DataParallel")


def require_no_mode() -> None:
    """Refuse under a torch function mode, which can change any op. torch's own only place and shard tensors."""
    for mode in function_modes():
        if not type(mode).__module__.startswith("torch."):
            raise Hooked(f"the torch function mode {type(mode).__name__} is active", "call the model outside it")


def _accelerate_hooks(hook: Any, snapshot: Snapshot) -> Iterator[str]:
    if hook is not None:
        yield type(hook).__module__
        for name in ("pre_forward", "post_forward"):
            yield origin(snapshot.item(vars(hook), name) or snapshot.class_attribute(type(hook), name))
        for each in snapshot.item(vars(hook), "hooks") or ():
            yield from _accelerate_hooks(each, snapshot)


def _remedy(source: str, remedy: str) -> str:
    return "that is how this engine works" if source.startswith(Trust.SHARDING.value) else f"{remedy} for the fast path"
