"""The longest sequence that a job's model can train on, with checkpointing or under a contender's `memory`.

Attention's time grows with the square of the length, but its memory does not. So the search uses batches of short rows,
and only its answer is run as one long row.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from logitless.bench.failures import failure_noted
from logitless.bench.memory import MIB
from logitless.bench.results import Row
from logitless.bench.step import training
from logitless.bench.step.contenders import Contender
from logitless.bench.step.jobs import Job


def measure(job: Job, contender: Contender, device: torch.device, gib: float | None) -> Row:
    """A step does not fit if it runs out of memory, or holds more than `gib`."""
    row = Row(contender.name)
    with failure_noted(row):
        trainee = training.Trainee(
            replace(job, checkpointing=True, batches=((job.length,),), prompt=0, group=1), contender, device
        )

        def fits(rows: int, length: int) -> bool:
            row.peak_mib = _peak_mib(trainee, rows, length)
            return row.peak_mib is not None and (gib is None or row.peak_mib <= gib * 1024)

        _step(trainee, 1, job.length)()  # The optimiser's state must be there from the first trial on.
        count = largest(lambda rows: fits(rows, job.length))
        print(
            f"{contender.name}: {count * job.length} tokens fit as short rows; now as one", file=sys.stderr, flush=True
        )
        while count and not fits(1, count * job.length):
            count -= max(1, count // 50)
        if not count:
            raise RuntimeError(f"not even {job.length} tokens fit")
        row.tokens, row.setting = count * job.length, trainee.proven_route()
    return row


def largest(fits: Callable[[int], bool]) -> int:
    """The largest number that fits, to within 2%, or 0."""
    low, high = 0, 1
    while fits(high):
        low, high = high, 2 * high
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _step(trainee: training.Trainee, rows: int, length: int) -> Callable[[], None]:
    return partial(trainee.run_pass, trainee.batches(replace(trainee.job, batches=((length,) * rows,))))


def _peak_mib(trainee: training.Trainee, rows: int, length: int) -> float | None:
    # An earlier trial's remains would fragment this one's memory.
    trainee.model.zero_grad()
    training.free_memory()
    try:
        return trainee.peak_bytes(_step(trainee, rows, length)) / MIB
    except RuntimeError as error:
        # On a full card the libraries' own allocations fail too, each with its own error.
        is_full = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
        if is_full or isinstance(error, torch.OutOfMemoryError):  # A memory plan's refusal is one too.
            return None
        raise
