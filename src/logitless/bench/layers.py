"""Each memory-bound layer kernel at a 7B model's sizes, against a plain copy of as many bytes, and against Liger's.

A call is recorded in a CUDA graph and replayed, so that its time is the device's. The host's is measured apart.
The experts are bound by their matmuls, and `experts.py` times them.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import logitless
from logitless.bench import experts
from logitless.bench.failures import failure_noted
from logitless.bench.results import FLOOR, OURS, Report, Result, Row
from logitless.bench.timing import round_order, time_calls
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.layers import glu
from logitless.ops.layers.lora import add_lora

CASE = "layers"
ROWS, LENGTH, HIDDEN, INNER, HEADS, KEY_HEADS, WIDTH = 4, 2048, 3584, 18944, 28, 4, 128
ROUNDS, CALLS = 5, 10


@dataclass(frozen=True)
class Kernel:
    shapes: tuple[tuple[int, ...], ...]
    trained: int
    """How many of the inputs, from the first on, take a gradient."""
    moved: tuple[int, int]
    """Elements read and written, forward and backward."""
    ours: Callable[..., Any]
    liger: Callable[..., Any] | None


def _liger(name: str, *options: Any) -> Callable[..., Any]:
    def call(*tensors: Tensor) -> Any:
        from liger_kernel.transformers import functional

        return getattr(functional, name)(*tensors, *options)

    return call


def _heads_first(rope: Callable[..., Any]) -> Callable[..., Any]:
    return lambda q, k, cos, sin: rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def _gating_with_lora(gate: Tensor, up: Tensor, dout: Tensor, down: Tensor, second: Tensor, first: Tensor) -> Any:
    """The two passes of an MLP with LoRA, between its products."""
    inputs = [LoraOutput(each, down, second, 0.01) for each in (gate, up)]
    with torch.no_grad():
        product = glu.product(inputs, "silu")
        dout_sum = LoraOutput(dout, down, first.T)
        return product, glu.gradients(
            inputs, dout_sum, "silu", reuse_inputs=False, reuse_dout=False, recompute_output=True
        )


def _kernels() -> dict[str, Kernel]:
    x, inner, table = (ROWS, LENGTH, HIDDEN), (ROWS, LENGTH, INNER), (1, LENGTH, WIDTH)
    rotated = (ROWS, LENGTH, HEADS, WIDTH), (ROWS, LENGTH, KEY_HEADS, WIDTH), table, table
    norm, gate, turn = (ROWS * LENGTH * width for width in (HIDDEN, INNER, (HEADS + KEY_HEADS) * WIDTH))
    factors = inner, (ROWS, LENGTH, 16), (16, INNER)
    return {
        "rms_norm": Kernel((x, (HIDDEN,)), 2, (2 * norm, 3 * norm), logitless.rms_norm, _liger("liger_rms_norm", 1e-6)),
        "rope": Kernel(
            rotated, 2, (2 * turn, 2 * turn), _heads_first(logitless.rope), _heads_first(_liger("liger_rope"))
        ),
        "swiglu": Kernel((inner, inner), 2, (3 * gate, 5 * gate), logitless.swiglu, _liger("liger_swiglu")),
        "geglu": Kernel((inner, inner), 2, (3 * gate, 5 * gate), logitless.geglu, _liger("liger_geglu")),
        "lora": Kernel(factors, 0, (2 * gate, 0), lambda base, *rest: add_lora(lambda: base, *rest), None),
        "swiglu with lora": Kernel(
            (inner, inner, *factors[:2], (INNER, 16), (16, INNER)), 0, (3 * gate, 6 * gate), _gating_with_lora, None
        ),
    }


KERNELS: dict[str, Kernel | experts.Layer] = {**_kernels(), **experts.LAYERS}


def run(device: torch.device) -> Iterator[Result]:
    for name, kernel in KERNELS.items():
        yield _measure(name, kernel, device) if isinstance(kernel, Kernel) else experts.measure(CASE, name, device)


def _measure(name: str, kernel: Kernel, device: torch.device) -> Result:
    source = torch.randn(sum(kernel.moved) // 2, device=device, dtype=torch.bfloat16)
    target = torch.empty_like(source)
    rows, entries = [Row(FLOOR)], []
    # Recorded in a graph, a large `copy_` took half as long again as a kernel that moves the same bytes.
    entries.append((rows[0], _recorded(lambda: torch.neg(source, out=target))))
    for contender, function in ((OURS, kernel.ours), ("liger", kernel.liger)):
        if function is not None:
            rows.append(Row(contender))
            with failure_noted(rows[-1]):
                step = _step(kernel, function, device)
                entries.append((rows[-1], _recorded(step)))
                rows[-1].host_ms = _host_ms(step)
    for index in range(ROUNDS):
        for row, replay in round_order(entries, index):
            row.samples_ms.append(time_calls(replay, CALLS, device, lead_in=True))
    for row, _ in entries:
        row.ms = statistics.median(row.samples_ms)
        row.floor_ratio = row.ms / (rows[0].ms or row.ms)
    return Result(CASE, "forward and backward" if kernel.moved[1] else "forward", name, "bf16", rows)


def _step(kernel: Kernel, function: Callable[..., Any], device: torch.device) -> Callable[[], Any]:
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in kernel.shapes]
    upstream: list[Tensor] = []

    def step() -> Any:
        # New leaves, since Liger's kernels write over their inputs.
        leaves = [each.detach().requires_grad_(index < kernel.trained) for index, each in enumerate(tensors)]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream.extend(() if upstream or not kernel.trained else map(torch.randn_like, outputs))
        return torch.autograd.grad(outputs, leaves[: kernel.trained], upstream) if kernel.trained else outputs

    return step


def _recorded(step: Callable[[], Any]) -> Callable[[], None]:
    step()  # Compiling cannot be recorded.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.step = step  # type: ignore[attr-defined]  # It holds the tensors that the graph reads.
    return graph.replay


def _host_ms(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        step()
    return (time.perf_counter() - began) * 1e3 / CALLS


def markdown(report: Report) -> str:
    lines = [f"{report.machine()}.", "", "| Kernel | Contender | ms | Share of a copy's bandwidth | Host ms |"]
    lines.append("| --- | --- | ---: | ---: | ---: |")
    mixtures = [result for result in report.results if result.shape in experts.LAYERS]
    for result in [each for each in report.results if each not in mixtures]:
        for index, row in enumerate(result.rows[1:]):
            figures = f"{row.ms:.3f} | {1 / row.floor_ratio:.0%} | {row.host_ms:.3f}" if row.floor_ratio else None
            name = "" if index else f"{result.shape}, {result.title}"
            lines.append(f"| {name} | {row.contender} | {figures or f'{row.problem} | |'} |")
    return "\n".join([*lines, *experts.table(mixtures)])
