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
from torch import nn

from logitless.compat.wrapping import wrapped_once
from logitless.hf import binding, probing
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.layers import qkv, rope_forms
from logitless.hf.layers.rope_forms import Call, Form, Signature
from logitless.hf.layers.swap import Swap, lasting_reason
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import is_traced
from logitless.ops.layers.rope import rotate, shape_error

KINDS = ("rope",)


def is_candidate(module: nn.Module) -> bool:
    return bool(_places(type(module)))


def recognise(module: nn.Module, snapshot: Snapshot) -> str:
    functions = [_function(*place) for place in _places(type(module))]
    error = Unsupported("its rotation does not take q, k, cos and sin")
    for function in functions:  # One is enough, since a module may choose among them.
        if (signature := rope_forms.signature_of(_parameters(function))) is not None:
            try:
                probing.probed(functools.partial(rope_forms.fit_any_width, function, signature), snapshot, [function])
            except Unsupported as found:
                error = found
            else:
                return "rope"
    raise error


def run(swap: Swap, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    swap.memo.get("wrapped", functools.partial(_wrap_functions, swap.module))
    outer = local.attention, qkv.current.call
    local.attention, qkv.current.call = swap, qkv.new_call()
    try:
        return binding.call_inner(module, *args, **kwargs)
    finally:
        local.attention, qkv.current.call = outer


def _places(cls: Any) -> list[tuple[dict[str, Any], str]]:
    """Find the globals that the class's forward calls with a table of angles."""
    forward = inspect.unwrap(cls.forward)
    if not isinstance(forward, types.FunctionType):
        return []
    places = [(forward.__globals__, name) for name in forward.__code__.co_names if name in forward.__globals__]
    return [place for place in places if rope_forms.takes_angles(_parameters(_function(*place)))]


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
    signature = rope_forms.signature_of(_parameters(original))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_traced() and (swap := local.attention) is not None:
            try:
                return _rotate(swap, original, signature, args, kwargs)
            except Unsupported as error:
                # Not `stock_since`: q, k and v have been joined by now, and a recomputation must join them too.
                swap.unjoined_since = swap.unjoined_since or lasting_reason(error)
                swap.report.count(swap.report.layer_fallbacks, f"{swap.kind}: {error}")
        return original(*args, **kwargs)

    return wrapper


def _rotate(swap: Swap, original: Any, signature: Signature | None, args: Any, kwargs: dict[str, Any]) -> Any:
    if swap.unjoined_since is not None:
        raise Unsupported(swap.unjoined_since)
    if signature is None:
        raise Unsupported("its rotation does not take q, k, cos and sin")
    call = signature.read(args, kwargs)
    q, k, cos, sin = call.tensors
    key = original, q.shape[-1], cos.shape[-1], k is None or k.dtype, cos.dtype, sin.dtype, call.sections, call.keywords
    form = swap.probe(q, key, _probe, original, signature, call)
    cos, sin = form.tables(cos, sin, call.sections)
    if shape_error(q, q if k is None else k, cos, sin, form.rotation):
        raise Unsupported("cos and sin do not have one row for each token")
    swap.count()
    results = rotate(q, k, cos, sin, form.rotation)
    return results[0] if k is None else results


def _probe(
    module: nn.Module, snapshot: Snapshot, function: Any, signature: Signature, call: Call, **options: Any
) -> Form:
    if any(each is not None and each.dtype == torch.float64 for each in call.tensors):
        raise Unsupported("it is given float64, which some rotations round")
    return probing.probed(lambda: rope_forms.fit_call(function, signature, call), snapshot, [function], **options)
