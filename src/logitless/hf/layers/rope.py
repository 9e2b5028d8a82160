"""Attention modules that rotate q and k through a function of their source file.

That function is shared by every model of the family. It is wrapped once for the process, and the wrapper goes straight
to the original unless a patched attention module is running in this thread.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf import probing as trial
from logitless.hf.layers.swap import Swap, at_work, is_plain
from logitless.ops.backend import is_traced
from logitless.ops.layers.rope import Rotation, formula, misfit, turn


class _Local(threading.local):
    running: tuple[nn.Module, Swap] | None = None


_local = _Local()


def _functions(cls: Any) -> tuple[dict[str, Any], list[str]]:
    """The globals of the class's forward, and the names among them that it calls with a cos and a sin."""
    function = inspect.unwrap(cls.forward)
    if not isinstance(function, types.FunctionType):
        return {}, []
    scope = function.__globals__
    return scope, [name for name in function.__code__.co_names if {"cos", "sin"} <= set(_parameters(scope.get(name)))]


def _callable(value: Any) -> Any:
    """The `kernels` package, where it is installed, turns such a function into a module."""
    return value.forward if isinstance(value, nn.Module) else value


def _parameters(value: Any) -> list[str]:
    function = _original(_callable(value))
    is_function = isinstance(function, types.FunctionType | types.MethodType)
    return list(inspect.signature(function).parameters) if is_function else []


def is_candidate(module: nn.Module) -> bool:
    return bool(_functions(type(module))[1])


def recognise(module: nn.Module) -> str:
    scope, names = _functions(type(module))
    usable = [name for name in names if _parameters(scope[name])[2:4] == ["cos", "sin"]]
    if not usable:
        raise trial.Unrecognised("its rotation does not take q, k, cos and sin")
    for name in usable:
        # Some rotate only a part of the channels, by the width of cos, but all can rotate the whole.
        _fit(_original(_callable(scope[name])), 16, 16, {})
    _wrap_functions(type(module))
    return "rope"


def _wrap_functions(cls: Any) -> None:
    scope, names = _functions(cls)
    for name in names:
        function = _callable(scope[name])
        if _original(function) is function:
            # A module must stay where it is, since pickling finds its class there.
            holder, key = (vars(scope[name]), "forward") if isinstance(scope[name], nn.Module) else (scope, name)
            holder[key] = _wrapped(function)


# A model that is unpickled in a new process has not been through `patch` there.
_wrap_functions_once = functools.cache(_wrap_functions)


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (swap := at_work(module)) is None:
        return binding.call_inner(module, *args, **kwargs)
    _wrap_functions_once(type(module))  # type: ignore[arg-type]
    outer, _local.running = _local.running, (module, swap)
    try:
        return binding.call_inner(module, *args, **kwargs)
    finally:
        _local.running = outer


def _original(function: Any) -> Any:
    return getattr(function, "_logitless_original", function)


def _wrapped(original: Callable[..., Any]) -> Any:
    @functools.wraps(original, updated=())
    def rotate(*args: Any, **kwargs: Any) -> Any:
        if not is_traced() and _local.running is not None:
            rotation = _rotation(*_local.running, original, args, kwargs)
            if rotation is not None:
                return turn(args[0], args[1], args[2], args[3], rotation)
        return original(*args, **kwargs)

    rotate._logitless_original = original  # type: ignore[attr-defined]
    return rotate


def _rotation(module: nn.Module, swap: Swap, original: Any, args: Any, kwargs: dict[str, Any]) -> Rotation | None:
    if len(args) != 4 or not all(map(is_plain, args)) or not all(type(each) is int for each in kwargs.values()):
        return swap.decline("it is called with more than plain q, k, cos and sin")
    q, k, cos, sin = args
    key = original, q.shape[-1], cos.shape[-1], k.dtype, cos.dtype, sin.dtype, *kwargs.items()
    rotation = swap.form(module, q, key, lambda: _probe(original, args, kwargs))
    if rotation is None:
        return None
    if misfit(q, k, cos, sin, rotation.heads_first):
        return swap.decline("cos and sin do not have one row for each token")
    swap.count()
    return rotation


def _inputs(width: int, turned: int) -> list[Tensor]:
    # As many heads as tokens, so that the values and not the shapes tell which axis the function takes for which.
    shapes = (2, 3, 3, width), (2, 3, 3, width), (2, 3, turned), (2, 3, turned)
    return [trial.made_up(shape, seed, spread=10 if seed < 2 else 0) for seed, shape in enumerate(shapes)]


def _fit(function: Any, width: int, turned: int, kwargs: dict[str, Any]) -> Rotation:
    q, k, cos, sin = _inputs(width, turned)
    got = function(q, k, cos, sin, **kwargs)
    for heads_first, interleaved in ((True, False), (True, True), (False, False), (False, True)):
        rotation = Rotation(heads_first, interleaved, (torch.float32, torch.float32))
        pairs = zip(got, formula(q, k, cos, sin, rotation), strict=True)
        if all(trial.is_same_function(mine, theirs, (q, k, cos, sin)) for mine, theirs in pairs):
            return rotation
    raise trial.Unrecognised("its rotation is of another form")


def _probe(function: Any, like: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Rotation:
    if any(each.dtype == torch.float64 for each in like):
        raise trial.Unrecognised("it is given float64, which some rotations round")
    widths = like[0].shape[-1], like[2].shape[-1]
    rotation = _fit(function, *widths, kwargs)
    q, k, cos, sin = (each.detach().to(other) for each, other in zip(_inputs(*widths), like, strict=True))
    got = function(q, k, cos, sin, **kwargs)
    forms = [rotation._replace(dtypes=(got[0].dtype, got[1].dtype), stepwise=stepwise) for stepwise in (False, True)]
    return min(forms, key=lambda form: trial.distance(got[0], formula(q, k, cos, sin, form)[0]))
