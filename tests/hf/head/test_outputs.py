"""When logits are built, and what code gets that reads them when they were not."""

import numpy as np
import pytest
import torch
import transformers

import logitless
from logitless.hf import FallbackWarning, LogitsSkippedError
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


class Reading(transformers.LlamaForCausalLM):
    """Reads the logits only when it is given a keyword, or else only in batches longer than a probe's."""

    late = None

    def forward(self, input_ids, labels=None, teacher=None, focal=False, **kwargs):
        output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if teacher is not None:
            output.loss += (output.logits - teacher).pow(2).mean()
        if focal:
            output.loss *= 1 - output.logits.detach().softmax(-1).amax(-1).mean()
        if self.late is not None and input_ids.shape[1] > 4:
            self.late(output)
        return output


def reading():
    stock, patched = (tiny.fill(Reading(tiny.config(num_hidden_layers=1))) for _ in range(2))
    return stock, patched, logitless.patch(patched)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(
    "keywords", [{"teacher": torch.ones(2, 12, tiny.VOCAB)}, {"focal": True}], ids=["teacher", "focal"]
)
def test_a_forward_that_reads_the_logits_for_a_keyword_gets_real_ones(keywords, gradients):
    stock, patched, report = reading()
    inputs = {**tiny.batch(), **keywords}
    with torch.set_grad_enabled(gradients), pytest.warns(FallbackWarning, match="reads the logits.*token_scores"):
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
    tiny.assert_same_step(stock, patched, {**tiny.batch(), "focal": False})
    assert report.fused_calls == 1


READS = {
    "reduction": lambda output: output.logits.detach().std(),
    "prediction": lambda output: output.logits.argmax(-1),
    "number": lambda output: output.logits[0, 0, 0].item(),
    "comparison": lambda output: output.logits > 0,
    "through data": lambda output: output.logits.data.max(),
    "mask": lambda output: output.logits.__setitem__((..., slice(200, None)), -30),
    "added in place": lambda output: output.loss.add_(output.logits[0, 0, 0]),
    "added": lambda output: setattr(output, "loss", output.loss + output.logits[0, 0, 0]),
    "gradient": lambda output: output.logits.register_hook(print),
}


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_no_probe_could_see_is_an_error(read, gradients):
    _, patched, _ = reading()
    patched.late = read
    with torch.set_grad_enabled(gradients), pytest.raises(LogitsSkippedError, match="token_scores"):
        patched(**tiny.batch())


def test_a_compiled_subclass_is_one_graph_and_cannot_read_the_placeholder_either():
    stock, patched, _ = reading()
    torch.compiler.reset()
    output = torch.compile(patched, backend="eager", fullgraph=True)(**tiny.batch())
    assert tiny.is_fused(output) and torch.allclose(output.loss, stock(**tiny.batch()).loss)
    patched.late = READS["reduction"]
    with pytest.raises(LogitsSkippedError):
        torch.compile(patched, backend="eager")(**tiny.batch())
