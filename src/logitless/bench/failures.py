"""A contender's failure goes in its row, and the run goes on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from logitless.bench.results import Row


class Unavailable(Exception):
    """The contender cannot run on this machine."""


@contextmanager
def failure_noted(row: Row) -> Iterator[None]:
    """Other libraries can raise anything. That goes in their row, and the run goes on."""
    try:
        yield
    except Unavailable as error:
        row.problem, row.unavailable = str(error), True
    except ModuleNotFoundError as error:
        row.problem = f"{error.name} is not installed"
    except torch.OutOfMemoryError:
        row.problem = "out of memory"
    except Exception as error:
        row.problem = f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
