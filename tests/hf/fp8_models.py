"""A tiny model whose decoder runs in FP8."""

import pytest
import torch

from logitless.hf.layers import fp8
from logitless.ops.layers import fp8 as ops
from tests.hf import tiny
from tests.hf.models import with_lora
from tests.ops.setups import DEVICE, HOPPER

FP8_ERROR = 0.25
"""Of any one gradient. Some have passed ten matmuls and a softmax, and a wrong scale or layout gives about 1."""


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(fp8, "LEAST", fp8.Least(0, 0, 0))
    # A CPU's FP8 matmul is made of plain ones, which autocast would round.
    monkeypatch.setattr(ops, "scaled_mm", torch.autocast("cpu", enabled=False)(ops.scaled_mm))
    with HOPPER.active():
        assert fp8._device_reason(torch.empty(0, device=DEVICE).device) is None
        yield


@pytest.fixture
def matmuls(monkeypatch):
    """The shape of each FP8 matmul's result."""
    shapes, scaled_mm = [], ops.scaled_mm
    monkeypatch.setattr(ops, "scaled_mm", lambda *each, **kw: shapes.append(kw["out"].shape) or scaled_mm(*each, **kw))
    return shapes


def build(lora=False, **changes):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = tiny.model("qwen2", **sizes | changes).to(DEVICE, torch.bfloat16)
    model.enable_input_require_grads()
    return with_lora(model) if lora else model


def step(model, inputs=None):
    """The loss and every gradient. PEFT's adapters are fp32, so they take autocast."""
    model.zero_grad()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=hasattr(model, "peft_config")):
        loss = model(**inputs or tiny.batch(rows=1, length=9, device=DEVICE)).loss
    loss.backward()
    found = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
    return found | {"loss": loss.detach()}
