"""Putting a handler in front of one module's forward, in a way that survives copies and other libraries' wrappers.

All state lives in the module's `__dict__`, and the handler is given the module on each call. So a deep copy or an
unpickled module runs on its own weights, even after accelerate has closed over the handler.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

Handler = Callable[..., Any]
"""Called as `handler(module, *args, **kwargs)`."""

OUTPUT_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
_INNER = "_logitless_inner"
_REPLICATE = "_replicate_for_data_parallel"
_functions: dict[tuple[Handler, type], Handler] = {}


class Bound:
    """A bound method that pickles. A real one is pickled by name, and would come back as the class's forward."""

    __slots__ = ("function", "handler", "module")

    def __init__(self, handler: Handler, module: nn.Module) -> None:
        self.handler, self.module = handler, module
        self.function = _with_signature(handler, type(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bound, (self.handler, self.module)

    @property
    def __func__(self) -> Handler:
        return self.function

    @property
    def __wrapped__(self) -> Handler:
        return self.function  # accelerate unwraps a forward to the end of this chain, and binds what it finds.

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.function, self.module))


def _with_signature(handler: Handler, cls: Any) -> Handler:
    """`handler` under the signature of the class's forward, which Trainer and `generate` read."""
    if (handler, cls) not in _functions:

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return handler(module, *args, **kwargs)

        # Not functools.wraps: its __wrapped__ would lead accelerate past the patch.
        forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
        forward.__doc__ = cls.forward.__doc__
        _functions[handler, cls] = forward
    return _functions[handler, cls]


def _slot(module: nn.Module) -> str:
    # accelerate's hook loads offloaded weights and then calls _old_forward, so the handler belongs there.
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def is_bound(module: nn.Module) -> bool:
    return _INNER in module.__dict__


def bind(module: nn.Module, handler: Handler) -> None:
    """Send the module's calls to `handler`. Binding again changes nothing."""
    state, slot = vars(module), _slot(module)
    if is_bound(module) and not _is_class_forward(module, state.get(slot)):
        return
    state[_INNER] = state.get(slot)
    state[slot] = Bound(handler, module)
    state[_REPLICATE] = functools.partial(_replicate, module, handler)


def bind_as_method(module: nn.Module, handler: Handler) -> None:
    """`bind` for one of many like modules. torch.compile shares a graph among them only if the forward is a method."""
    bind(module, handler)
    state, slot = vars(module), _slot(module)
    if isinstance(state[slot], Bound):
        state[slot] = _method(handler, module)
        state["__getstate__"] = functools.partial(_state_that_pickles, module, handler)


def _method(handler: Handler, module: nn.Module) -> types.MethodType:
    return types.MethodType(_with_signature(handler, type(module)), module)


class _PickledMethod(Bound):
    def __reduce__(self) -> tuple[Any, ...]:
        return _method, (self.handler, self.module)


def _state_that_pickles(module: Any, handler: Handler) -> dict[str, Any]:
    cls: Any = type(module)
    state = cls.__getstate__(module)
    ours = [name for name, value in state.items() if isinstance(value, types.MethodType) and _is_ours(value)]
    return {**state, **dict.fromkeys(ours, _PickledMethod(handler, module))}


def unbind(module: nn.Module) -> None:
    """Undo `bind`. A handler that another library has wrapped since cannot be taken out, and must stay idle."""
    state, slot = vars(module), _slot(module)
    if not is_bound(module) or not _is_ours(state.get(slot)):
        return
    inner = state.pop(_INNER)
    del state[_REPLICATE], state[slot]
    state.pop("__getstate__", None)
    if inner is not None:
        state[slot] = inner
    elif slot != "forward":
        state[slot] = types.MethodType(type(module).forward, module)


def inner_forward(module: nn.Module) -> Any:
    """The forward that the module had before `bind`, or None if that was its class's."""
    return module.__dict__.get(_INNER)


def call_inner(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the forward that the module had before `bind`."""
    inner = module.__dict__.get(_INNER)
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _replicate(module: nn.Module, handler: Handler) -> nn.Module:
    """nn.DataParallel's replicas copy `__dict__`, so theirs would be a handler bound to the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    state = vars(replica)
    for name in ("forward", _INNER):
        method = state.get(name)
        if isinstance(method, Bound):
            state[name] = Bound(handler, replica)
        elif isinstance(method, types.MethodType) and method.__self__ is module:
            state[name] = types.MethodType(method.__func__, replica)
    if hasattr(handler, "on_replica"):
        handler.on_replica(replica)
    return replica


def _is_ours(forward: Any) -> bool:
    return getattr(forward, "__func__", None) in _functions.values()


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    return forward is None or getattr(forward, "__func__", None) is getattr(type(module), "forward", ...)


def origin(function: Any) -> str:
    """The module whose code `function` runs. `__module__` will not do, since functools.wraps overwrites it."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not isinstance(function, types.FunctionType):
        return type(function).__module__
    name = str(function.__globals__.get("__name__"))
    if name.startswith("torch._dynamo.") and hasattr(function, "__wrapped__"):
        return origin(function.__wrapped__)  # torch.compiler.disable adds nothing of its own.
    return name


def foreign_forward(module: nn.Module, known: tuple[str, ...], *, outer: bool) -> str | None:
    """Where the code comes from that replaces this instance's forward, unless it is ours or from a `known` package.

    Code that has wrapped the handler since `bind` counts only with `outer`.
    """
    names = ("forward", "_old_forward", _INNER) if outer or not is_bound(module) else (_INNER,)
    for forward in map(vars(module).get, names):
        while not (isinstance(forward, Bound) or _is_class_forward(module, forward)):
            if forward is getattr(type(module), "forward", None) or origin(forward) == __name__:
                break
            if not origin(forward).startswith(known):
                return origin(forward)
            forward = getattr(forward, "__wrapped__", None)
    return None


def hook_source(module: nn.Module, known: tuple[str, ...], kinds: tuple[str, ...]) -> str | None:
    """Where a hook on this module or on all modules comes from, unless all are from `known` packages."""
    for kind in kinds:
        # torch's own hooks on all modules only count and name the calls.
        for holder, name, allowed in ((module, kind, known), (nn.modules.module, f"_global{kind}", ("torch.",))):
            for hook in getattr(holder, name).values():
                if not origin(hook).startswith(allowed):
                    return origin(hook)
    return None


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs the class's forward or our handler, and no other code but hooks on all modules."""
    state = module.__dict__
    if (
        state["_forward_pre_hooks"]
        or state["_forward_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return False
    is_own = "forward" not in state or (_is_ours(state["forward"]) and state.get(_INNER) is None)
    return is_own and state.get("_compiled_call_impl") is None and type(module).__call__ is nn.Module.__call__


def has_global_hooks() -> bool:
    everyone = nn.modules.module
    before = everyone._global_forward_pre_hooks or everyone._global_backward_pre_hooks
    return bool(before or everyone._global_forward_hooks or everyone._global_backward_hooks)


def onlooker(module: nn.Module, known: tuple[str, ...]) -> str | None:
    """Where the code comes from that sees this module's calls, unless all of it is from `known` packages."""
    if "forward" not in module.__dict__ and is_bare(module) and not has_global_hooks():
        return None  # The usual case, found in a fraction of the time.
    source = hook_source(module, known, ("_forward_pre_hooks", *OUTPUT_HOOKS))
    return source or (foreign_forward(module, known, outer=True) if "forward" in module.__dict__ else None)
