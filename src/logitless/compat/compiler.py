"""Telling the user something from code that torch.compile may be tracing."""

from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., None])


def runs_while_tracing(function: Function) -> Function:
    """The function is then called with its constant arguments as the graph is made, and does not break it.

    This is `torch.compiler.assume_constant_result` without its import of the compiler, which takes seconds.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
