"""Changing a name for the length of a call, so that other trainers never see the change."""

import contextlib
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
