"""A new kind of weight is one file and one entry in a list. This file is such a one."""

import sys
from typing import Any, NamedTuple

import pytest
import torch.nn.functional as F
from torch import nn

import logitless
from logitless.hf.layers import weights
from tests.hf import tiny
from tests.hf.models import with_lora


class HalvedLinear(nn.Linear):
    """Stores twice its weight."""

    def forward(self, x):
        return F.linear(x, self.weight / 2, self.bias)


class Halved(NamedTuple):
    tensor: Any

    @property
    def outputs(self):
        return len(self.tensor)

    def with_tensor(self, tensor):
        return Halved(tensor)

    def forward(self, x, bias):
        return F.linear(x, self.tensor / 2, bias)

    def grad_input(self, dy, add_to=None):
        return dy @ self.tensor / 2 + (0 if add_to is None else add_to)

    def grad_weight(self, dy, x):
        return dy.T @ x / 2


KEEPS_DTYPE = False


def accepts(module, snapshot, x):
    return snapshot.class_attribute(snapshot.field(module, "__class__"), "forward") is HalvedLinear.forward


def read(module, cast):
    return Halved(cast(module.weight)), None if module.bias is None else cast(module.bias)


@pytest.mark.parametrize("lora", [False, True])
def test_a_toy_weight_is_joined_once_it_is_listed(monkeypatch, lora):
    models = tiny.model(mlp_bias=True), tiny.model(mlp_bias=True)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in model.model.modules():
            module.__class__ = HalvedLinear if isinstance(module, nn.Linear) else type(module)
    stock, patched = (with_lora(model) if lora else model for model in models)
    report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert not report.joined_calls
    monkeypatch.setattr(weights, "READERS", [*weights.READERS, sys.modules[__name__]])
    logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert report.joined_calls == ({"lora": 16, "swiglu": 4} if lora else {"swiglu": 4})
