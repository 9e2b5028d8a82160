"""Calling a compiled Triton kernel's launcher as Triton itself does, without the layers of Python in between."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

Launcher = Callable[[int, int, tuple[Any, ...]], None]
"""Takes the number of programs, a raw stream and all the kernel's arguments."""
_KNOWN = (3, 6), (3, 9)
"""The first and last version that are known to order the launcher's arguments as below."""


def launcher_of(compiled: Any) -> Launcher:
    """Return what launches the kernel. Another Triton, or one with a profiler's hooks, goes the public way."""

    def publicly(programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        compiled[programs, 1, 1](*arguments, stream=stream)

    if (runtime := _runtime()) is None:
        return publicly
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def directly(programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        if getattr(runtime.launch_enter_hook, "calls", True) or getattr(runtime.launch_exit_hook, "calls", True):
            publicly(programs, stream, arguments)
        else:
            run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return directly


@functools.cache
def _runtime() -> Any:
    triton = importlib.import_module("triton")
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    return triton.knobs.runtime if _KNOWN[0] <= version <= _KNOWN[1] else None
