"""`precision="fp8-all"`: the decoder's matmuls run in FP8 where they can, and the report says where they do not."""

import copy

import pytest
import torch

import logitless
from logitless.hf.layers import fp8
from logitless.ops.backend import force_route
from tests.hf import tiny
from tests.hf.fp8_models import FP8_ERROR, any_size, build, matmuls, step  # noqa: F401
from tests.hf.models import batch

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:logitless. precision='fp8' gives"),
]


@pytest.mark.parametrize(("lora", "count"), [(False, 7 + 4 + 7), (True, 7 + 4)], ids=["full", "lora"])
def test_a_step_is_close_to_the_exact_one_and_checkpointing_changes_no_bit(matmuls, lora, count):  # noqa: F811
    model = build(lora)
    want = step(model)
    report = logitless.patch(model, precision="fp8-all")
    matmuls.clear()
    got = step(model)
    assert 0.015 < tiny.largest_error(got, want)[0] < FP8_ERROR
    assert len(matmuls) == count and report.layer_precisions == {"fp8": 3} and "matmuls  3 x fp8" in str(report)
    assert report.fused_layers.get("linear", 0) == (0 if lora else 4)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert tiny.largest_error(step(model), got)[0] == 0


def test_the_norms_round_for_the_projections_unless_a_hook_could_edit_their_results(monkeypatch):
    model, taken, take = build(), [], fp8._take_from_norm
    logitless.patch(model, precision="fp8-all")
    monkeypatch.setattr(fp8, "_take_from_norm", lambda *each: taken.append(take(*each)) or taken[-1])
    want = step(model)
    layer = model.model.layers[0]
    layer.input_layernorm.register_forward_hook(lambda *_: None)
    layer.mlp.register_forward_pre_hook(lambda *_: None)
    assert tiny.largest_error(step(model), want)[0] == 0
    assert [each is not None for each in taken] == [True, False, True, False, False, False]


def test_a_weight_that_is_changed_through_data_is_rounded_anew():
    model = build(lora=True)
    logitless.patch(model, precision="fp8-all")
    before = step(model)
    for name, parameter in model.named_parameters():
        parameter.data.mul_(-2 if "base_layer.weight" in name else 1)
    twin, got = copy.deepcopy(model), step(model)
    assert tiny.largest_error(got, step(twin))[0] == 0 and tiny.largest_error(got, before)[0] > 0.5
    assert twin.get_base_model()._logitless.report.layer_precisions == {"fp8": 6}


@pytest.mark.parametrize("reason", ["too small to gain", "not a Hopper", "in torch.float16", "a multiple of 16"])
def test_what_stays_exact_says_so(matmuls, monkeypatch, reason):  # noqa: F811
    model = build(intermediate_size=40, head_dim=6) if "multiple" in reason else build()
    model = model.half() if "float16" in reason else model
    monkeypatch.setattr(fp8, "LEAST", fp8.Least(2048 if "small" in reason else 0, 0, 0))
    with force_route("general" if "Hopper" in reason else "hopper"):
        logitless.patch(model)
        want, report = step(model), logitless.patch(model, precision="fp8-all")
        matmuls.clear()
        with pytest.warns(UserWarning, match=f"leaves matmuls of the decoder exact, as .*{reason}"):
            got = step(model)
    assert tiny.largest_error(got, want)[0] < 0.02 and not matmuls and "matmuls  3 x exact, as" in str(report)


def test_projections_that_are_not_joined_stay_exact_and_say_so(matmuls):  # noqa: F811
    model = build(lora=True)
    report = logitless.patch(model, precision="fp8-all")
    with pytest.warns(UserWarning, match="decoder exact, as projections are not joined: .* differ in dtype"):
        model(**batch())
    assert not matmuls and "fp8" not in report.layer_precisions


@torch.no_grad()
def test_evaluation_is_exact_and_another_patch_or_none_leaves_no_linear_swapped():
    model = build().eval()
    logitless.patch(model)
    want, report = model(**batch()).loss, logitless.patch(model, precision="fp8-all")
    assert model(**batch()).loss == want and not report.notes
    assert report.layer_precisions == {"exact, as the model is in evaluation mode": 3}
    assert "linear" not in logitless.patch(model, precision="fp8").fused_layers
    assert "forward" not in vars(model.model.layers[0].self_attn.q_proj)


@pytest.mark.parametrize("options", [{"layers": False}, {"head": False}], ids=str)
def test_it_needs_the_head_and_the_layers(options):
    with pytest.raises(ValueError, match=f"precision='fp8-all' .* {next(iter(options))}=False"):
        logitless.patch(build(), precision="fp8-all", **options)
