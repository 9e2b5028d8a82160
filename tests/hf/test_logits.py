"""When logits are built, and what code gets that reads them when they were not."""

import numpy as np
import pytest
import torch

import logitless
from tests.hf import tiny


def test_loss_only_evaluation_builds_no_logits():
    vocab, length = 2**15, 2**9
    stock, patched, _ = tiny.twins(vocab_size=vocab, num_hidden_layers=1)
    largest = {}
    for name, model in (("stock", stock), ("patched", patched)):
        with torch.no_grad(), tiny.LargestTensor() as seen:
            model.eval()(**tiny.batch(rows=4, length=length))
        largest[name] = seen.elements
    assert largest["stock"] == 4 * length * vocab
    assert largest["patched"] <= largest["stock"] / 2


def test_without_labels_the_logits_are_real():
    stock, patched, _ = tiny.twins()
    ids = tiny.batch()["input_ids"]
    assert torch.equal(patched(ids).logits, stock(ids).logits)


def test_skip_logits_false_gives_the_stock_call():
    stock, patched = tiny.model("gemma2"), tiny.model("gemma2")
    report, inputs = logitless.patch(patched, layers=False), tiny.batch()
    output, _ = tiny.assert_same_step(
        stock, patched, {**inputs, "skip_logits": False}, stock_inputs=inputs, fused=False, tolerance=1e-30
    )
    assert torch.equal(output.logits, stock(**inputs).logits)
    assert (report.fused_calls, report.fallbacks) == (0, {})


USES = {
    "attribute": lambda output: output.logits.shape,
    "key": lambda output: output["logits"].float(),
    "position": lambda output: output[1][:, :-1],
    "get": lambda output: output.get("logits") * 2,
    "torch function": lambda output: torch.argmax(output.logits, -1),
    "loss": lambda output: torch.nn.functional.cross_entropy(output.logits, torch.zeros(2).long()),
    "numpy": lambda output: np.argmax(output.logits),
    "length": lambda output: len(output.logits),
    "iteration": lambda output: list(output.logits),
    "truth": lambda output: bool(output.logits),
    "beside a tensor": lambda output: torch.ones(1) + output.logits,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_of_skipped_logits_names_the_switch(use):
    output = tiny.twins()[1](**tiny.batch())
    with pytest.raises(AttributeError, match="skip_logits=False"):
        use(output)


@pytest.mark.parametrize("skip_logits", [True, False])
def test_token_accuracy(skip_logits):
    stock, patched, _ = tiny.twins("granite", logits_scaling=3.0)
    inputs = tiny.batch()
    aligned = stock(inputs["input_ids"]).logits.argmax(-1)
    aligned[0, :6] = (aligned[0, :6] + 1) % tiny.VOCAB
    aligned[1, :4] = -100
    output = patched(inputs["input_ids"], shift_labels=aligned, return_token_accuracy=True, skip_logits=skip_logits)
    assert tiny.is_fused(output) == skip_logits
    assert output.token_accuracy.item() == pytest.approx(14 / 20)
    # Engines take an output apart and put it together again.
    rebuilt = torch.utils._pytree.tree_map(lambda value: value, output)
    assert rebuilt.token_accuracy is output["token_accuracy"] and isinstance(rebuilt, type(stock(**inputs)))
    assert "token_accuracy" not in patched(**inputs)


@pytest.mark.parametrize("skip_logits", [True, False])
def test_predicted_tokens(skip_logits):
    stock, patched, _ = tiny.twins()
    inputs = tiny.batch()
    want = stock(**inputs).logits.argmax(-1).masked_fill(tiny.shifted(inputs["labels"]) == -100, -1)
    output = patched(**inputs, return_predicted_tokens=True, skip_logits=skip_logits)
    assert tiny.is_fused(output) == skip_logits and "token_accuracy" not in output
    assert torch.equal(output.predicted_tokens, want.flatten())


@pytest.mark.parametrize("count", [None, 50, torch.tensor(50)])
@pytest.mark.parametrize("skip_logits", [True, False])
def test_token_scaling(skip_logits, count):
    stock, patched, _ = tiny.twins("gemma2", final_logit_softcapping=2.0)

    def scaled(logits, labels, vocab_size, **keywords):
        aligned = tiny.shifted(labels)
        log_probs = logits.log_softmax(-1)[aligned != -100].gather(-1, aligned[aligned != -100][:, None])
        return -(log_probs.exp().detach() * log_probs).sum() / (count or len(log_probs))

    stock.loss_function = scaled
    inputs = {**tiny.batch(), "use_token_scaling": True, "skip_logits": skip_logits, "num_items_in_batch": count}
    tiny.assert_same_step(stock, patched, inputs, stock_inputs=tiny.batch(), fused=skip_logits)


def test_token_scaling_that_cannot_reach_the_loss_is_an_error():
    patched = tiny.twins()[1]
    patched.loss_function = lambda logits, **keywords: logits.sum()
    with pytest.raises(RuntimeError, match="use_token_scaling=True cannot reach"):
        patched(**tiny.batch(), use_token_scaling=True, skip_logits=False)
