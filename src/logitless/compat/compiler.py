"""What torch.compile does not publish: whether it is at work, running real Python as it traces, and its guards."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
compiler_callback = getattr(_frames, "get_eval_frame_callback", lambda: None)
"""Returns None unless the functions that this thread calls are compiled, as they are after a graph break."""


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def runs_while_tracing(function: Function) -> Function:
    """Have the function called with its constant arguments as the graph is made, without breaking the graph.

    This is `torch.compiler.assume_constant_result` without its import of the compiler, which takes seconds.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def add_guard(holds: Callable[[], bool], description: str) -> bool:
    """Have the frame that is being traced compiled again once `holds()` is false. Return whether that worked."""
    try:
        from torch._C._dynamo.guards import RootGuardManager
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import GlobalStateSource

        # Newer releases also take the user's stack.
        stack = [None] * ("arg2" in (RootGuardManager.add_lambda_guard.__doc__ or ""))
    except (ImportError, AttributeError):
        return False

    def build(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], *stack)

    install_guard(GlobalStateSource().make_guard(build))
    return True
