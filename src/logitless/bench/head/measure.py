"""Measure one case on one set of inputs: check every contender, then time those that were right."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from logitless.bench.failures import failure_noted
from logitless.bench.head.cases import Case, Step
from logitless.bench.head.contenders import Loss
from logitless.bench.head.floor import matmul_floor
from logitless.bench.head.inputs import Inputs
from logitless.bench.head.reference import PER_TOKEN, Outputs, largest_error, relative_error
from logitless.bench.memory import MIB, with_peak_bytes
from logitless.bench.results import FLOOR, Row
from logitless.bench.timing import SETTLED_MS, calls_per_sample, round_order, time_calls

# Rounding the logits to bf16 costs about 1e-2. Ten times that is a different function.
MAX_ERROR = 0.1


@dataclass
class Entry:
    row: Row
    step: Step
    call_ms: float = 0.0


def measure(case: Case, inputs: Inputs, reference: Outputs, names: Sequence[str], rounds: int) -> list[Row]:
    device = inputs.hidden.device
    floor = Row(FLOOR)
    rows, entries = [floor], []
    with failure_noted(floor):
        entries.append(Entry(floor, matmul_floor(inputs, case.gradients)))
        entries[0].step()
    for name in names:
        absent = Row(name)
        with failure_noted(absent):
            for setting, loss in case.contenders[name](inputs).items():
                entry = Entry(Row(name, setting), make_step(loss, inputs, case))
                with failure_noted(entry.row):
                    check(entry, reference, case, device)
                rows.append(entry.row)
                entries.append(entry)
        if absent.problem:
            rows.append(absent)
    time_in_rounds(entries, rounds, device)
    for row in rows:
        if not row.problem:
            row.ms = statistics.median(row.samples_ms)
            row.floor_ratio = row.ms / floor.ms if floor.ms else None
    return rows


def make_step(loss_of: Loss, inputs: Inputs, case: Case) -> Step:
    hidden = inputs.hidden.detach().requires_grad_("dX" in case.gradients)
    weight = inputs.weight.detach().requires_grad_("dW" in case.gradients)
    wanted = [{"dX": hidden, "dW": weight}[name] for name in case.gradients]

    def step() -> Outputs:
        with torch.set_grad_enabled(bool(wanted)):
            found = loss_of(hidden, weight, inputs.target)
            found = found if isinstance(found, dict) else {"loss": found}
            loss = found["loss"]
            if case.loss_scale != 1.0:
                loss = loss.float() * case.loss_scale
        gradients = torch.autograd.grad(loss, wanted) if wanted else ()
        found = {name: value.detach() for name, value in {**found, "loss": loss}.items()}
        return found | dict(zip(case.gradients, gradients, strict=True))

    return step


def check(entry: Entry, reference: Outputs, case: Case, device: torch.device) -> None:
    """Fill in the row's memory and errors, and rule it out if its result is wrong."""
    entry.step()  # The first call compiles, and allocates workspaces that later calls reuse.
    outputs, peak = with_peak_bytes(entry.step, device)
    row = entry.row
    row.peak_mib = peak / MIB
    row.scratch_mib = (peak - sum(outputs[name].nbytes for name in case.gradients)) / MIB
    for name, value in outputs.items():
        error = relative_error(value, reference[name], case.loss_scale)
        if math.isfinite(error):
            row.errors[name] = largest_error(value, reference[name]) if name in PER_TOKEN else error
        if not error <= MAX_ERROR:
            row.problem = f"wrong result: the relative error of {name} is {error:.1e}"


def time_in_rounds(entries: Sequence[Entry], rounds: int, device: torch.device) -> None:
    for entry in _standing(entries):
        with failure_noted(entry.row):
            entry.call_ms = time_calls(entry.step, 1, device)
    for index in range(rounds):
        for entry in round_order(_standing(entries), index):
            with failure_noted(entry.row):
                calls, lead_in = calls_per_sample(entry.call_ms), entry.call_ms < SETTLED_MS
                entry.row.samples_ms.append(time_calls(entry.step, calls, device, lead_in))


def _standing(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.row.problem]
