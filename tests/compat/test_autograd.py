"""A torch that lacks a private name costs a fast path, and nothing else."""

import sys

import pytest

import logitless
from logitless.compat import autograd
from tests.hf import tiny
from tests.hf.models import with_lora

# Each module that has imported one of these by name is given the default too.
DEFAULTS = {
    "functorch_is_active": True,
    "has_storage": False,
    "count_dispatch_modes": 1,
    "retains_graph": True,
    "_graph_task": 0,
    "_saving_hooks": (None, None),
    "_allows_saving_hooks": False,
    "_count_function_modes": 1,
    "_queue_callback": NotImplemented,
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_missing_name_leaves_the_step_right(monkeypatch, name):
    real, missing = getattr(autograd, name), autograd._private("_C._no_such_function", DEFAULTS[name])
    for module in [each for key, each in sys.modules.items() if key.startswith("logitless.")]:
        if vars(module).get(name) is real:
            monkeypatch.setattr(module, name, missing)
    models = tiny.model("gemma2"), tiny.model("gemma2")
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, patched = (with_lora(model, target_modules=["up_proj", "q_proj"]) for model in models)
    logitless.patch(patched)
    for seed in range(2):
        tiny.assert_same_step(stock, patched, tiny.batch(seed))
