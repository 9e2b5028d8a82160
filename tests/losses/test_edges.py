"""Padding, empty rows, extreme values and bad arguments."""

import math

import pytest
import torch

from logitless import losses
from tests.losses.batches import ROWS, batch

LOSSES = {
    "dpo": lambda data, **options: losses.dpo(data.log_probs, data.ref, data.mask, **options),
    "ipo": lambda data: losses.dpo(data.log_probs, data.ref, data.mask, variant="ipo"),
    "cpo": lambda data, **options: losses.cpo(data.log_probs, data.mask, **options),
    "simpo": lambda data, **options: losses.simpo(data.log_probs, data.mask, **options),
    "orpo": lambda data, **options: losses.orpo(data.log_probs, data.mask, **options),
    "dft": lambda data, **options: losses.dft(data.log_probs, data.mask, **options),
    "kto": lambda data, **options: losses.kto(data.log_probs, data.ref, data.mask, data.desirable, **options),
    "grpo": lambda data, **options: losses.grpo(data.log_probs, data.advantages, data.mask, **options),
    "gspo": lambda data: LOSSES["grpo"](
        data, old_log_probs=data.old, ref_log_probs=data.ref, beta=0.1, level="sequence"
    ),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def value_and_gradient(loss, data):
    value = loss(data)
    return value, torch.autograd.grad(value, data.log_probs)[0]


@each_loss
@pytest.mark.parametrize("junk", [math.nan, -math.inf, 1e30])
def test_masked_values_change_nothing(loss, junk):
    dirty = batch()
    for tensor in (dirty.log_probs, dirty.ref, dirty.old):
        tensor.detach().masked_fill_(~dirty.mask, junk)
    torch.testing.assert_close(value_and_gradient(loss, dirty), value_and_gradient(loss, batch()), rtol=0, atol=0)


@each_loss
@pytest.mark.parametrize("rows", [[0], [ROWS - 1], list(range(ROWS))], ids=["chosen", "rejected", "all"])
def test_rows_without_tokens(loss, rows):
    data = batch()
    data.mask[rows] = False
    value, gradient = value_and_gradient(loss, data)
    assert value.isfinite() and gradient.isfinite().all() and not gradient[rows].any()


@each_loss
def test_only_the_policy_gets_a_gradient(loss):
    data = batch()
    others = [tensor.requires_grad_() for tensor in (data.ref, data.old, data.advantages)]
    loss(data).backward()
    assert data.log_probs.grad.any() and all(tensor.grad is None for tensor in others)


@each_loss
def test_bf16_is_summed_in_fp32_and_any_mask_dtype_will_do(loss):
    narrow, wide = batch(torch.bfloat16), batch(torch.bfloat16)
    for name in ("log_probs", "ref", "old", "advantages", "mask"):
        setattr(wide, name, getattr(wide, name).float())
    torch.testing.assert_close(loss(narrow), loss(wide), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["sigmoid", "robust", "exo_pair", "nca_pair", "discopop"])
def test_huge_margins_stay_finite(variant):
    data = batch(torch.float32)
    data.ref = data.ref + 1e4 * data.advantages[:, None]
    flip = 0.1 if variant in ("robust", "exo_pair") else 0.0
    value, gradient = value_and_gradient(lambda data: LOSSES["dpo"](data, variant=variant, label_smoothing=flip), data)
    assert value.isfinite() and gradient.isfinite().all()


def test_group_advantages():
    rewards = torch.tensor([[1, 3], [2, 2]])
    assert losses.group_advantages(rewards, normalize=False).tolist() == [-1, 1, 0, 0]
    step = 1 / (math.sqrt(2) + 1e-4)
    assert losses.group_advantages(rewards).tolist() == pytest.approx([-step, step, 0, 0])
    with pytest.raises(ValueError, match=r"not \(4,\)"):
        losses.group_advantages(rewards.flatten())


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("dpo", {"variant": "kto"}, ValueError, "variant must be one of 'sigmoid'.*not 'kto'"),
        ("dpo", {"beta": 0}, ValueError, "beta.*not 0"),
        ("dpo", {"beta": "0.1"}, TypeError, "beta must be a number, not '0.1'"),
        ("dpo", {"label_smoothing": 0.5}, ValueError, "label_smoothing.*not 0.5"),
        ("dpo", {"variant": "hinge", "label_smoothing": 0.1}, ValueError, "no use for label_smoothing=0.1"),
        ("dpo", {"variant": "exo_pair"}, ValueError, "label_smoothing.*not 0.0"),
        ("simpo", {"gamma": math.nan}, ValueError, "gamma.*not nan"),
        ("kto", {"baseline": torch.zeros(ROWS)}, ValueError, r"baseline.*not \(8,\)"),
        ("dft", {"divisor": 0}, ValueError, "divisor.*not 0"),
        ("grpo", {"beta": 0.1}, ValueError, "beta=0.1 needs ref_log_probs"),
        ("grpo", {"variant": "dr_grpo"}, ValueError, "needs a divisor"),
        ("grpo", {"divisor": 5}, ValueError, "no use for divisor=5"),
        ("grpo", {"level": "row"}, ValueError, "level.*not 'row'"),
        ("grpo", {"old_log_probs": torch.zeros(ROWS, 1)}, ValueError, r"old_log_probs.*not \(8, 1\)"),
    ],
)
def test_bad_options(name, options, error, message):
    with pytest.raises(error, match=message):
        LOSSES[name](batch(), **options)


@pytest.mark.parametrize(
    ("name", "field", "change", "error", "message"),
    [
        ("dpo", "mask", lambda mask: mask[:, 1:], ValueError, r"mask must have the shape \(8, 9\), not \(8, 8\)"),
        ("dpo", "mask", lambda mask: torch.where(mask, 1, -100), ValueError, "only 0 and 1, not -100"),
        ("dpo", "ref", lambda ref: ref[:1], ValueError, r"ref_log_probs.*not \(1, 9\)"),
        ("cpo", "log_probs", lambda values: values.sum(-1), ValueError, r"\[rows, tokens\].*not \(8,\)"),
        ("orpo", "log_probs", lambda values: None, TypeError, "log_probs.*not NoneType"),
        ("kto", "desirable", lambda flags: flags.long(), TypeError, "desirable.*not torch.int64"),
        ("grpo", "advantages", lambda values: values[:4], ValueError, r"advantages.*not \(4,\)"),
    ],
)
def test_bad_tensors(name, field, change, error, message):
    data = batch()
    setattr(data, field, change(getattr(data, field)))
    with pytest.raises(error, match=message):
        LOSSES[name](data)


def test_an_odd_number_of_rows_is_not_pairs():
    data = batch()
    with pytest.raises(ValueError, match="not 7 rows"):
        losses.cpo(data.log_probs[1:], data.mask[1:])
