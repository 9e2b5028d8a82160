"""Putting a handler in front of one module's forward, in a way that survives other libraries' wrappers.

The handler is given the module on each call and finds its state there. A copy or a pickle of a module is a stock one:
it is the whole model that is patched again when it is restored.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from logitless.compat import modules

Handler = Callable[..., Any]
"""Called as `handler(module, *args, **kwargs)`."""

PREFIX = "_logitless"
"""Of every attribute that the patch keeps on a module."""
INNER = f"{PREFIX}_inner"
"""The forward that the module had before `bind`, or None if that was its class's."""
_METHODS = (modules.REPLICATE, "__getstate__", "__reduce_ex__")


def is_bound(module: nn.Module) -> bool:
    return INNER in module.__dict__


def bind(module: Any, handler: Handler) -> None:
    """Send the module's calls to `handler`. Binding again changes nothing."""
    state = vars(module)
    forward = state.get(slot := _slot(state))
    if not is_bound(module) or forward is None or getattr(forward, "__func__", None) is type(module).forward:
        # A real method, since torch.compile shares a graph among like layers only then.
        state[INNER], state[slot] = forward, types.MethodType(_as_forward(handler, module.__class__), module)
    state[modules.REPLICATE] = functools.partial(_replica, module, handler)
    mark(module)


def mark(module: nn.Module) -> None:
    """Have copies and pickles of the module leave out what the patch has put on it."""
    vars(module)["__getstate__"] = functools.partial(stock_state, module)


def add_last_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Have `hook` run once, after the module's other forward hooks."""
    if [*vars(module)[modules.OUTPUT_HOOKS[0]].values()][-1:] != [hook]:
        modules.drop_hooks(vars(module), lambda each: each is hook)
        module.register_forward_hook(hook)
    mark(module)


def unbind(module: nn.Module) -> None:
    """Remove all that the patch has put on the module."""
    if "__getstate__" in vars(module):
        _strip(vars(module), module)


def stock_state(module: Any) -> dict[str, Any]:
    """Return the state that the module would be pickled with if it were not patched."""
    cls: Any = type(module)
    state = cls.__getstate__(module)
    state = {name: value.copy() if _has_our_hook(name, value) else value for name, value in state.items()}
    _strip(state, module)
    return state


def call_inner(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the forward that the module had before `bind`."""
    inner = module.__dict__.get(INNER)
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _slot(state: dict[str, Any]) -> str:
    # accelerate's hook loads offloaded weights and then calls the forward that it found, so the handler belongs there.
    return modules.ACCELERATE_FORWARD if modules.ACCELERATE_FORWARD in state else "forward"


@functools.cache
def _as_forward(handler: Handler, cls: Any, is_outer: bool = True) -> Handler:
    """Give `handler` the signature of the class's forward, which Trainer and `generate` read."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return handler(module, *args, **kwargs)

    forward.__doc__ = cls.forward.__doc__
    if not is_outer:
        # Not on the outer one, whose attributes other libraries copy to wrappers that take no `self`.
        vars(forward)["__signature__"] = inspect.signature(cls.forward)
    else:
        # accelerate unwraps a forward to the end of this chain and binds what it finds, which must be unbound and ours.
        vars(forward)["__wrapped__"] = _as_forward(handler, cls, False)
    return forward


def _strip(state: dict[str, Any], module: nn.Module) -> None:
    """A handler that another library has wrapped since cannot be taken out. Without its state it stays idle."""
    slot = _slot(state)
    if getattr(state.get(slot), "__globals__", None) is globals():
        del state[slot]
        if (inner := state.pop(INNER, None)) is not None or slot != "forward":
            state[slot] = inner or types.MethodType(type(module).forward, module)
    if _is_ours(loss := state.get(modules.LOSS_FUNCTION)):
        del state[modules.LOSS_FUNCTION]
        state.update({} if loss.own is None else {modules.LOSS_FUNCTION: loss.own})  # type: ignore[union-attr]
    for name in [name for name in state if name in _METHODS or (name.startswith(PREFIX) and name != INNER)]:
        del state[name]
    modules.drop_hooks(state, _is_ours)


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("logitless.hf.")


def _has_our_hook(name: str, value: Any) -> bool:
    """The tables of flags beside a table of hooks hold booleans, and are copied with it."""
    return (
        "hooks" in name and isinstance(value, dict) and any(_is_ours(each) or each is True for each in value.values())
    )


def _replica(module: nn.Module, handler: Handler) -> nn.Module:
    """nn.DataParallel's replicas copy `__dict__`, so theirs would be a handler bound to the original's weights."""
    replica = getattr(type(module), modules.REPLICATE)(module)
    for name in ("forward", INNER):
        method = vars(replica).get(name)
        if isinstance(method, types.MethodType) and method.__self__ is module:
            vars(replica)[name] = types.MethodType(method.__func__, replica)
    if hasattr(handler, "on_replica"):
        handler.on_replica(replica)
    return replica
