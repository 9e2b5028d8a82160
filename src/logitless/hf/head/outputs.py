"""What a fused call returns in place of logits, and beside the loss."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch


class LogitsSkippedError(AttributeError):
    """Code used the logits of a fused call.

    An AttributeError, so that libraries which look through an output with `hasattr` pass the placeholder by.
    """


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise LogitsSkippedError(
        "logitless computed this call's loss without building the logits. "
        "Pass skip_logits=False to the model to get them."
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


def with_fields(output: Any, **fields: Any) -> Any:
    """`output` with fields replaced or added."""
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
