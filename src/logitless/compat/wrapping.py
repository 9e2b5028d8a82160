"""Changing a name for the length of a call, so that other trainers never see the change."""

import contextlib
import importlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def rebound(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


TESTED = {"transformers": "4.57 to 5.27", "llamafactory": "0.9.5", "arctic_training": "0.8.0", "axolotl": "0.19.0"}


def require(module: str, *names: str) -> Any:
    """The module, if it has these names. A seam that has moved would leave the trainer unpatched without a word."""
    package = module.partition(".")[0]
    importlib.import_module(package)  # If the trainer itself is missing, its own ImportError says so.
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or module):
            raise
        raise moved(package, f"there is no module {module}") from error
    if missing := [name for name in names if not hasattr(found, name)]:
        raise moved(package, f"{module} has no {', '.join(missing)}")
    return found


def moved(package: str, what: str) -> RuntimeError:
    version = importlib.metadata.version(package)
    return RuntimeError(f"logitless cannot enter {package} {version}, as {what}. It is tested with {TESTED[package]}.")
