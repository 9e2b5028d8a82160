"""The decoder in FP8 at sizes that pass the real thresholds, which only a GPU can run."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import logitless
from logitless.bench.step.contenders import parse_contender
from logitless.bench.step.jobs import JOBS
from logitless.bench.step.models import build_model
from logitless.ops.layers.mlp import mlp
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import rows
from tests.hf.fp8_models import FP8_ERROR, step
from tests.ops.layers import cases
from tests.ops.layers.test_fp8 import MATMUL, MLP, error, fp8_linear, in_fp8
from tests.ops.setups import DEVICE, HOPPER

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:logitless. precision='fp8' gives")]


@pytest.fixture(autouse=True)
def hopper():
    with HOPPER.active():
        yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("ranks", [(0, 0, 0), (16, 16, 16)], ids=str)
def test_a_7b_model_s_mlp_is_close_and_repeatable(ranks):
    sizes = {"tokens": (3001,), "hidden": 3584, "inner": 18944}
    ours, eager, tensors = cases.mlp_case(HOPPER, ranks, function=in_fp8(mlp), **sizes)
    got = cases.run(ours, tensors, torch.bfloat16)
    assert all(map(torch.equal, got, cases.run(ours, tensors, torch.bfloat16)))
    assert max(map(error, got, cases.run(eager, tensors, torch.float32))) < MLP


@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 16, 129, 2049, 32769])
@pytest.mark.parametrize(("inputs", "outputs"), [(8208, 128), (2880, 3584)])
def test_any_number_of_tokens(tokens, inputs, outputs):
    shapes = (tokens, inputs), (outputs, inputs), outputs
    tensors = [HOPPER.leaf(torch.randn(shape, device=DEVICE)) for shape in shapes]
    wanted = cases.run(F.linear, tensors, torch.float32)
    assert max(map(error, cases.run(fp8_linear, tensors, torch.bfloat16), wanted)) < 2 * MATMUL


def test_a_long_sum_of_terms_of_one_sign_loses_nothing():
    x, dy = torch.rand(2, 16384, 256, device=DEVICE, dtype=torch.bfloat16)
    weight = HOPPER.leaf(torch.randn(256, 256))
    (got,) = torch.autograd.grad(fp8_linear(x, weight), weight, dy)
    assert error(got.double(), dy.double().T @ x.double()) < 0.01


@pytest.mark.parametrize("name", ["qwen7b-full-ckpt", "qwen7b-lora-dropout", "qwen7b-qlora"])
def test_a_padded_step_is_close_to_the_exact_one_with_graphs_or_without(name):
    job, inputs = JOBS[name], rows(1500, 1001, 300)
    job = dataclasses.replace(job, config=job.config | {"num_hidden_layers": 1, "vocab_size": 256})
    model = build_model(job, parse_contender("logitless"), DEVICE)

    def seeded_step():
        torch.manual_seed(0)
        return step(model, inputs)

    logitless.patch(model)
    want = seeded_step()
    with pytest.MonkeyPatch.context() as patcher:  # Timing must not decide whether it is replayed.
        patcher.setattr("logitless.hf.backbone.graphs.recording.LEAST_GAIN", -100)
        report = logitless.patch(model, precision="fp8-all", graphs=True)
        errors = [tiny.largest_error(seeded_step(), want)[0] for _ in range(3)]
    assert min(errors) > 0.02 and max(errors) < FP8_ERROR, errors
    assert report.layer_precisions.keys() == {"fp8"} and report.replayed_calls == 2, str(report)
    assert report.tokens_computed < report.tokens_given
