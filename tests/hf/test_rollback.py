"""A user's own code runs in probes too, and must leave no trace there, nor be skipped where it has an effect."""

import copy
import dataclasses
import gc
import inspect
import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import logitless
from logitless.hf import FallbackWarning, probing
from tests.hf import tiny
from tests.hf.models import subclass

LOG, CALLS = [], 0


class Meter:
    total = 0.0

    def add(self, value):
        self.total += value


class Counting(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("steps", torch.zeros(()))
        self.log, self.stats, self.count, self.meter = [], {}, 0, Meter()

    def forward(self, input_ids, labels=None, **kwargs):
        global CALLS
        hidden = self.model.forward(input_ids=input_ids).last_hidden_state
        logits = self.lm_head(hidden).type(torch.float32)
        loss = self.loss_function(logits, labels, tiny.VOCAB)
        self.steps += 1
        self.count, self.stats["loss"], self.last, CALLS = self.count + 1, loss.item(), loss.detach(), CALLS + 1
        self.log.append(loss.item())
        self.meter.add(loss.item())
        return CausalLMOutputWithPast(loss, logits)


def test_probes_leave_counters_and_logs_as_they_were_and_are_not_repeated(monkeypatch):
    stock, patched = (tiny.fill(Counting(tiny.config(num_hidden_layers=1))) for _ in range(2))
    before = CALLS
    logitless.patch(patched, strict=True)
    for step in range(4):
        if step == 2:
            monkeypatch.setattr(probing, "in_new_thread", lambda _: pytest.fail("probed again"))
        tiny.assert_same_step(stock, patched, tiny.batch(step))
    assert (patched.steps.item(), patched.count, CALLS - before) == (4, 4, 8)
    assert [*patched.log, patched.meter.total] == pytest.approx([*stock.log, stock.meter.total])


def gated(mlp, x):
    return F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)


def in_a_dict(self, x):
    self.extra["size"] = (product := gated(self, x)).abs().mean()
    return self.down_proj(product)


def in_a_global(self, x):
    LOG.append((product := gated(self, x)).abs().mean())
    return self.down_proj(product)


SKIPPING_WOULD_SHOW = {
    "stores `extra`": in_a_dict,
    "stores `LOG`": in_a_global,
    "draws random": lambda self, x: self.down_proj(gated(self, x) * (torch.rand(()) < 2)),
    "draws random numbers": lambda self, x: self.down_proj(gated(self, x) * (random.random() < 2)),
    "reads a tensor": lambda self, x: self.down_proj(gated(self, x) * self.gain),
}


@pytest.mark.parametrize("words", SKIPPING_WOULD_SHOW)
def test_an_mlp_with_effects_or_state_stays_stock(words):
    LOG.clear()
    model = tiny.model(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.extra, mlp.gain = {}, torch.ones(())
    subclass(mlp, SKIPPING_WOULD_SHOW[words])
    assert words in str(logitless.patch(model)) and not LOG and not mlp.extra


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


def test_a_setting_in_a_slot_is_followed():
    stock, patched = models = tiny.model(), tiny.model()
    for model in models:
        model.model.layers[0].mlp.settings = Settings()
        subclass(model.model.layers[0].mlp, lambda self, x: self.down_proj(gated(self, x) * self.settings.gain))
    report = logitless.patch(patched)
    for gain in (1.0, 2.0):
        for model in models:
            model.model.layers[0].mlp.settings.gain = gain
        tiny.assert_same_step(stock, patched)
    assert report.layer_calls["swiglu"] == 3


class Branching(transformers.LlamaForCausalLM):
    hidden_mask = False

    def forward(self, input_ids, labels=None, shift_labels=None, mask=None, alpha=None, norm=False):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        if alpha is not None:
            logits = logits * alpha + logits.detach() * (1 - alpha)
        if mask is not None or (self.hidden_mask and input_ids.shape[1] > 4):
            labels = labels.masked_fill(input_ids == 200, -100)
        if shift_labels is not None:
            shift_labels = shift_labels.masked_fill(shift_labels == 200, -100)
        loss = self.loss_function(logits, labels, tiny.VOCAB, shift_labels=shift_labels)
        return CausalLMOutputWithPast(loss / math.log(1 + logits.size(-1)) if norm else loss, logits)


def branching():
    stock, patched = (tiny.fill(Branching(tiny.config(num_hidden_layers=1))) for _ in range(2))
    logitless.patch(patched, strict=False)
    return stock, patched


KEYWORDS = {
    "mask": torch.ones(2, 12),
    "shift_labels": tiny.shifted(tiny.batch()["labels"]),
    "alpha": 0.3,
    "norm": True,
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_keyword_that_changes_the_objective_is_a_fallback(name):
    stock, patched = branching()
    with pytest.warns(FallbackWarning):
        tiny.assert_same_step(stock, patched, {**tiny.batch(), name: KEYWORDS[name]}, fused=False)
    tiny.assert_same_step(stock, patched)


def test_labels_that_a_compiled_forward_rewrites_unseen_are_an_error():
    stock, patched = branching()
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    tiny.assert_same_step(stock, patched)
    patched.hidden_mask = True
    with pytest.raises(RuntimeError, match="other labels"):
        patched(**tiny.batch())


def test_a_replaced_head_is_freed():
    _, patched, _ = tiny.twins()
    old = weakref.ref(patched.lm_head)
    patched.lm_head = nn.Linear(32, tiny.VOCAB)
    assert tiny.is_fused(patched(**tiny.batch(), position_ids=torch.arange(12)[None]))
    gc.collect()
    assert old() is None


def test_a_layer_whose_hook_knows_the_model_can_be_copied():
    _, patched, _ = tiny.twins()
    meter = Meter()
    meter.model = patched
    patched.model.layers[0].register_forward_hook(meter.add)
    with pytest.warns(UserWarning, match="copied through one of its parts"):
        assert type(copy.deepcopy(patched.model.layers[0])) is type(patched.model.layers[0])


def test_unpatch_also_undoes_a_patch_of_the_backbone():
    model = tiny.model()
    logitless.patch(model.model, head=False)
    logitless.patch(model)
    logitless.unpatch(model)
    assert not [name for each in copy.deepcopy(model).modules() for name in vars(each) if "logitless" in name]


def test_an_accelerate_hook_added_later_keeps_the_signature():
    stock, patched, _ = tiny.twins()
    signatures = [inspect.signature(add_hook_to_module(model, ModelHook()).forward) for model in (stock, patched)]
    assert signatures[0] == signatures[1]
