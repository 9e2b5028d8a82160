"""A patched model's loss and gradients, for each way of calling it."""

import pytest
import torch

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny

FAMILIES = {
    "untied": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "bias": ("phi", {}),
    "soft-cap": ("gemma2", {"final_logit_softcapping": 2.0}),
    "divisor": ("granite", {"logits_scaling": 3.0}),
    "multiplier": ("cohere", {"logit_scale": 0.3}),
    "auxiliary loss": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}),
}


@pytest.mark.parametrize(("family", "changes"), FAMILIES.values(), ids=FAMILIES)
def test_no_term_is_dropped(family, changes):
    stock, patched, report = tiny.twins(family, **changes)
    for seed in range(2):  # The first call's tail is checked at once, later ones at the end of the backward pass.
        tiny.assert_same_step(stock, patched, tiny.batch(seed))
    assert (report.fused_calls, report.route, report.fallbacks) == (2, "torch", {})


def test_bf16_autocast_over_fp32_weights():
    stock, patched, _ = tiny.twins("gemma2", final_logit_softcapping=2.0)
    with torch.autocast("cpu", torch.bfloat16):
        _, gradients = tiny.assert_same_step(stock, patched, tolerance=3e-2)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}


def test_bf16_weights():
    stock, patched, _ = tiny.twins("granite", logits_scaling=3.0)
    output, _ = tiny.assert_same_step(stock.bfloat16(), patched.bfloat16(), tolerance=3e-2)
    assert output.loss.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    stock, patched, _ = tiny.twins()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.assert_same_step(stock, patched)


@pytest.mark.parametrize("count", [37, torch.tensor(37), torch.tensor([[37]])], ids=["int", "tensor", "scattered"])
def test_num_items_in_batch(count):
    stock, patched, _ = tiny.twins()
    tiny.assert_same_step(stock, patched, {**tiny.batch(), "num_items_in_batch": count})


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_four_uneven_micro_batches_equal_one_batch(kind):
    stock, patched, report = tiny.twins()
    inputs = tiny.batch(rows=4)
    _, want = tiny.step(stock, inputs)
    count = kind(int((inputs["labels"][:, 1:] != -100).sum()))
    for row in range(4):
        patched(
            **{name: value[row : row + 1] for name, value in inputs.items()}, num_items_in_batch=count
        ).loss.backward()
    assert tiny.largest_error({name: each.grad for name, each in patched.named_parameters()}, want)[0] < 2e-5
    assert report.fused_calls == 4


def test_shift_labels_are_enough_alone():
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    alone = {"input_ids": inputs["input_ids"], "shift_labels": tiny.shifted(inputs["labels"])}
    tiny.assert_same_step(stock, patched, alone, stock_inputs=inputs)
    tiny.assert_same_step(stock, patched, {**alone, "skip_logits": False}, stock_inputs=inputs, fused=False)
    with torch.no_grad():
        output = patched.eval()(**alone)
        torch.testing.assert_close(output.loss, stock.eval()(**inputs).loss)
    assert tiny.is_fused(output)


def test_shift_labels_win_over_labels():
    stock, patched, _ = tiny.twins()
    tiny.assert_same_step(stock, patched, {**tiny.batch(), "shift_labels": tiny.batch(1)["labels"]})


def test_another_ignore_index():
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    inputs["labels"] = inputs["labels"].masked_fill(inputs["labels"] < 0, 5)
    tiny.assert_same_step(stock, patched, {**inputs, "ignore_index": 5})


def test_no_targets_give_zero_loss_and_zero_gradients():
    _, patched, _ = tiny.twins()
    output, gradients = tiny.step(patched, {**tiny.batch(), "labels": torch.full((tiny.BATCH, tiny.LENGTH), -100)})
    assert tiny.is_fused(output) and output.loss == 0
    assert gradients.keys() == dict(patched.named_parameters()).keys()
    assert not any(gradient.any() for gradient in gradients.values())


def test_two_forwards_share_a_backward_pass():
    gradients = []
    *models, report = tiny.twins("gemma2", final_logit_softcapping=2.0)
    for model in models:
        loss = model(**tiny.batch(0)).loss
        loss *= 3
        (loss - 0.4 * model(**tiny.batch(1)).loss).backward()
        gradients.append({name: each.grad for name, each in model.named_parameters()})
    assert tiny.largest_error(*gradients)[0] < 2e-5
    assert report.fused_calls == 2


def test_labels_by_position():
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    output = patched(inputs["input_ids"], None, None, None, None, inputs["labels"])
    assert tiny.is_fused(output)
    torch.testing.assert_close(output.loss, stock(**inputs).loss)


def test_a_tuple_keeps_its_positions():
    stock, patched, _ = tiny.twins()
    inputs = {**tiny.batch(), "return_dict": False, "output_hidden_states": True}
    got, want = patched(**inputs), stock(**inputs)
    assert isinstance(got, tuple) and len(got) == len(want)
    torch.testing.assert_close((got[0], got[2]), (want[0], want[2]))
    with pytest.raises(AttributeError, match="skip_logits=False"):
        got[1].argmax(-1)


def test_kept_positions_with_their_own_labels():
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    last = tiny.shifted(inputs["labels"])[:, -5:].contiguous()
    tiny.assert_same_step(stock, patched, {**inputs, "shift_labels": last, "logits_to_keep": 5})


def test_labels_that_do_not_fit_fail_as_on_the_stock_model():
    _, patched, _ = tiny.twins()
    with pytest.warns(FallbackWarning, match="one position for each label"), pytest.raises(ValueError, match="size"):
        patched(**tiny.batch(), logits_to_keep=5)


@pytest.mark.parametrize("label", [tiny.VOCAB, -1])
def test_a_label_out_of_range_is_named(label):
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    inputs["labels"][1, 9] = label
    with pytest.raises(ValueError, match=rf"label {label} at position \[1, 8\]") as caught:
        patched(**inputs)
    assert "out of range" in str(caught.value)
    tiny.assert_same_step(stock, patched)


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"labels": [[1, 2]]}, TypeError, "labels must be a tensor, not list"),
        ({"skip_logits": "no"}, TypeError, "not 'no'"),
        ({"labels": None, "skip_logits": True}, ValueError, "needs labels"),
    ],
)
def test_bad_arguments_to_the_forward(inputs, error, words):
    with pytest.raises(error, match=words):
        tiny.twins()[1](**{**tiny.batch(), **inputs})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_evaluation(mode, family):
    stock, patched = tiny.model(family).eval(), tiny.model(family).eval()
    with mode():
        logitless.patch(patched)
        output = patched(**tiny.batch())
        torch.testing.assert_close(output.loss, stock(**tiny.batch()).loss)
    assert tiny.is_fused(output)
