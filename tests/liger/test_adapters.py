"""The losses and layers against their formulas. `tests/gpu/test_liger.py` makes the same calls on Liger itself."""

import copy
import functools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from logitless import liger
from logitless.liger import base
from logitless.ops.head import dispatch
from tests.liger import cases, formulas


@pytest.mark.parametrize("case", cases.CASES)
def test_outputs_and_gradients(case):
    got, want = cases.results(case, liger), cases.results(case, formulas, torch.float64)
    assert got.keys() == want.keys() and any(name.startswith("gradient") for name in want)
    for name in want:
        assert cases.error(name, got[name], want[name]) < 2e-5, name


@pytest.mark.parametrize("options", [{}, cases.SEQUENCE])
def test_luspo_with_a_loss_for_each_token_leaves_out_the_padding(options):
    got, want = (
        cases.grpo(library, cases.inputs(dtype), loss_type="luspo", sampled=True, **options)[0]
        for library, dtype in ((liger, torch.float32), (formulas, torch.float64))
    )
    assert got.item() == pytest.approx(want.item(), rel=2e-5)


@pytest.mark.parametrize("case", ["cosine", "linear_kl", "ce_tvd"])
def test_a_few_rows_at_a_time_give_the_same(case, monkeypatch):
    want = cases.results(case, liger)
    monkeypatch.setattr(base, "_ENTRIES_AT_ONCE", 7 * cases.VOCAB)
    torch.testing.assert_close(cases.results(case, liger), want)


@pytest.mark.parametrize("case", ["cosine", "linear_kl", "linear_jsd", "ce_tvd", "plain_jsd_0.3", "tvd_mean"])
def test_without_a_target_the_loss_and_the_gradients_are_zero(case):
    x, (call, options) = cases.inputs(), cases.CASES[case]
    x.target.fill_(-100)
    found = call(liger, x, **options)
    loss = sum(each.sum() for each in (found if isinstance(found, tuple) else [found]))
    gradients = [
        each for each in torch.autograd.grad(loss, [x.weight, x.logits], allow_unused=True) if each is not None
    ]
    assert loss == 0 and gradients and not any(each.any() for each in gradients)


def test_only_the_loss_has_a_gradient():
    x = cases.inputs()
    for call in (cases.dpo, cases.kto, cases.grpo):
        loss, metrics = call(liger, x)
        assert loss.requires_grad and not any(each.requires_grad for each in metrics)
    assert not cases.linear_ce(liger, x, **cases.EXTRAS).z_loss.requires_grad


def test_dtypes_of_the_losses():
    x = cases.inputs(torch.bfloat16)
    assert cases.plain_ce(liger, x).dtype == torch.bfloat16
    assert cases.plain_ce(liger, x, loss_dtype=torch.float32).dtype == cases.linear_ce(liger, x).dtype == torch.float32


@pytest.mark.parametrize("wrap", [functools.partial(torch.nn.Parameter, requires_grad=False), torch.nn.Buffer])
@pytest.mark.parametrize(
    ("cls", "name"), [(liger.LigerCrossEntropyLoss, "weight"), (liger.LigerFusedLinearCrossEntropyLoss, "ce_weight")]
)
def test_a_class_weight_may_be_a_parameter_or_a_buffer(cls, name, wrap):
    x = cases.inputs()
    given = (x.logits.flatten(0, 1),) if name == "weight" else (x.weight, x.hidden.flatten(0, 1))
    given += (x.target.flatten(),)
    want, made = cls(x.class_weight)(*given), cls(wrap(x.class_weight.clone()))
    assert want != cls()(*given)
    for loss in (made, copy.deepcopy(made), pickle.loads(pickle.dumps(made))):
        assert loss(*given) == want and list(loss.state_dict()) == [name]
    with pytest.raises(ValueError, match="requires a gradient, which it would not get"):
        cls(torch.nn.Parameter(x.class_weight))(*given)


@pytest.mark.parametrize(
    "call",
    [
        cases.linear_ce,
        cases.plain_jsd,
        lambda library, x: library.LigerFusedLinearCrossEntropyFunction.apply(x.hidden, x.weight, x.target)[0],
    ],
)
def test_a_loss_may_be_made_inside_a_compiled_function(call):
    x = cases.inputs()
    compiled = torch.compile(lambda: call(liger, x), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(), call(liger, x))


def test_accum_dtype_widens_the_gradient_and_not_the_products(monkeypatch):
    seen, apply = [], dispatch.FusedHead.apply

    def record(job, *rest):
        seen.append((job.dtype, rest[-4].dtype))
        return apply(job, *rest)

    monkeypatch.setattr(dispatch.FusedHead, "apply", record)
    x = cases.inputs(torch.bfloat16)
    cases.linear_ce(liger, x, accum_dtype=torch.float32).backward()
    assert seen == [(torch.bfloat16, torch.float32)] and x.weight.grad.dtype == torch.bfloat16


def test_grpo_never_reads_what_is_masked():
    want, x = cases.grpo(liger, cases.inputs(), sampled=True)[0], cases.inputs()
    for values in (x.old, x.ref_log_probs, x.sampler):
        values[x.mask == 0] = torch.nan
    x.ids[x.mask == 0] = -7
    got = cases.grpo(liger, x, sampled=True)[0]
    got.backward()
    assert got == want and x.weight.grad.isfinite().all()


def test_grpo_counts_the_tokens_of_all_ranks(monkeypatch):
    x = cases.inputs()
    alone, counted, own = cases.grpo(liger, x)[0], cases.grpo(liger, x, count=70)[0], x.mask.sum()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total: total.add_(15))
    torch.testing.assert_close(cases.grpo(liger, x)[0], alone * own / ((own + 15) / 2))
    torch.testing.assert_close(cases.grpo(liger, x, count=70)[0], 2 * counted)


def bad_id(x):
    x.ids[0, 0] = -100
    return cases.grpo(liger, x)


def kto_with_unused_reference(x):
    return liger.LigerFusedLinearKTOLoss()(x.hidden, x.weight, x.target, None, x.desirable, x.ref_hidden, x.ref_weight)


REFUSED = {
    "ref_input, ref_weight would be ignored": kto_with_unused_reference,
    "needs ref_input and ref_weight": lambda x: liger.LigerFusedLinearDPOLoss()(x.weight, x.hidden, x.target),
    "not 'ipo'": lambda x: cases.dpo(liger, x, loss_type="ipo"),
    "would ignore label_smoothing=0.1": lambda x: cases.dpo(liger, x, label_smoothing=0.1),
    "discopop_tau must be one of 0.05, not 0.1": lambda x: cases.dpo(liger, x, loss_type="discopop", discopop_tau=0.1),
    "nll_target would be ignored": lambda x: cases.paired(liger, x, "ORPO", True, compute_nll_loss=False),
    "not 5 rows": lambda x: liger.LigerFusedLinearCPOLoss()(x.weight, x.hidden[:5], x.target[:5]),
    "ref_per_token_logps would be ignored": lambda x: cases.grpo(liger, x, use_ref_model=False),
    "delta would be ignored": lambda x: cases.grpo(liger, x, loss_type="cispo", delta=2.0),
    "label_smoothing must lie in": lambda x: liger.LigerFusedLinearDPOLoss(loss_type="exo_pair"),
    "beta must be in": lambda x: cases.plain_jsd(liger, x, beta=1.5),
    "target must have shape": lambda x: liger.liger_kl_div(x.logits, x.logits[0]),
    "shift_labels must have shape": lambda x: liger.liger_tvd(x.logits, x.logits, x.target[0]),
    "size_average": lambda x: liger.liger_cross_entropy(x.logits, x.target, size_average=False),
    "not 'none'": lambda x: cases.linear_kl(liger, x, reduction="none"),
    "label 520 at position": lambda x: liger.LigerVocabParallelCrossEntropy()(x.logits, x.ids * 0 + cases.VOCAB),
    "does not divide half": lambda x: liger.liger_qwen2vl_mrope(x.q, x.k, x.cos[:3, None], x.sin[:3, None], [4, 4, 4]),
    "needs a max_completion_length": lambda x: cases.grpo(liger, x, loss_type="dr_grpo"),
    "not 'sequence'": lambda x: cases.grpo(liger, x, loss_type="sapo", **cases.SEQUENCE),
    "label -100 at position": bad_id,
    "not torch.float16": lambda x: cases.linear_ce(liger, x, accum_dtype=torch.float16),
    "'average'": lambda x: cases.linear_ce(liger, x, reduction="average"),
    "not 'cutedsl'": lambda x: liger.LigerFusedLinearCrossEntropyFunction.apply(
        x.hidden, x.weight, x.target, ce_impl="cutedsl"
    ),
    "not 'gelu'": lambda x: liger.LigerSwiGLUMLP(SimpleNamespace(hidden_act="gelu")),
    "mlp_bias=True": lambda x: liger.LigerGEGLUMLP(SimpleNamespace(intermediate_size=8, mlp_bias=True)),
    "cannot rotate 34 entries": lambda x: cases.rope(liger, x, rotary_dim=34),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message](cases.inputs())


def test_the_losses_need_only_torch():
    program = "import sys; sys.modules['transformers'] = None; from logitless.liger import *; print(LigerRMSNorm(4))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("LigerRMSNorm((4,)")
