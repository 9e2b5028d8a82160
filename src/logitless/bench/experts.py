"""One layer of experts, forward and backward, beside dense matmuls of the same work, transformers' and Liger's."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.bench.failures import Unavailable, failure_noted
from logitless.bench.results import FLOOR, OURS, Result, Row
from logitless.bench.timing import round_order, time_calls
from logitless.kernels.layers.experts_types import Gate
from logitless.ops.layers.experts.mixture import mix
from logitless.ops.layers.experts.stacks import Stack

TOKENS, RANK, ROUNDS, CALLS = 8192, 16, 3, 5
FROZEN = "logitless, frozen with LoRA"
Step = Callable[[], Any]


class Layer(NamedTuple):
    model_type: str
    hidden: int
    inner: int
    experts: int
    top_k: int
    gate: Gate

    def flops(self, contender: str) -> int:
        """Count the experts' own matmuls: forward, the input's gradient and, if they train, the weights'."""
        return (2 if contender == FROZEN else 3) * 2 * TOKENS * self.top_k * 3 * self.hidden * self.inner


LAYERS = {
    "Qwen3-30B-A3B": Layer("qwen3_moe", 2048, 768, 128, 8, Gate()),
    "gpt-oss-20b": Layer("gpt_oss", 2880, 2880, 32, 4, Gate("silu", True, 7.0, 1.702, 1.0)),
}


class _Inputs:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.device, self.is_gpt_oss = layer, device, layer.model_type == "gpt_oss"
        torch.manual_seed(0)
        # Some experts are more popular than others, as under a trained router.
        scores = torch.randn(TOKENS, layer.experts, device=device) + 0.3 * torch.randn(layer.experts, device=device)
        top, self.chosen = scores.topk(layer.top_k)
        self.x, self.dy = (self.leaf(TOKENS, layer.hidden, size=1.0) for _ in range(2))
        self.weights = top.softmax(-1).bfloat16().requires_grad_()
        self.sizes = (2 * layer.inner, layer.hidden), (layer.hidden, layer.inner)
        self.stacks = [self._stack(*each) for each in self.sizes]

    def leaf(self, *shape: int, size: float = 0.02) -> Tensor:
        return (torch.randn(shape, device=self.device, dtype=torch.bfloat16) * size).requires_grad_()

    def _stack(self, outputs: int, inputs: int) -> Stack:
        count = self.layer.experts
        if self.is_gpt_oss:
            return Stack(self.leaf(count, inputs, outputs), self.leaf(count, outputs), transposed=True)
        return Stack(self.leaf(count, outputs, inputs))

    def step(self, forward: Callable[[], Tensor], stacks: list[Stack]) -> Step:
        trained = [each for stack in stacks for each in stack.tensors if each is not None and each.requires_grad]
        return lambda: torch.autograd.grad(forward(), [self.x, self.weights, *trained], self.dy)


def _dense(inputs: _Inputs) -> Step:
    rows = TOKENS * inputs.layer.top_k
    operands = [
        (inputs.leaf(rows, size), inputs.leaf(width, size), inputs.leaf(rows, width)) for width, size in inputs.sizes
    ]
    return torch.no_grad()(lambda: [(x @ weight.T, dy @ weight, dy.T @ x)[2] for x, weight, dy in operands])


def _ours(inputs: _Inputs, stacks: list[Stack] | None = None) -> Step:
    gate_up, down = stacks = stacks or inputs.stacks
    routed = inputs.x, inputs.chosen, inputs.weights
    return inputs.step(lambda: mix(*routed, gate_up, down, inputs.layer.gate, torch.bfloat16), stacks)


def _frozen(inputs: _Inputs) -> Step:
    count, stacks = inputs.layer.experts, []
    for stack, (width, size) in zip(inputs.stacks, inputs.sizes, strict=True):
        frozen = (None if each is None else each.detach() for each in stack.tensors[:2])
        factors = inputs.leaf(count, RANK, size), inputs.leaf(count, width, RANK)
        stacks.append(stack.with_tensors([*frozen, *factors]))
    return _ours(inputs, stacks)


def _transformers(inputs: _Inputs) -> Step:
    import transformers

    layer, count = inputs.layer, "num_local_experts" if inputs.is_gpt_oss else "num_experts"
    config = transformers.AutoConfig.for_model(layer.model_type, num_hidden_layers=1, **{count: layer.experts})
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    if not hasattr(module, "has_gate"):
        raise Unavailable("this transformers has no grouped matmuls")
    for name, stack in zip(("gate_up_proj", "down_proj"), inputs.stacks, strict=True):
        vars(module).update({name: stack.weight, f"{name}_bias": stack.bias})
    return inputs.step(lambda: module(inputs.x, inputs.chosen, inputs.weights), inputs.stacks)


def _liger(inputs: _Inputs) -> Step:
    if inputs.is_gpt_oss:
        raise Unavailable("it has only plain SwiGLU")
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tensors = inputs.x, *(each.weight for each in inputs.stacks), inputs.chosen.int(), inputs.weights
    return inputs.step(lambda: LigerFusedMoEFunction.apply(*tensors), inputs.stacks)


CONTENDERS = {FLOOR: _dense, OURS: _ours, FROZEN: _frozen, "transformers": _transformers, "liger": _liger}


def measure(case: str, name: str, device: torch.device) -> Result:
    """The GPU is the slower side here, so the calls need no graph."""
    inputs, rows, entries = _Inputs(LAYERS[name], device), [Row(each) for each in CONTENDERS], []
    for row in rows:
        with failure_noted(row):
            (step := CONTENDERS[row.contender](inputs))()
            entries.append((row, step))
    for index in range(ROUNDS):
        for row, step in round_order(entries, index):
            row.samples_ms.append(time_calls(step, CALLS, device, lead_in=True))
    for row, _ in entries:
        row.ms = statistics.median(row.samples_ms)
    return Result(case, "forward and backward", name, "bf16", rows)


def table(results: list[Result]) -> list[str]:
    lines = ["", f"| Experts, {TOKENS} tokens | Contender | ms | TFLOPS |", "| --- | --- | ---: | ---: |"]
    for result in results:
        for index, row in enumerate(result.rows):
            flops = LAYERS[result.shape].flops(row.contender)
            figures = f"{row.ms:.2f} | {flops / row.ms / 1e9:.0f}" if row.ms else f"{row.problem} |"
            name = "dense matmuls of the same work" if row.contender == FLOOR else row.contender
            lines.append(f"| {'' if index else result.shape} | {name} | {figures} |")
    return lines if results else []
