"""Each loss and its gradient against TRL's own trainer code, run on a stand-in trainer that is handed the log-probs."""

import collections
import os
from types import SimpleNamespace

import pytest
import torch

from logitless import losses
from tests.losses.batches import ROWS, TOKENS, assert_same_loss, batch

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
trl = pytest.importorskip("trl")


class Unset(SimpleNamespace):
    """Options that are not given are off."""

    def __getattr__(self, name):
        return None


def scorer(log_probs, mask):
    zeros = torch.zeros_like(log_probs)
    output = Unset(log_probs=log_probs * mask, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool(), label_mask=mask)
    return lambda **inputs: output


def trainer(**settings):
    def same(value, **options):
        return value

    accelerator = Unset(device="cpu", gather=same, gather_for_metrics=same, reduce=same, num_processes=1)
    defaults = {
        "model": Unset(training=False),
        "args": Unset(),
        "accelerator": accelerator,
        "_metrics": {"eval": collections.defaultdict(list)},
        "_total_train_tokens": 0,
    }
    return Unset(**{**defaults, **settings})


def token_inputs(mask):
    """TRL's masks have a place for the first token, which has no log-prob."""
    completion = torch.nn.functional.pad(mask.long(), (1, 0))
    ones = torch.ones_like(completion)
    return {"input_ids": ones, "attention_mask": ones, "completion_mask": completion}


@pytest.mark.parametrize(
    ("variant", "flip"),
    [
        *((name, 0.0) for name in ("sigmoid", "sigmoid_norm", "hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard")),
        *((name, 0.0) for name in ("apo_zero", "apo_down", "discopop")),
        ("robust", 0.125),
        ("exo_pair", 0.125),
    ],
)
@pytest.mark.parametrize("summed", [False, True], ids=["reference by token", "reference summed"])
def test_dpo(variant, flip, summed):
    data = batch()
    ref = (data.ref * data.mask).sum(-1)
    stand_in = trainer(
        beta=0.6,
        loss_types=[variant],
        loss_weights=[1.0],
        label_smoothing=flip,
        f_divergence_type="reverse_kl",
        precompute_ref_logps=True,
        args=Unset(discopop_tau=0.05),
    )
    inputs = {**token_inputs(data.mask), "ref_chosen_logps": ref[: ROWS // 2], "ref_rejected_logps": ref[ROWS // 2 :]}
    want = trl.DPOTrainer._compute_loss(stand_in, scorer(data.log_probs, data.mask), inputs, False)
    got = losses.dpo(
        data.log_probs, ref if summed else data.ref, data.mask, beta=0.6, variant=variant, label_smoothing=flip
    )
    # TRL takes the logarithms of EXO's label in fp32.
    assert_same_loss(got, want, data.log_probs, 1e-6 if variant == "exo_pair" else 1e-9)


def trl_cpo(rows, **settings):
    from trl.experimental.cpo import CPOTrainer

    return CPOTrainer.cpo_loss(trainer(alpha=0.0, **settings), *rows.chunk(2))[0].mean()


def chosen_cross_entropy(data):
    return -data.log_probs[: ROWS // 2][data.mask[: ROWS // 2]].mean()


def test_smoothed_dpo():
    """TRL's DPO does not smooth its sigmoid loss. Its CPO does, and is DPO when given log ratios."""
    data = batch()
    ratios = ((data.log_probs - data.ref) * data.mask).sum(-1)
    want = trl_cpo(ratios, loss_type="sigmoid", beta=0.3, label_smoothing=0.2)
    got = losses.dpo(data.log_probs, data.ref, data.mask, beta=0.3, label_smoothing=0.2)
    assert_same_loss(got, want, data.log_probs)


@pytest.mark.parametrize("flip", [0.0, 0.2])
def test_cpo(flip):
    data = batch()
    want = trl_cpo((data.log_probs * data.mask).sum(-1), loss_type="sigmoid", beta=0.3, label_smoothing=flip)
    got = losses.cpo(data.log_probs, data.mask, beta=0.3, nll_weight=0.7, label_smoothing=flip)
    assert_same_loss(got, want + 0.7 * chosen_cross_entropy(data), data.log_probs)


@pytest.mark.parametrize(("flip", "nll_weight"), [(0.0, 0.0), (0.2, 0.7)])
def test_simpo(flip, nll_weight):
    data = batch()
    means = (data.log_probs * data.mask).sum(-1) / data.mask.sum(-1)
    want = trl_cpo(means, loss_type="simpo", beta=2.5, simpo_gamma=0.8, label_smoothing=flip)
    got = losses.simpo(data.log_probs, data.mask, beta=2.5, gamma=0.8, nll_weight=nll_weight, label_smoothing=flip)
    assert_same_loss(got, want + nll_weight * chosen_cross_entropy(data), data.log_probs)


def test_orpo():
    from trl.experimental.orpo import ORPOTrainer

    data = batch(torch.float32)  # TRL computes the odds in fp32.
    means = (data.log_probs * data.mask).sum(-1) / data.mask.sum(-1)
    want = chosen_cross_entropy(data) - ORPOTrainer.odds_ratio_loss(trainer(beta=0.4), *means.chunk(2))[0].mean()
    assert_same_loss(losses.orpo(data.log_probs, data.mask, beta=0.4), want, data.log_probs, 1e-5)


@pytest.mark.parametrize("drift", [0.3, -0.3], ids=["positive KL", "KL clamped at 0"])
def test_kto(drift):
    data = batch()
    mismatched, ref_mismatched = data.old, data.old - drift
    stand_in = trainer(
        beta=0.3,
        loss_type="kto",
        desirable_weight=1.5,
        undesirable_weight=0.5,
        calculate_KL=True,
        precompute_ref_logps=True,
        _compute_kl_logps=lambda *_: (mismatched * data.mask).sum(-1),
    )
    inputs = {
        **token_inputs(data.mask),
        "label": data.desirable,
        "ref_logps": (data.ref * data.mask).sum(-1),
        "ref_KL_logps": (ref_mismatched * data.mask).sum(-1),
    }
    want = trl.KTOTrainer._compute_loss(stand_in, scorer(data.log_probs, data.mask), inputs, False)
    baseline = losses.kto_baseline(mismatched, ref_mismatched, data.mask)
    assert baseline.item() == pytest.approx(stand_in._metrics["eval"]["kl"][0])
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
    got = losses.kto(data.log_probs, data.ref, data.mask, data.desirable, baseline=baseline, beta=0.3, **weights)
    assert_same_loss(got, want, data.log_probs)


@pytest.mark.parametrize(
    ("theirs", "variant", "divisor"),
    [("grpo", "grpo", None), ("bnpo", "dapo", None), ("dapo", "dapo", 100), ("dr_grpo", "dr_grpo", ROWS * 16)],
)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("beta", "weighted_kl"), [(0.0, False), (0.3, False), (0.3, True)])
@pytest.mark.parametrize("samples", ["own", "old", "old, advantages by token"])
def test_grpo(theirs, variant, divisor, level, beta, weighted_kl, samples):
    data = batch()
    old = None if samples == "own" else data.old
    advantages = data.advantages[:, None] + data.ref if "token" in samples else data.advantages
    stand_in = trainer(
        loss_type=theirs,
        importance_sampling_level=level,
        beta=beta,
        epsilon_low=0.1,
        epsilon_high=0.15,
        top_entropy_quantile=1.0,
        max_completion_length=16,
        args=Unset(use_bias_correction_kl=weighted_kl),
        _get_per_token_logps_and_entropies=lambda *_, **__: (data.log_probs, torch.zeros(ROWS, TOKENS), None),
    )
    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], data.mask.long()),
        "advantages": advantages,
        "old_per_token_logps": old,
        "ref_per_token_logps": data.ref,
        "num_items_in_batch": torch.tensor(100),
    }
    want = trl.GRPOTrainer._compute_loss(stand_in, None, inputs)
    assert (stand_in._metrics["eval"]["clip_ratio/region_mean"][0] > 0) == (old is not None)
    options = {"variant": variant, "level": level, "divisor": divisor, "beta": beta, "weighted_kl": weighted_kl}
    got = losses.grpo(
        data.log_probs,
        advantages,
        data.mask,
        old_log_probs=old,
        ref_log_probs=data.ref,
        clip_low=0.1,
        clip_high=0.15,
        **options,
    )
    assert_same_loss(got, want, data.log_probs)


@pytest.mark.parametrize("divisor", [None, torch.tensor(100)])
def test_dft(divisor):
    data = batch()
    stand_in = trainer(args=Unset(loss_type="dft"))
    want = trl.SFTTrainer.compute_loss(stand_in, scorer(data.log_probs, data.mask), {}, num_items_in_batch=divisor)
    assert_same_loss(losses.dft(data.log_probs, data.mask, divisor=divisor), want, data.log_probs)
