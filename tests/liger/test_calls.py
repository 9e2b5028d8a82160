"""The functions and `Function.apply` of each loss. `tests/gpu/test_liger.py` compares their signatures with Liger's."""

import pytest
import torch

from logitless import liger
from logitless.liger import chunked_loss
from tests.liger import cases


def flat(x):
    return x.hidden.flatten(0, 1), x.weight, x.ref_hidden.flatten(0, 1), x.ref_weight, x.target.flatten()


def reference(x):
    return x.ref_hidden, x.ref_weight, x.ref_bias


# For a case of the module, the same call by position.
CALLS = {
    "linear_ce_capped": lambda x: liger.liger_fused_linear_cross_entropy(
        x.hidden, x.weight, x.target, x.bias, softcap=5.0
    ),
    "ce": lambda x: liger.liger_cross_entropy(x.logits, x.target),
    "dpo_hinge": lambda x: liger.liger_fused_linear_dpo(
        x.hidden, x.weight, x.target, x.bias, *reference(x), -100, 0.02, False, True, True, False, 1, "hinge"
    ),
    "cpo": lambda x: liger.LigerFusedLinearCPOFunction.apply(x.hidden, x.weight, x.target, x.bias),
    "simpo_alone": lambda x: liger.liger_fused_linear_simpo(
        x.hidden, x.weight, x.target, x.bias, label_smoothing=0.1, gamma=0.2
    ),
    "orpo_whole_nll": lambda x: liger.liger_fused_linear_orpo(
        x.hidden, x.weight, x.target, x.bias, -100, 0.5, True, x.ids
    ),
    "kto_reference": lambda x: liger.liger_fused_linear_kto(
        x.hidden, x.weight, x.target, x.desirable, x.bias, *reference(x), x.kl, -100, 0.5, average_log_prob=True
    ),
    "grpo_default": lambda x: liger.liger_fused_linear_grpo(
        x.hidden, x.weight, x.ids, x.mask, x.advantages, x.bias, x.ref_log_probs, x.old
    ),
    "jsd": lambda x: chunked_loss.liger_fused_linear_jsd(*flat(x), x.bias, x.ref_bias),
    "linear_jsd": lambda x: liger.liger_fused_linear_jsd(*flat(x), 0.3, -100, 2.0),
    "vocab_parallel_megatron": lambda x: liger.LigerVocabParallelCEFunction.apply(
        x.logits, x.target, None, -100, 0.3, "megatron", "global"
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_call_gives_what_its_module_gives(case):
    call, options = cases.CASES[case]
    torch.testing.assert_close(CALLS[case](cases.inputs()), call(liger, cases.inputs(), **options))


def test_the_two_jsd_calls_cannot_be_confused():
    x = cases.inputs()
    for biases in ((None, None), (x.bias, x.ref_bias)):
        with pytest.raises(TypeError):
            liger.liger_fused_linear_jsd(*flat(x), *biases)


def test_a_missing_argument_is_named():
    with pytest.raises(TypeError, match="'target'"):
        liger.liger_cross_entropy(cases.inputs().logits)


def test_a_name_without_a_counterpart_says_why():
    with pytest.raises(ImportError, match="no LigerDyT: it is a research layer that no supported model uses"):
        from logitless.liger import LigerDyT  # noqa: F401
    assert not hasattr(liger, "LigerTypo")
