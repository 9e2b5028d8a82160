"""q, k and v run as one op, and a result is handed over only for the input that it was computed from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import logitless
from logitless.hf.layers import qkv
from tests.hf import tiny
from tests.hf.models import batch, on_device, with_lora


def twins(checkpointing=None, **options):
    models = on_device(*(tiny.model("qwen2", num_hidden_layers=1) for _ in range(2)))
    for model in models if checkpointing is not None else ():
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    stock, patched = (with_lora(model, **options) for model in models)
    return stock, patched, logitless.patch(patched)


def attention(model):
    return model.get_submodule("base_model.model.model.layers.0.self_attn")


@pytest.fixture
def groups(monkeypatch):
    """The number of projections in each joined op."""
    sizes, linears = [], qkv.linears
    monkeypatch.setattr(qkv, "linears", lambda x, each, guard: sizes.append(len(each)) or linears(x, each, guard))
    return sizes


@pytest.mark.parametrize(
    ("checkpointing", "targets", "want"),
    [
        (None, "all-linear", [3]),
        (False, "all-linear", [3, 3]),
        (True, ["q_proj", "v_proj"], [2, 2]),
        (None, ["k_proj"], []),
    ],
)
def test_one_op_gives_the_stock_step(groups, checkpointing, targets, want):
    stock, patched, report = twins(checkpointing, target_modules=targets)
    tiny.assert_same_step(stock, patched, batch())
    assert groups == want and not report.unjoined_calls and qkv.current.call is None


def test_a_hook_that_changes_a_weight_keeps_them_apart(groups):
    stock, patched, report = twins()
    for model in (stock, patched):
        attention(model).k_proj.register_forward_pre_hook(lambda layer, _: layer.scaling.update(default=5.0))
    tiny.assert_same_step(stock, patched, batch())
    assert not groups and f"not joined: 1 x qkv: a hook from {__name__}" in str(report)


def test_a_rotation_that_falls_back_leaves_them_joined_in_the_recomputation(groups, monkeypatch):
    (stock, patched, report), cat = twins(checkpointing=False), torch.cat
    monkeypatch.setattr(torch, "cat", lambda *arguments, **options: cat(*arguments, **options))
    tiny.assert_same_step(stock, patched, batch())
    assert groups == [3, 3] and sum(count for reason, count in report.layer_fallbacks.items() if "rope" in reason) == 2


def without_gradients(layer, x):
    with torch.no_grad():
        return layer(x)


CALLS = {
    "another input": lambda layer, x: layer(2 * x),
    "an edited input": lambda layer, x: layer(x.mul_(2)),
    "another mode": without_gradients,
    "a checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "twice": lambda layer, x: layer(x).mul_(2) + layer(x),
}


class Calling(torch.nn.Module):
    """Stands in the attention's forward for code that calls k in its own way."""

    def __init__(self, attention, call):
        super().__init__()
        self.call = lambda x: call(attention._modules["k_proj"], x)

    def forward(self, x):
        return self.call(x)


@pytest.mark.parametrize("call", CALLS)
def test_any_other_call_computes_its_own(groups, call):
    stock, patched, _ = twins()
    for model in (stock, patched):
        vars(attention(model))["k_proj"] = Calling(attention(model), CALLS[call])
    if call == "an edited input":  # Autograd would refuse it.
        with torch.no_grad():
            torch.testing.assert_close(patched(**batch()).loss, stock(**batch()).loss)
    else:
        tiny.assert_same_step(stock, patched, batch())
    assert groups[-1] == 3
