"""Models whose forward does something that the fused op cannot, before the patch or after it."""

import functools
import types

import pytest
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

import logitless
from logitless.hf import FallbackWarning, LogitsSkippedError
from tests.hf import tiny


class Custom(transformers.LlamaForCausalLM):
    """A forward with a place for each kind of extra step."""

    def __init__(self, config, **steps):
        super().__init__(config)
        self.steps = steps
        self.unseen_steps = {}  # Only for batches longer than a probe's.
        self.after_head = torch.nn.Identity()

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        steps = self.unseen_steps if input_ids.shape[1] > 4 and self.unseen_steps else self.steps
        step = lambda name, value, *more: steps.get(name, lambda value, *_: value)(value, *more)  # noqa: E731
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        logits = step("logits", self.after_head(self.lm_head(hidden)), self, hidden)
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        passed = step("keywords", kwargs)
        loss = self.loss_function(logits, step("labels", labels, input_ids), logits.shape[-1], **passed)
        return CausalLMOutputWithPast(step("loss", loss, logits), logits, hidden_states=step("other", None, logits))


def custom(**steps):
    return [tiny.fill(Custom(tiny.config(num_hidden_layers=1), **steps)) for _ in range(2)]


FUSABLE = {
    "scale in place": {"logits": lambda logits, *_: logits.mul_(0.25)},
    "scale and soft-cap": {"logits": lambda logits, *_: 3 * torch.tanh(logits * 0.5)},
    "trimmed vocabulary": {"logits": lambda logits, *_: logits[..., : tiny.VOCAB - 3].contiguous()},
    "flattened": {"logits": lambda logits, *_: logits.flatten(0, 1)},
    "loss reweighted": {"loss": lambda loss, _: loss * 0.3 + 1},
    "keywords dropped": {"keywords": lambda _: {}},
}


@pytest.mark.parametrize("steps", FUSABLE.values(), ids=FUSABLE)
def test_a_transform_is_found_without_knowing_the_model(steps):
    stock, patched = custom(**steps)
    logitless.patch(patched, strict=True)
    for seed in range(2):
        inputs = {name: each.clamp(max=tiny.VOCAB - 4) for name, each in tiny.batch(seed).items()}
        tiny.assert_same_step(stock, patched, {**inputs, "num_items_in_batch": 50})


def banned(logits, *_):
    logits[..., 1:3] = -1e4
    return logits


UNFUSABLE = {
    "offset": ("more to the logits", {"logits": lambda logits, *_: logits + torch.arange(logits.shape[-1]) / 99}),
    "clamp": ("more to the logits", {"logits": lambda logits, *_: logits.clamp(-1, 1)}),
    "banned tokens": ("more to the logits", {"logits": banned}),
    "scaled gradient": ("gradient of the logits", {"logits": lambda logits, *_: (logits + logits.detach()) / 2}),
    "by mode": ("differently in training", {"logits": lambda logits, model, _: logits * (2 if model.training else 1)}),
    "two heads": ("head 2 times", {"logits": lambda logits, model, hidden: logits + model.lm_head(hidden)}),
    "z-loss": ("another term", {"loss": lambda loss, logits: loss + logits.logsumexp(-1).square().mean()}),
    "other output": ("`hidden_states` reads", {"other": lambda _, logits: (logits.softmax(-1),)}),
    "weighted by confidence": (
        "another term",
        {"loss": lambda loss, logits: loss * logits.detach().softmax(-1).amax(-1).mean()},
    ),
    "predictions": ("`hidden_states` reads", {"other": lambda _, logits: (logits.argmax(-1),)}),
    "offset of zeros": ("one column", {"logits": lambda logits, *_: logits + torch.zeros(tiny.VOCAB)}),
    "masked labels": ("rewrites the labels", {"labels": lambda labels, ids: labels.masked_fill(ids == 200, -100)}),
    "masked in place": ("rewrites the labels", {"labels": lambda labels, ids: labels.masked_fill_(ids == 200, -100)}),
    "own divisor": ("num_items_in_batch=5", {"keywords": lambda _: {"num_items_in_batch": 5}}),
    "fixed width": ("cannot be probed", {"logits": lambda logits, *_: logits.view(*logits.shape[:2], tiny.VOCAB)}),
}


def assert_left_stock(stock, model, words):
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    with pytest.raises(logitless.UnsupportedModelError, match=words):
        logitless.patch(model, strict=True)
    with pytest.warns(FallbackWarning, match=words) as caught:
        report = logitless.patch(model, layers=False)
    assert len(caught) == 1 and not report.fused and words in str(report)
    assert {name: set(vars(module)) for name, module in model.named_modules()} == before
    tiny.assert_same_step(stock, model, fused=False, tolerance=1e-30)


@pytest.mark.parametrize(("words", "steps"), UNFUSABLE.values(), ids=UNFUSABLE)
def test_anything_else_stays_stock_with_one_warning(words, steps):
    assert_left_stock(*custom(**steps), words)


def test_a_module_with_weights_after_the_head_stays_stock():
    models = custom()
    for model in models:
        model.after_head = torch.nn.PReLU()
    assert_left_stock(*models, "pass through PReLU")


def with_a_gain(trained):
    """A parameter on the model itself, which no module's call gives away. At 1 it leaves no mark on the values."""
    models = custom(logits=lambda logits, model, _: logits * model.gain)
    for model in models:
        model.gain = torch.nn.Parameter(torch.ones(()), requires_grad=trained)
    return models


def test_a_learned_scale_stays_stock():
    assert_left_stock(*with_a_gain(trained=True), "trainable weights")


@pytest.mark.parametrize("head_is_trained", [True, False])
def test_a_frozen_scale_is_fused_and_thawing_it_is_an_error(head_is_trained):
    stock, patched = with_a_gain(trained=False)
    logitless.patch(patched, strict=True)
    tiny.assert_same_step(stock, patched)
    patched.requires_grad_(head_is_trained).gain.requires_grad_()
    for call in (patched, functools.partial(logitless.token_scores, patched)):
        with pytest.raises(RuntimeError, match=r"trainable weights.*skip_logits=False"):
            call(**tiny.batch())


def test_a_soft_cap_that_is_a_module_is_found():
    stock, patched = custom()
    stock.after_head = patched.after_head = torch.nn.Tanh()
    assert "soft-cap 1" in logitless.patch(patched).head
    tiny.assert_same_step(stock, patched)


def test_an_architecture_with_its_own_loss_stays_stock():
    sizes = {"vocab_size": tiny.VOCAB, "d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32}
    models = (tiny.fill(transformers.BartForCausalLM(transformers.BartConfig(**sizes))) for _ in range(2))
    assert_left_stock(*models, "computes its loss itself")


def replace_loss(model):
    model.loss_function = lambda logits, *_, **__: logits.square().mean()


def hook_the_head(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: banned(logits.clone()))


def replace_head_forward(model):
    inner = model.lm_head.forward
    model.lm_head.forward = lambda hidden: inner(hidden).flip(-1)


def subclass_the_head(model):
    class Normalised(torch.nn.Linear):
        def forward(self, hidden):
            return hidden @ torch.nn.functional.normalize(self.weight).T

    model.lm_head = tiny.fill(Normalised(32, tiny.VOCAB, bias=False))


CHANGES = {
    "loss function": replace_loss,
    "a hook from": hook_the_head,
    "was replaced by code": replace_head_forward,
    "Normalised": subclass_the_head,
}


@pytest.mark.parametrize("words", CHANGES)
def test_changed_before_the_patch(words):
    models = tiny.model(), tiny.model()
    for model in models:
        CHANGES[words](model)
    assert_left_stock(*models, words)


@pytest.mark.parametrize("words", CHANGES)
def test_changed_after_the_patch(words):
    stock, patched, report = tiny.twins()
    for model in (stock, patched):
        CHANGES[words](model)
    with pytest.warns(FallbackWarning, match=words) as caught:
        for _ in range(2):
            tiny.assert_same_step(stock, patched, fused=False)
    assert len(caught) == 1 and list(report.fallbacks.values()) == [2] and words in str(report)


def test_a_hook_on_all_modules_is_given_logits():
    _, patched, report = tiny.twins()
    widths = {}

    def measure(module, args, output):
        if module is patched.lm_head:
            widths["head"] = output.shape[-1]

    with torch.nn.modules.module.register_module_forward_hook(measure), pytest.warns(FallbackWarning, match="a hook"):
        patched(**tiny.batch())
    assert widths == {"head": tiny.VOCAB} and report.fused_calls == 0
    assert tiny.is_fused(patched(**tiny.batch()))


def test_strict_also_raises_on_a_call():
    model = tiny.model()
    logitless.patch(model, strict=True)
    hook_the_head(model)
    with pytest.raises(logitless.UnsupportedModelError, match="a hook from"):
        model(**tiny.batch())
    assert torch.is_tensor(model(**tiny.batch(), skip_logits=False).logits)


def test_a_wrapped_forward_that_could_read_the_logits_stays_stock():
    def forward(self, **inputs):
        output = type(self).forward(self, **inputs)
        output.loss = output.loss + output.logits.square().mean()
        return output

    models = tiny.model(), tiny.model()
    for model in models:
        model.forward = types.MethodType(forward, model)
    assert_left_stock(*models, "was replaced by code")


def test_a_config_changed_after_the_patch_is_followed():
    stock, patched, report = tiny.twins("gemma2", final_logit_softcapping=30.0)
    for cap in (2.0, None):
        stock.config.final_logit_softcapping = patched.config.final_logit_softcapping = cap
        tiny.assert_same_step(stock, patched)
        assert ("soft-cap 2" in report.head) == (cap is not None)


@pytest.mark.parametrize(
    "change", [lambda logits: logits * 1.001, lambda logits: logits.mul_(1.001)], ids=["copy", "in place"]
)
@pytest.mark.parametrize("when", ["first call", "later call", "evaluation", "compiled"])
def test_a_transform_that_the_probe_could_not_see_is_an_error_before_the_step(when, change):
    stock, patched = custom()
    logitless.patch(patched)
    if when != "first call":
        tiny.step(patched, tiny.batch())
    patched.unseen_steps["logits"] = lambda logits, *_: change(logits)
    if when == "compiled":
        torch.compiler.reset()
        patched.compile(backend="aot_eager")
    with (
        pytest.raises(RuntimeError, match=r"did not foresee.*skip_logits=False"),
        torch.set_grad_enabled(when != "evaluation"),
    ):
        loss = patched(**tiny.batch()).loss
        assert when in ("later call", "compiled"), "the forward should have raised"
        loss.backward()
    patched.unseen_steps.clear()
    tiny.assert_same_step(stock, patched)


LATE_STEPS = {
    "other labels": {"labels": lambda labels, ids: labels.masked_fill(ids == 200, -100)},
    "other labels than": {"labels": lambda labels, ids: labels.masked_fill_(ids == 200, -100)},
    "other keywords": {"keywords": lambda _: {"num_items_in_batch": 5}},
    "ran twice": {"logits": lambda logits, model, hidden: logits + model.lm_head(hidden)},
    "not the head's output": {"logits": lambda logits, *_: logits[:, 1:]},
    "trainable weights": {"logits": lambda logits, _, hidden: logits + (hidden - hidden.detach())[..., :1]},
    "without building the logits": {"loss": lambda loss, logits: loss + logits.square().mean()},
}


@pytest.mark.parametrize("words", LATE_STEPS)
def test_other_steps_that_the_probe_could_not_see_are_errors(words):
    _, patched = custom()
    logitless.patch(patched)
    patched.unseen_steps.update(LATE_STEPS[words])
    with pytest.raises((RuntimeError, LogitsSkippedError), match=words):
        tiny.step(patched, tiny.batch())


def test_shift_labels_are_not_shifted_again_by_a_forward_that_copies_its_labels():
    stock, patched = custom()
    logitless.patch(patched)
    patched.unseen_steps["labels"] = lambda labels, _: labels.clone()
    inputs = tiny.batch()
    alone = {"input_ids": inputs["input_ids"], "shift_labels": tiny.shifted(inputs["labels"]), "skip_logits": False}
    tiny.assert_same_step(stock, patched, alone, stock_inputs=inputs, fused=False)
