"""Graphs that hold the decoder's FP8 matmuls."""

import pytest

import logitless
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import checkpointed, rows
from tests.hf.fp8_models import any_size, build, step  # noqa: F401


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
