"""Ways in which users hook, wrap and replace a model's code and settings, and the comparison with the stock model.

A change takes the transformers model and a MonkeyPatch. It is made to the stock and to the patched model in turn, and
undone in between, so that it may also change classes and functions for the whole process.
"""

import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from transformers.loss import loss_utils

import logitless
from tests.hf import tiny
from tests.hf.models import with_lora

MOMENTS = ("before the patch", "after the patch", "after a step")


def compare(change, moment, targets=None, family="qwen2", compiled=False, **config):
    """Hold the patched model's loss and gradients to the stock model's after `change`, and return the report."""
    results = []
    for is_patched in (False, True):
        model = tiny.model(family, num_hidden_layers=1, **config)
        outer = with_lora(model, target_modules=targets) if targets else model
        call = torch.compile(outer, backend="eager") if compiled and is_patched else outer
        with pytest.MonkeyPatch.context() as patcher, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if moment == MOMENTS[0]:
                change(model, patcher)
            report = logitless.patch(outer) if is_patched else None
            if moment == MOMENTS[2] and is_patched:
                assert tiny.is_fused(tiny.step(call, tiny.batch(1))[0])
            if moment != MOMENTS[0]:
                change(model, patcher)
            output, _ = tiny.step(call, tiny.batch())
        results.append((output.loss, {name: p.grad for name, p in outer.named_parameters() if p.grad is not None}))
    (want, want_gradients), (got, got_gradients) = results
    torch.testing.assert_close(got, want, rtol=2e-6, atol=0)
    error, name = tiny.largest_error(got_gradients, want_gradients)
    assert error < 2e-5, f"the gradient of {name} is off by {error:.1e}"
    return report


def bent(value):
    """Change a tensor, or the first of several, in a way that no scale and no soft-cap would."""
    if isinstance(value, tuple):
        return (bent(value[0]), *value[1:]) if value else value
    return value + 0.3 * value.sin() if torch.is_tensor(value) and value.is_floating_point() else value


def masked(logits):
    """On one column this does nothing, so the placeholder's values would not show it."""
    logits = logits.clone()
    logits[..., 200:] = -30
    return logits


class AfterForward(ModelHook):
    def __init__(self, function):
        self.function = function

    def post_forward(self, module, output):
        return self.function(output)


def with_method(module, name, function):
    original = getattr(type(module), name)
    method = {name: lambda self, *args, **kwargs: function(original(self, *args, **kwargs))}
    module.__class__ = type("Changed", (type(module),), method)


def wrap(patcher, holder, name, function=bent):
    original = getattr(holder, name)
    patcher.setattr(holder, name, lambda *args, **kwargs: function(original(*args, **kwargs)))


def hook_all(module, patcher):
    hooks = nn.modules.module._global_forward_hooks
    patcher.setitem(hooks, -1, torch.no_grad()(lambda *_: None))
    patcher.setitem(hooks, -2, lambda each, args, output: bent(output) if each is module else None)


def scaled(gradients):
    return tuple(each if each is None else 3 * each.clamp(-1e-2, 1e-2) for each in gradients)


ON_A_MODULE = {
    "pre-hook": lambda module, _: module.register_forward_pre_hook(lambda module, args: bent(args)),
    "hook": lambda module, _: module.register_forward_hook(lambda module, args, output: bent(output)),
    "backward pre-hook": lambda module, _: module.register_full_backward_pre_hook(lambda module, dys: scaled(dys)),
    "backward hook": lambda module, _: module.register_full_backward_hook(lambda module, dxs, dys: scaled(dxs)),
    "hook on all modules": hook_all,
    "accelerate hook": lambda module, _: add_hook_to_module(module, AfterForward(bent)),
    "forward of the instance": lambda module, patcher: wrap(patcher, module, "forward"),
    "forward of the class": lambda module, patcher: wrap(patcher, type(module), "forward"),
    "forward of a subclass": lambda module, _: with_method(module, "forward", bent),
    "call of a subclass": lambda module, _: with_method(module, "__call__", bent),
}


def modeling(model):
    return sys.modules[next(cls for cls in type(model).__mro__ if "modeling_" in cls.__module__).__module__]


FUNCTIONS = {
    **{f"F.{name}": lambda model, name=name: (F, name) for name in ("linear", "silu", "gelu", "cross_entropy")},
    **{f"torch.{name}": lambda model, name=name: (torch, name) for name in ("rsqrt", "tanh")},
    "fixed_cross_entropy": lambda model: (loss_utils, "fixed_cross_entropy"),
    "rotate_half": lambda model: (modeling(model), "rotate_half"),
    "apply_rotary_pos_emb": lambda model: (modeling(model), "apply_rotary_pos_emb"),
}


def settings_of(model):
    """Yield a holder, a key and another value for each number and function that a module or the config keeps."""
    yield from ((vars(model.config), "final_logit_softcapping", 1.5), (vars(model), "loss_type", "ForMaskedLM"))
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is float:
                yield vars(module), name, 0.25
            elif isinstance(value, types.BuiltinFunctionType) or name == "act":
                yield vars(module), name, F.relu
            elif name == "scaling" and isinstance(value, dict):
                yield value, "default", 0.25
