"""The loss of logits that already exist."""

import math

import pytest
import torch

import logitless
from tests.ops import reference
from tests.ops.setups import DEVICE, GENERAL, TORCH

pytestmark = pytest.mark.parametrize("setup", [*GENERAL, *TORCH], ids=str, indirect=True)


def check(setup, logits, target, upstream=None, **options):
    before = logits.clone()
    got = reference.evaluate(logitless.cross_entropy, [logits, target], upstream, **options)
    want = reference.evaluate(reference.cross_entropy, [reference.exact(logits), target], upstream, **options)
    reference.assert_matches(got, want, setup.dtype)
    assert torch.equal(logits, before) and got[1].dtype == logits.dtype


def inputs(setup, tokens=(2, 5), vocab=1100, **options):
    hidden, weight, target, _ = setup.inputs(tokens, 16, vocab, **options)
    return setup.leaf(hidden.float() @ weight.float().T), target


@pytest.mark.parametrize("ignored", [0, 0.3, 1])
def test_plain(setup, ignored):
    check(setup, *inputs(setup, ignored=ignored))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options(setup, reduction):
    ramp = torch.linspace(0.5, 2, 10, device=DEVICE).view(2, 5)
    weights = {"class_weight": torch.linspace(1, 2, 1100, device=DEVICE), "token_weight": ramp.flip(1)}
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "logit_scale": 0.7, "softcap": 5.0, "reduction": reduction}
    check(setup, *inputs(setup), ramp if reduction == "none" else None, **weights, **options)


def test_strided_logits(setup):
    logits, target = inputs(setup, 6, ignored=0)
    check(setup, logits[::2, :1000], target[::2] % 1000)
    check(setup, logits.T.contiguous().T, target)


def test_masked_logits(setup):
    logits, target = inputs(setup, ignored=0)
    check(setup, logits.masked_fill(torch.arange(1100, device=DEVICE) < 1050, -math.inf), target % 50 + 1050)


def test_the_loss_scale_is_applied_before_rounding(setup):
    check(setup, *inputs(setup), torch.tensor(2.0**30), token_weight=torch.full((2, 5), 2.0**-30, device=DEVICE))
