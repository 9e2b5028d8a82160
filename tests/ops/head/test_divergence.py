"""Student against teacher, against fp64."""

import math
import re

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import logitless
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.plan import TilePass
from logitless.ops.head.types import Head, Teacher
from tests.ops import reference
from tests.ops.head.divergences import check, inputs, plain
from tests.ops.memory import MIB, peak_bytes
from tests.ops.setups import DEVICE, GENERAL, TORCH, watched_plans

KINDS = pytest.mark.parametrize(
    "kind",
    [{"kind": "forward_kl"}, {"kind": "reverse_kl"}, {"kind": "jsd", "beta": 0.2}],
    ids=lambda kind: kind["kind"],
)
EVERY_SETUP = pytest.mark.parametrize("setup", [*GENERAL, *TORCH], ids=str, indirect=True)
BOTH_ROUTES = pytest.mark.parametrize("setup", [GENERAL[0], TORCH[1]], ids=str, indirect=True)


@EVERY_SETUP
@KINDS
def test_each_kind(setup, kind):
    check(setup, inputs(setup, bias=False)[0], **kind)


@EVERY_SETUP
@KINDS
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_options_together(setup, kind, reduction):
    tensors, mask = inputs(setup)
    ramp = torch.linspace(-1, 2, 12, device=DEVICE).view(3, 4)
    epilogues = {
        "temperature": 2.0,
        "logit_scale": 1.5,
        "softcap": 8.0,
        "teacher_logit_scale": 0.7,
        "teacher_softcap": 5.0,
    }
    upstream = ramp if reduction == "none" else None
    check(setup, tensors, upstream, mask=mask, token_weight=ramp.flip(0), reduction=reduction, **epilogues, **kind)


@BOTH_ROUTES
@KINDS
def test_over_vocabulary_blocks(setup, kind):
    with watched_plans(lambda *_: [TilePass(5, 600, True, False), TilePass(7, 256, False, True)]):
        check(setup, inputs(setup)[0], **kind)


@BOTH_ROUTES
@KINDS
def test_tokens_that_both_heads_mask(setup, kind):
    tensors, _ = inputs(setup)
    masked = [bias.masked_fill(torch.arange(600, device=DEVICE) < 550, -math.inf) for bias in tensors[4:]]
    check(setup, [*tensors[:4], *masked], **kind)


@BOTH_ROUTES
@KINDS
def test_a_nan_in_the_teacher_shows(setup, kind):
    tensors, _ = inputs(setup)
    tensors[2][0, 0, 0] = math.nan
    assert all(result.isnan().any() for result in reference.evaluate(logitless.linear_divergence, tensors, **kind))


@BOTH_ROUTES
def test_the_teacher_gets_no_gradient_and_an_empty_mask_gives_zero(setup):
    tensors, mask = inputs(setup)
    tensors[2].requires_grad_(), tensors[3].requires_grad_()
    loss = logitless.linear_divergence(*tensors, mask=mask & False)
    loss.backward()
    assert loss == 0 and not tensors[1].grad.any() and tensors[2].grad is None and tensors[3].grad is None


@BOTH_ROUTES
def test_a_teacher_in_its_own_dtype_from_inference_mode(setup):
    tensors, _ = inputs(setup)
    with torch.inference_mode():
        teacher = [x.bfloat16() for x in tensors[2:4]]
    got = reference.evaluate(logitless.linear_divergence, [*tensors[:2], *teacher], reduction="none")
    want = reference.evaluate(
        plain, [*map(reference.exact, tensors[:2]), *(x.double() for x in teacher)], reduction="none"
    )
    reference.assert_matches(got, want, setup.dtype)


@BOTH_ROUTES
def test_the_students_entropy(setup):
    (hidden, weight, *teacher, _, _), mask = inputs(setup)
    target = torch.where(mask, 0, -100)
    result = project(
        Head(hidden, weight), Targets(target), LossOptions(), teacher=Teacher(Head(*teacher), 0.5), outputs=("entropy",)
    )
    want = reference.scores(hidden.double() @ weight.double().T, target)["entropy"]
    assert reference.error(result.outputs["entropy"], want) < 1e-5 and not result.outputs["entropy"].requires_grad


@BOTH_ROUTES
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(setup, reduction):
    torch.compiler.reset()
    tensors, mask = inputs(setup)
    compiled = torch.compile(logitless.linear_divergence, fullgraph=True, backend="aot_eager")
    check(setup, tensors, None, compiled, kind="jsd", mask=mask, reduction=reduction)


@pytest.mark.parametrize("setup", [GENERAL[1] if DEVICE.type == "cuda" else TORCH[1]], ids=str, indirect=True)
def test_scratch_bytes_caps_the_memory(setup):
    tensors, _ = inputs(setup, 512, 8000, bias=False, hidden_size=128)
    check(setup, tensors, kind="jsd", scratch_bytes=4 * MIB)
    peak = peak_bytes(
        lambda: reference.evaluate(logitless.linear_divergence, tensors, kind="jsd", scratch_bytes=4 * MIB)
    )
    assert 0 < peak - tensors[0].nbytes - tensors[1].nbytes <= 4 * MIB


@pytest.mark.parametrize(
    "bad, kind, message",
    [
        ({"kind": "kl"}, ValueError, "got 'kl'"),
        ({"beta": 0.3}, ValueError, "beta=0.3 applies to kind='jsd'"),
        ({"kind": "jsd", "beta": 1}, ValueError, "got 1"),
        ({"mask": torch.ones(3, 4, device=DEVICE)}, TypeError, "got torch.float32"),
        (
            {"mask": torch.ones(12, dtype=torch.bool, device=DEVICE)},
            ValueError,
            "mask must have shape [3, 4], got [12]",
        ),
        ({"teacher_weight": torch.ones(599, 40, device=DEVICE)}, ValueError, "vocabulary of 599"),
        (
            {"teacher_weight": torch.ones(600, 32, device=DEVICE)},
            ValueError,
            "for the teacher, weight has shape [600, 32]",
        ),
        ({"teacher_weight": None}, TypeError, "for the teacher, weight must be a tensor"),
    ],
)
def test_bad_argument(bad, kind, message):
    good = dict(zip(("hidden", "weight", "teacher_hidden", "teacher_weight"), inputs(TORCH[1])[0], strict=False))
    with pytest.raises(kind, match=re.escape(message)):
        logitless.linear_divergence(**{**good, **bad})


def test_the_loss_does_not_keep_the_teacher_alive_after_the_backward_pass():
    tensors, _ = inputs(TORCH[1])
    loss, teacher = logitless.linear_divergence(*tensors), StorageWeakRef(tensors[2].untyped_storage())
    loss.backward()
    del tensors
    assert teacher.expired()
