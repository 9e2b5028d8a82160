"""Per-token scores, against fp64."""

import math
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import logitless
from logitless.ops.head.labels import Targets
from logitless.ops.head.log_probs import score
from logitless.ops.head.plan import TilePass
from logitless.ops.head.types import Head
from tests.ops import reference
from tests.ops.head.scores import DIFFERENTIABLE, OUTPUTS, TRANSFORM, check, chosen_ids, combined, ours, plain
from tests.ops.memory import MIB, peak_bytes
from tests.ops.setups import DEVICE, TORCH, watched_plans


@pytest.mark.parametrize("epilogue", [{}, TRANSFORM], ids=["bare", "epilogue"])
@pytest.mark.parametrize("used", [*((name,) for name in DIFFERENTIABLE), DIFFERENTIABLE], ids="+".join)
def test_each_score_and_its_gradient(setup, used, epilogue):
    check(setup, setup.inputs((3, 4), bias=True), used, outputs=OUTPUTS, **epilogue)


@pytest.mark.parametrize("used", [("log_probs",), ("log_probs", "entropy")], ids="+".join)
def test_a_frozen_head(route, used):
    hidden, weight, target, _ = route.inputs()
    check(route, [hidden, weight.detach(), target], used, outputs=("entropy",))


def test_only_what_is_asked_for(route):
    scores = check(route, route.inputs(), outputs=("is_top1",))
    assert {name for name, value in scores.items() if value is not None} == {"log_probs", "is_top1"}
    assert (scores["log_probs"].dtype, scores["is_top1"].dtype) == (torch.float32, torch.bool)


def test_across_tiles_with_ties_and_hits(route):
    hidden, weight, target, _ = route.inputs(70, 16, 4200, ignored=0)
    weight = route.leaf(torch.cat([weight[:2100], weight[:2100]]))
    best = (hidden.double() @ weight[:2100].double().T).argmax(1)
    target[:20], target[20:30] = best[:20], best[20:30] + 2100
    scores = check(route, [hidden, weight, target], outputs=("entropy", "log_sum_sq_probs"))
    scores = ours(hidden, weight, target, outputs=("predicted", "is_top1"))
    assert torch.equal(scores["predicted"], best) and torch.equal(scores["is_top1"], best == target)


def test_scores_after_an_overflow(route):
    hidden, weight, target, _ = route.inputs(ignored=0)
    hidden = route.leaf(hidden * torch.tensor([1, 16], device=DEVICE).repeat(6)[:, None])
    assert check(route, [hidden, weight, target], DIFFERENTIABLE, outputs=OUTPUTS)["log_probs"].min() < -100
    check(route, [hidden, weight, target], outputs=("entropy",))


def test_masked_tokens_leave_the_entropy_finite(route):
    hidden, weight, target, bias = route.inputs(bias=True, ignored=0)
    bias = route.leaf(bias.masked_fill(torch.arange(150, device=DEVICE) >= 100, -math.inf))
    check(route, [hidden, weight, target % 100, bias], ("entropy",), outputs=("entropy",))


@pytest.mark.parametrize("support", [False, True])
@pytest.mark.parametrize("epilogue", [{}, TRANSFORM], ids=["bare", "epilogue"])
def test_selected_ids(setup, support, epilogue):
    tensors = setup.inputs((3, 4), bias=True)
    ids = chosen_ids(tensors[2], 10, seed=1)
    options = {"score_ids": ids[..., [0, 1, 2, 5, -1]], "support_ids": ids if support else None, **epilogue}
    check(setup, tensors, ("log_probs", "score_log_probs", "entropy"), outputs=("entropy",), **options)


def test_a_support_alone_over_vocabulary_blocks(route):
    tensors = route.inputs()
    support = chosen_ids(tensors[2], 6, seed=2)
    support[:3], support[3:6, 0] = -1, -1  # the target belongs to the support whether listed or not
    blocks = [TilePass(4, 56, True, True, fp32=True)]
    with watched_plans(lambda size, schedule: schedule if size.stats else blocks):
        assert not check(route, tensors, support_ids=support)["log_probs"][:3].any()


def test_no_target_at_all(route):
    hidden, weight, target, _ = route.inputs(ignored=1)
    scores = ours(hidden, weight, target, outputs=OUTPUTS, score_ids=chosen_ids(target, 4, seed=1))
    gradients = torch.autograd.grad(combined(scores, (*DIFFERENTIABLE, "score_log_probs")), (hidden, weight))
    assert not any(value.any() for value in (*scores.values(), *gradients))


@pytest.mark.parametrize("used", [("log_probs",), ("log_probs", "entropy")], ids="+".join)
def test_a_wrong_promise_of_uniform_gradients_is_harmless(setup, used):
    check(setup, setup.inputs(bias=True), used, outputs=("entropy",), uniform_upstream=True)


def test_uniform_upstream_gradients(setup):
    def mean(*tensors):
        return -logitless.linear_log_probs(*tensors, uniform_upstream=True).log_probs.sum() / 9

    tensors = setup.inputs(bias=True)
    want = reference.evaluate(reference.linear_cross_entropy, [reference.exact(x) for x in tensors])
    with watched_plans() as ran:
        reference.assert_matches(reference.evaluate(mean, tensors), want, setup.dtype)
    assert len(ran) == 1


@pytest.mark.parametrize(
    "uniform, used, matmuls", [(True, "log_probs", 3), (False, "log_probs", 4), (False, "entropy", 4)]
)
def test_the_number_of_matmuls(uniform, used, matmuls):
    with TORCH[1].active() as setup, FlopCounterMode(display=False) as counter:
        ours(*setup.inputs(16, 32, 100, ignored=0), outputs=("entropy",), uniform_upstream=uniform)[
            used
        ].sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * 16 * 32 * 100


def test_lora_and_a_narrowed_vocabulary(setup):
    def fused(hidden, weight, target, bias, xa, lora_b, **options):
        head = Head(hidden, weight, bias, (xa, lora_b), softcap=8.0, width=140)
        scores = score(head, Targets(target), ("entropy",), **options)[0]
        return combined(vars(scores), ("log_probs", "entropy", "score_log_probs"))

    def unfused(hidden, weight, target, bias, xa, lora_b, **options):
        both = torch.cat([hidden, xa], -1), torch.cat([weight, lora_b], -1)[:140]
        return combined(
            plain(*both, target, bias[:140], softcap=8.0, **options), ("log_probs", "entropy", "score_log_probs")
        )

    hidden, weight, target, bias = setup.inputs(bias=True, spread=2.0)
    tensors = [hidden, weight, target.clamp(max=139), bias, *setup.inputs(hidden_size=4, spread=1.0, seed=1)[:2]]
    ids = chosen_ids(target, 4, seed=1).clamp(max=139)
    want = reference.evaluate(unfused, [reference.exact(x) for x in tensors], score_ids=ids)
    reference.assert_matches(reference.evaluate(fused, tensors, score_ids=ids), want, setup.dtype)


def test_compiled(route):
    torch.compiler.reset()
    tensors = route.inputs((3, 4), bias=True)
    ids, compiled = chosen_ids(tensors[2], 8, seed=1), torch.compile(ours, fullgraph=True, backend="aot_eager")
    check(route, tensors, DIFFERENTIABLE, compiled, outputs=OUTPUTS, **TRANSFORM)
    check(route, tensors, ("log_probs", "score_log_probs"), compiled, score_ids=ids[..., :3], support_ids=ids)


@pytest.mark.parametrize(
    "bad, kind, message",
    [
        ({"outputs": ("entropie",)}, ValueError, "unknown output 'entropie'"),
        ({"outputs": "entropy"}, TypeError, "got 'entropy'"),
        ({"temperature": 0}, ValueError, "temperature must be positive and finite, got 0"),
        ({"score_ids": torch.full((12, 2), 150)}, ValueError, "score_ids has 150 at position [0, 0]"),
        ({"support_ids": torch.full((12, 2), -100)}, ValueError, "support_ids has -100"),
        ({"score_ids": torch.zeros(12, dtype=torch.long)}, ValueError, "got [12]"),
        ({"support_ids": torch.zeros(12, 2)}, TypeError, "got torch.float32"),
    ],
)
def test_bad_argument(bad, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        logitless.linear_log_probs(*TORCH[1].inputs(), **bad)


def test_a_narrow_label_is_not_taken_for_the_ignore_index():
    with TORCH[1].active() as setup:
        hidden, weight, target, _ = setup.inputs(vocab=256, ignored=0)
        target[0], support = 156, chosen_ids(target, 6, seed=1)  # -100 is 156 in uint8
        want = check(setup, [hidden, weight, target], support_ids=support)["log_probs"]
        assert torch.equal(ours(hidden, weight, target.to(torch.uint8), support_ids=support)["log_probs"], want)


def test_selected_ids_keep_to_the_cap():
    with TORCH[1].active() as setup, torch.no_grad():
        tensors = setup.inputs(4096, 1024, 150)
        ids = chosen_ids(tensors[2], 4, seed=1)
        assert 0 < peak_bytes(lambda: ours(*tensors, score_ids=ids, scratch_bytes=2 * MIB)) <= 2 * MIB


def test_a_cap_too_small_for_the_backward_pass_is_refused_in_the_forward():
    with TORCH[1].active() as setup:
        tensors = setup.inputs(2, 512, 8, ignored=0)
        for limit in (1, 1000):
            with pytest.raises(ValueError, match="too small") as refusal:
                ours(*tensors, outputs=("entropy",), scratch_bytes=limit)
            enough = int(re.search(r"(\d+) would do", str(refusal.value))[1])
            check(setup, tensors, ("entropy",), outputs=("entropy",), scratch_bytes=enough)
