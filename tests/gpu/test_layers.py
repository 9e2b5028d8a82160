"""The layer kernels where only a GPU can show it: real sizes, 64-bit offsets, repeatability and a run of training."""

import functools

import pytest
import torch

import logitless
from logitless.ops.layers.dropout import draw, dropout_grads, dropout_matmul, dropped
from logitless.ops.layers.lora import add_lora
from tests.gpu.curves import curve
from tests.hf import tiny
from tests.ops.layers import cases as ops
from tests.ops.setups import Setup

pytestmark = pytest.mark.gpu

BF16 = Setup("general", torch.bfloat16)


def low_rank(base, down, up):
    return add_lora(lambda: base, down, up)


def heads_first(rope):
    return lambda q, k, cos, sin: rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


# Each takes a number of rows of 64 tokens, and gives a 7B model's shapes. The last inputs of rope take no gradient.
OPS = {
    "rms_norm": (logitless.rms_norm, ops.eager_norm, lambda rows: [(rows, 64, 3584), (3584,)]),
    "swiglu": (*ops.GATED["swiglu"], lambda rows: [(rows, 64, 18944)] * 2),
    "rope": (
        heads_first(logitless.rope),
        heads_first(ops.eager_rope),
        lambda rows: [(rows, 64, 28, 128), (rows, 64, 4, 128), (rows, 64, 128), (rows, 64, 128)],
    ),
    "lora": (
        low_rank,
        lambda base, down, up: base + down @ up,
        lambda rows: [(rows, 64, 3584), (rows, 64, 16), (16, 3584)],
    ),
}


def inputs(name, rows):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in OPS[name][2](rows)]
    return [each.requires_grad_(name != "rope" or index < 2) for index, each in enumerate(tensors)]


@pytest.mark.parametrize("name", OPS)
def test_accurate_and_repeatable_at_a_7b_model_s_sizes(name):
    ours, eager, _ = OPS[name]
    tensors = inputs(name, 16)
    ops.check(BF16, ours, eager, *tensors)
    assert all(map(torch.equal, *(ops.run(ours, tensors, torch.bfloat16) for _ in range(2))))


@pytest.mark.parametrize(("rank", "p"), [(0, 0.0), (16, 0.0), (16, 0.5), (64, 0.05)])
def test_a_joined_mlp_is_accurate_and_repeatable_at_a_7b_model_s_sizes(rank, p):
    ours, eager, tensors = ops.mlp_case(BF16, (rank,) * 3, tokens=(8, 128), hidden=3584, inner=18944, p=p)
    ops.check(BF16, ours, eager, *tensors)
    assert all(map(torch.equal, *(ops.run(ours, tensors, torch.bfloat16) for _ in range(2))))


def test_a_joined_mlp_has_offsets_past_32_bits():
    ours, _, (x, *tensors) = ops.mlp_case(BF16, (16,) * 3, tokens=(2**31 // 18944 // 64 + 2, 64), inner=18944)
    results = []
    for rows in (x, x[-1:]):
        output = ours(rows, *tensors)
        results.append([output[-1].clone(), torch.autograd.grad(output, rows, output.detach())[0][-1].clone()])
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() < 0.02 * want.norm()


def test_dropout_has_offsets_past_32_bits():
    """With ones for inputs, each result counts the entries that were kept."""
    dropout, ones = ops.seeded_dropout(0.5), functools.partial(torch.ones, device="cuda", dtype=torch.bfloat16)
    x, a = ones(2**31 // 18944 + 130, 18944), ones(16, 18944)
    with torch.no_grad():
        last, dxa = dropped(x, dropout)[-64:].float(), ones(len(x), 16)
        dxa[:-64] = 0
        dx, da = dropout_grads(dxa, a, dropout, x, needs_dx=True)
        assert torch.equal(dropout_matmul(x, a, dropout)[-64:, 0], last.sum(1).bfloat16())
    assert 0.99 < last.mean() < 1.01 and torch.equal(dx[-64:], 16 * last) and torch.equal(da[0], last.sum(0))


def test_each_replay_of_a_graph_draws_a_new_mask():
    x, graph, masks = torch.ones(64, 256, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        dropped(x, draw(0.5, x.device))
        with torch.cuda.graph(graph):
            y = dropped(x, draw(0.5, x.device))
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        masks.append(y != 0)
    assert torch.equal(masks[0], masks[2]) and 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


def first_output_and_gradient(name, tensors):
    output = OPS[name][0](*tensors)
    output = output[0] if isinstance(output, tuple) else output
    (gradient,) = torch.autograd.grad(output, tensors[0], output.detach())
    return output[-1].clone(), gradient[-1].clone()


def test_offsets_past_32_bits():
    for name in OPS:
        rows = 2**31 // torch.Size(OPS[name][2](1)[0]).numel() + 2
        tensors = inputs(name, rows)
        last = [
            each[-1:].detach().clone().requires_grad_(each.requires_grad) if len(each) == rows else each
            for each in tensors
        ]
        assert all(map(torch.equal, first_output_and_gradient(name, tensors), first_output_and_gradient(name, last))), (
            name
        )
        del tensors
        torch.cuda.empty_cache()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "mistral"])
def test_200_bf16_steps_on_real_text_track_the_stock_curve(family):
    *models, report = tiny.twins(family, hidden_size=128, intermediate_size=256, head_dim=32)
    want, got = (curve(model.cuda()) for model in models)
    assert (report.fused_calls, report.layer_route, report.layer_fallbacks) == (200, "triton", {})
    assert report.layer_calls == {kind: 200 * count for kind, count in report.fused_layers.items()}
    assert len(report.layer_calls) == 3 and want[-1] < 0.7 * want[0]
    torch.testing.assert_close(got, want, rtol=5e-3, atol=0)
