"""Attention modules that rotate q and k through a function of their source file.

That function is shared by every model of the family. It is wrapped once for the process, and the wrapper goes straight
to the original unless a patched attention module is running in this thread.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.wrapping import wrapped_once
from logitless.hf import binding, probing
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.layers.swap import Swap, is_plain
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import is_traced
from logitless.ops.layers.rope import Rotation, formula, rotate, shape_error

KINDS = ("rope",)


def is_candidate(module: nn.Module) -> bool:
    return bool(_places(type(module)))


def recognise(module: nn.Module, snapshot: Snapshot) -> str:
    functions = [_function(*place) for place in _places(type(module))]
    usable = [each for each in functions if _parameters(each)[2:4] == ["cos", "sin"]]
    if not usable:
        raise Unsupported("its rotation does not take q, k, cos and sin")
    for function in usable:
        # Some rotate only a part of the channels, by the width of cos, but all can rotate the whole.
        probing.probed(functools.partial(_fit, function, 16, 16, {}), snapshot, [function])
    return "rope"


def run(swap: Swap, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    swap.memo.get("wrapped", functools.partial(_wrap_functions, swap.module))
    outer, local.attention = local.attention, swap
    try:
        return binding.call_inner(module, *args, **kwargs)
    finally:
        local.attention = outer


def _places(cls: Any) -> list[tuple[dict[str, Any], str]]:
    """Find the globals that the class's forward calls with a cos and a sin."""
    forward = inspect.unwrap(cls.forward)
    if not isinstance(forward, types.FunctionType):
        return []
    places = [(forward.__globals__, name) for name in forward.__code__.co_names if name in forward.__globals__]
    return [place for place in places if {"cos", "sin"} <= set(_parameters(_function(*place)))]


def _function(scope: dict[str, Any], name: str) -> Any:
    """The `kernels` package, where it is installed, turns such a function into a module."""
    return scope[name].forward if isinstance(scope[name], nn.Module) else scope[name]


def _parameters(function: Any) -> list[str]:
    is_function = isinstance(function, types.FunctionType | types.MethodType)
    return list(inspect.signature(function).parameters) if is_function else []


def _wrap_functions(module: nn.Module, snapshot: Snapshot) -> None:
    for scope, name in _places(snapshot.field(module, "__class__")):
        # A module must stay where it is, since pickling finds its class there.
        table, key = (vars(scope[name]), "forward") if isinstance(scope[name], nn.Module) else (scope, name)
        table[key] = wrapped_once(_function(scope, name), _fusing)
        snapshot.item(table, key)


def _fusing(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_traced() and (swap := local.attention) is not None:
            try:
                return _rotate(swap, original, args, kwargs)
            except Unsupported as error:
                swap.fall_back(error)
        return original(*args, **kwargs)

    return wrapper


def _rotate(swap: Swap, original: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if len(args) != 4 or not all(map(is_plain, args)) or not all(type(each) is int for each in kwargs.values()):
        raise Unsupported("it is called with more than plain q, k, cos and sin")
    q, k, cos, sin = args
    key = original, q.shape[-1], cos.shape[-1], k.dtype, cos.dtype, sin.dtype, *kwargs.items()
    rotation = swap.probe(q, key, _probe, original, args, kwargs)
    if shape_error(q, k, cos, sin, rotation.heads_first):
        raise Unsupported("cos and sin do not have one row for each token")
    swap.count()
    return rotate(q, k, cos, sin, rotation)


def _inputs(width: int, rotated: int) -> list[Tensor]:
    # As many heads as tokens, so that the values and not the shapes tell which axis the function takes for which.
    shapes = (2, 3, 3, width), (2, 3, 3, width), (2, 3, rotated), (2, 3, rotated)
    return [probing.synthetic(shape, seed, spread=10 if seed < 2 else 0) for seed, shape in enumerate(shapes)]


def _fit(function: Any, width: int, rotated: int, kwargs: dict[str, Any]) -> Rotation:
    q, k, cos, sin = _inputs(width, rotated)
    got = function(q, k, cos, sin, **kwargs)
    for heads_first, interleaved in ((True, False), (True, True), (False, False), (False, True)):
        rotation = Rotation(heads_first, interleaved, (torch.float32, torch.float32))
        pairs = zip(got, formula(q, k, cos, sin, rotation), strict=True)
        if all(probing.is_same_function(mine, theirs, (q, k, cos, sin)) for mine, theirs in pairs):
            return rotation
    raise Unsupported("its rotation is of another form")


def _probe(
    module: nn.Module, snapshot: Snapshot, function: Any, like: Any, kwargs: dict[str, Any], **options: Any
) -> Rotation:
    if any(each.dtype == torch.float64 for each in like):
        raise Unsupported("it is given float64, which some rotations round")
    widths = like[0].shape[-1], like[2].shape[-1]

    def probe() -> Rotation:
        rotation = _fit(function, *widths, kwargs)
        q, k, cos, sin = (each.detach().to(other) for each, other in zip(_inputs(*widths), like, strict=True))
        got = function(q, k, cos, sin, **kwargs)
        forms = [rotation._replace(dtypes=(got[0].dtype, got[1].dtype), stepwise=each) for each in (False, True)]
        return min(forms, key=lambda form: probing.count_differences(got[0], formula(q, k, cos, sin, form)[0]))

    return probing.probed(probe, snapshot, [function], **options)
