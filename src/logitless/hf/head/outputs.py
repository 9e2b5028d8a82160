"""What a fused call returns in place of logits, and beside the loss."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from logitless.compat.autograd import tensors_in, without_subclass
from logitless.compat.compiler import runs_while_tracing


class LogitsSkippedError(AttributeError):
    """Code used the logits of a fused call.

    An AttributeError, so that libraries which look through an output with `hasattr` pass the stand-in by.
    """


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise LogitsSkippedError(
        "logitless computed this call's loss without building the logits. "
        "Pass skip_logits=False to the model to get them, at the cost of their memory. For log-probs, entropy, "
        "logsumexp or predictions without that cost, call logitless.token_scores(model, ...)."
    )


class SkippedLogits:
    """Stands where the logits would be. Any use is an error that says how to get them; None would pass unnoticed."""

    def __init__(self, parts: object = None) -> None:
        """nn.DataParallel joins its replicas' outputs with `type(output)(lazy_parts)`."""

    def __repr__(self) -> str:
        return "<logits skipped by logitless: pass skip_logits=False to get them>"

    def __iter__(self) -> Iterator[Any]:
        yield _refuse()

    def __getattr__(self, name: str) -> NoReturn:
        _refuse()

    __torch_function__ = classmethod(_refuse)
    __array__ = __bool__ = __float__ = __getitem__ = __len__ = __neg__ = __setitem__ = _refuse
    __add__ = __matmul__ = __mul__ = __pow__ = __sub__ = __truediv__ = _refuse
    __radd__ = __rmatmul__ = __rmul__ = __rsub__ = __rtruediv__ = _refuse
    __ge__ = __gt__ = __le__ = __lt__ = _refuse


# What a scale, a soft-cap, a trim, a cast and an engine's move are made of, and what only looks at a tensor's form.
_STEPS = (
    "add|sub|mul|div|truediv|true_divide|neg|tanh|sigmoid|to|type|type_as|float|half|bfloat16|double|cpu|cuda|"
    "contiguous|clone|detach|"
    "view|view_as|reshape|flatten|squeeze|unsqueeze|narrow|getitem"
)
_FORM = r"__get__|__repr__|size|dim|numel|stride|storage_offset|untyped_storage|element_size|_?is_(?!nonzero)\w+"
_ALLOWED = re.compile(rf"{_FORM}|__(r|(?P<in_place>i))?({_STEPS})__|({_STEPS})(?P<underscore>_)?")


class Placeholder(torch.Tensor):
    """The `[..., 1]` tensor that stands for the logits inside a forward that is not a library's own.

    No probe sees every branch of such code. So this allows only the steps that lead to the loss function, whose effect
    is checked there, and whatever is made from it is a `Placeholder` too.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        acts_on_placeholder = len(args) > 0 and isinstance(args[0], cls)
        if "out" in (kwargs or {}) or not _is_allowed(function, acts_on_placeholder, torch.is_grad_enabled()):
            _refuse()
        return super().__torch_function__(function, types, args, kwargs)


@runs_while_tracing
def _is_allowed(function: Any, acts_on_placeholder: bool, has_gradients: bool) -> bool:
    """An op in place must act on a placeholder, or an ordinary tensor would take on its values unnoticed."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if has_gradients and name in ("detach", "detach_", "data"):
        return False  # It would change the gradient and not the values, which are all that is checked.
    match = _ALLOWED.fullmatch(function.__name__)
    return match is not None and (acts_on_placeholder or not (match["in_place"] or match["underscore"]))


def as_plain(logits: Any) -> Any:
    return without_subclass(logits) if isinstance(logits, Placeholder) else logits


def require_no_placeholder(output: Any) -> None:
    """Refuse a model's output if anything in it but the logits was computed from a `Placeholder`."""
    if any(isinstance(each, Placeholder) for name in output if name != "logits" for each in tensors_in(output[name])):
        _refuse()


def with_fields(output: Any, **fields: Any) -> Any:
    """Copy `output` with fields replaced or added."""
    added = tuple(name for name in fields if name not in output.__dataclass_fields__)
    cls: Any = type(output)
    cls = _extended(cls, added) if added else cls
    return cls(**{**dict(output.items()), **fields})


@torch.compiler.disable
@functools.cache
def _extended(cls: type, names: tuple[str, ...]) -> type:
    """Engines rebuild an output from its dataclass fields, and would lose or trip over a mere attribute."""
    fields = [(name, torch.Tensor | None, dataclasses.field(default=None)) for name in names]
    return dataclasses.make_dataclass(cls.__name__, fields, bases=(cls,), namespace={"__module__": __name__})
