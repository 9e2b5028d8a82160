"""Graphs that hold the decoder's FP8 matmuls."""

import pytest

import logitless
from logitless.ops.head import passes, routes
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import checkpointed, rows
from tests.hf.fp8_models import any_size, build, step  # noqa: F401
from tests.ops.setups import HOPPER


@pytest.mark.filterwarnings("ignore:logitless. precision='fp8' gives")
@pytest.mark.usefixtures("kernels", "any_size")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "checkpointed lora"])
def test_a_replay_rounds_the_weights_as_they_are_now(lora):
    eager, graphed = build(lora), checkpointed(build(lora)) if lora else build(lora)
    logitless.patch(eager, precision="fp8-all")
    report = logitless.patch(graphed, precision="fp8-all", graphs=True)
    step(graphed, rows(5, 3))
    for inputs in (rows(9, 4), rows(3, 11)):
        error, name = tiny.largest_error(step(graphed, inputs), step(eager, inputs))
        assert error < 0.02, f"{name} is off by {error:.1e}"
        for name, parameter in (*eager.named_parameters(), *graphed.named_parameters()):
            parameter.data.mul_(-1.5 if "proj" in name else 1)
    assert report.replayed_calls == 2 and report.layer_precisions == {"fp8": 3 * 3 * (1 + lora)}, str(report)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(("lora", "replayed"), [(True, passes.MAX_SCRATCH), (False, passes.FP8_SCRATCH)])
def test_beside_the_graphs_pool_a_frozen_head_takes_less_scratch(lora, replayed, monkeypatch):
    limits, default_budget = [], passes.HeadPasses.default_budget

    def noting(*args):
        limits.append(default_budget(*args).limit)
        return default_budget(*args)

    monkeypatch.setattr(routes, "FP8_LEAST", (0, 0, 0))
    with HOPPER.active():
        report = logitless.patch(model := build(lora).bfloat16(), precision="fp8", graphs=True, layers=False)
        step(model, rows(5, 3))
        monkeypatch.setattr(passes.HeadPasses, "default_budget", noting)
        step(model, rows(5, 3))
        step(model, rows(5, 3) | {"output_hidden_states": True})
    assert report.replayed_calls == 1 and report.ran_in_fp8, str(report)
    assert limits == [replayed, passes.FP8_SCRATCH]
