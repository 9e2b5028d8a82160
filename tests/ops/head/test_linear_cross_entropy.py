"""Options, shapes and extreme values, against fp64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import logitless
from logitless.ops.head import dispatch
from logitless.ops.head.labels import Targets
from tests.ops import reference
from tests.ops.setups import ALL, DEVICE, HOPPER

OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "smoothing": {"label_smoothing": 0.1},
    "only_smoothing": {"label_smoothing": 1.0},
    "z_loss": {"z_loss": 0.01},
    "scale": {"logit_scale": 0.3},
    "negative_scale": {"logit_scale": -0.5},
    "softcap": {"softcap": 2.0},
    "wide_softcap": {"softcap": 1e4},
    "capped_smoothing": {"softcap": 4.0, "label_smoothing": 0.2, "logit_scale": 0.7},
}


def uniform(*shape, seed=1):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.1).to(DEVICE)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_option(setup, options):
    setup.check(setup.inputs(bias=True), **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options_together(setup, reduction):
    upstream = uniform(3, 4, seed=2) - 0.5 if reduction == "none" else torch.tensor(0.3)
    weights = {"class_weight": uniform(150), "token_weight": uniform(3, 4)}
    options = {"label_smoothing": 0.1, "z_loss": 1e-3, "logit_scale": 0.8, "reduction": reduction}
    setup.check(setup.inputs((3, 4), bias=True), upstream, **weights, **options)


def test_the_forced_route_is_the_one_that_runs(setup, monkeypatch):
    ran, apply = [], dispatch.FusedHead.apply
    monkeypatch.setattr(dispatch.FusedHead, "apply", lambda job, *rest: ran.append(job.route) or apply(job, *rest))
    setup.check(setup.inputs())
    assert ran == [setup.route]


def test_a_zero_gradient_fails_the_comparison(setup):
    got = setup.check(setup.inputs())
    for wrong in range(1, len(got)):
        with pytest.raises(AssertionError):
            reference.assert_matches([x * (at != wrong) for at, x in enumerate(got)], got, setup.dtype)


def test_per_token_gradients(setup):
    setup.check(setup.inputs(4, bias=True, ignored=0), torch.tensor([0.0, 1, 2, 3]), reduction="none")


@pytest.mark.parametrize(
    "tokens, hidden_size, vocab", [(1, 32, 150), (5, 33, 50), (5, 8, 129), (3, 72, 1025), (130, 16, 257), (2, 8, 8193)]
)
def test_tile_edges(route, tokens, hidden_size, vocab):
    hidden, weight, target, bias = route.inputs(tokens, hidden_size, vocab, bias=True, ignored=0)
    target[-1] = vocab - 1
    route.check([hidden, weight, target, bias])


def test_a_vocabulary_of_one(route):
    assert not any(result.any() for result in route.check(route.inputs(vocab=1)))


def test_a_single_token_without_leading_dimensions(route):
    route.check(route.inputs((), ignored=0), reduction="none")


def test_any_strides(setup):
    hidden, weight, target, bias = setup.inputs((4, 6), bias=True, ignored=0)
    hidden, weight = hidden.permute(2, 1, 0).contiguous().permute(2, 1, 0), weight.T.contiguous().T
    bias = torch.stack([bias, bias], 1)[:, 0]
    setup.check([hidden[:, :-1], weight, target[:, 1:], bias], class_weight=uniform(300)[::2])
    setup.check([hidden[0], weight, target[:, 0][:1].expand(6)], reduction="none", token_weight=uniform(1).expand(6))


def test_unaligned_storage(route):
    hidden, weight, target, _ = route.inputs(ignored=0)
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in (hidden, weight)]
    route.check([*shifted, target])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_narrow_labels_and_another_ignore_index(route, dtype):
    hidden, weight, target, _ = route.inputs()
    route.check([hidden, weight, target.clamp(min=0).to(dtype)], ignore_index=0)


@pytest.mark.parametrize("tokens", [0, 6])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_target_gives_zeros_on_the_graph(route, tokens, reduction):
    tensors = route.inputs(tokens, bias=True, ignored=1)
    results = reference.evaluate(logitless.linear_cross_entropy, tensors, reduction=reduction, z_loss=0.1)
    assert [result.shape for result in results[1:]] == [tensors[at].shape for at in (0, 1, 3)]
    assert not any(result.any() for result in results)


def test_ignored_tokens_are_never_read(setup):
    hidden, weight, target, _ = setup.inputs()
    clean = setup.check([hidden, weight, target])
    poisoned = hidden.masked_fill((target == -100)[:, None], math.nan)
    for got, want in zip(
        reference.evaluate(logitless.linear_cross_entropy, [poisoned, weight, target]), clean, strict=True
    ):
        assert torch.equal(got, want)


def test_class_weights_of_zero(route):
    hidden, weight, target, _ = route.inputs(ignored=0)
    route.check([hidden, weight, target], class_weight=uniform(150).index_fill(0, target[:6], 0))


def test_a_z_loss_that_cancels_the_softmax_term(route):
    # With logsumexp = -1 / (2 * z_loss), only the target's column has a gradient.
    hidden, weight, target, _ = route.inputs(4, vocab=2, ignored=0)
    bias = route.leaf(torch.tensor([-1.0, -math.inf]))
    route.check([hidden, route.leaf(weight * 0), target * 0, bias], z_loss=0.5)


def test_logits_near_minus_100(route):
    hidden, weight, target, bias = route.inputs(bias=True)
    route.check([hidden, weight, target, route.leaf(bias - 100)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("gap", [40, 62, 70, 90, 200, 1e4, 1e30])
def test_one_logit_far_above_the_target(route, gap, reduction):
    hidden, weight, target, _ = route.inputs(ignored=0)
    with torch.no_grad():
        hidden[:, 0], weight[:, 0] = torch.arange(12) % 2, 0
        weight[(target[1] + 1) % 150, 0] = gap
    route.check([hidden, weight, target], reduction=reduction, logit_scale=1.1)


def test_a_rescued_row_leaves_the_others_as_they_were():
    with HOPPER.active():
        hidden, weight, target, _ = HOPPER.inputs(ignored=0)
        calm = HOPPER.check([hidden, weight, target], reduction="none")
        wild = HOPPER.check([HOPPER.leaf(torch.cat([hidden[:1] * 64, hidden[1:]])), weight, target], reduction="none")
    assert wild[0][0] > 100
    assert torch.equal(calm[0][1:], wild[0][1:]) and torch.equal(calm[1][1:], wild[1][1:])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_starting_before_the_labels_have_arrived(reduction, monkeypatch):
    with HOPPER.active():
        dense, sparse = HOPPER.inputs(ignored=0), HOPPER.inputs()
        waited = [HOPPER.check(tensors, reduction=reduction) for tensors in (dense, sparse)]
        waits, valid_tokens = [], Targets.valid_tokens
        monkeypatch.setattr(Targets, "is_under_way", lambda self: True)
        monkeypatch.setattr(Targets, "valid_tokens", lambda *arguments: waits.append(1) or valid_tokens(*arguments))
        for tensors, want, restarts in zip((dense, sparse), waited, (0, 1), strict=True):
            assert all(map(torch.equal, HOPPER.check(tensors, reduction=reduction), want))
            assert len(waits) == restarts
        with pytest.raises(ValueError, match="label 150 at position"):
            logitless.linear_cross_entropy(*dense[:2], torch.full_like(dense[2], 150))


def test_confident_tokens_keep_their_small_loss_and_gradient(route):
    hidden, weight, _, _ = route.inputs(ignored=0)
    target = torch.full((12,), 7, device=DEVICE)
    bias = torch.zeros(150).index_fill(0, torch.tensor(7), 28)
    assert 0 < route.check([hidden, weight, target, route.leaf(bias)])[0] < 1e-6


def test_a_bias_of_minus_infinity_masks_tokens(route):
    hidden, weight, target, bias = route.inputs(vocab=1200, bias=True, ignored=0)
    bias = route.leaf(bias.masked_fill(torch.arange(1200, device=DEVICE) < 1100, -math.inf))
    route.check([hidden, weight, target % 100 + 1100, bias])


@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_in_gives_nan_out(setup, poisoned):
    tensors = setup.inputs(ignored=0)
    with torch.no_grad():
        tensors[poisoned][3, 5] = math.nan
    assert all(result.isnan().any() for result in reference.evaluate(logitless.linear_cross_entropy, tensors))


def test_repeatable(setup):
    tensors = setup.inputs(bias=True)
    assert all(map(torch.equal, setup.check(tensors), setup.check(tensors)))


@pytest.mark.parametrize("setup", ALL, ids=str)
@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_random_shapes_and_options(setup, data):
    draw = data.draw
    shape = tuple(draw(st.lists(st.integers(2, 4), min_size=2, max_size=3)))
    vocab, seed = draw(st.integers(20, 300)), draw(st.integers(0, 1000))
    tensors = setup.inputs(
        shape, 8 * draw(st.integers(2, 10)), vocab, bias=draw(st.booleans()), ignored=draw(st.floats(0, 0.5)), seed=seed
    )
    for at in draw(st.sets(st.sampled_from([0, 1, 3]), max_size=2)):
        tensors[at] = None if tensors[at] is None else tensors[at].detach()
    choices = {
        "reduction": st.sampled_from(["sum", "none"]),
        "label_smoothing": st.floats(0.01, 0.5),
        "z_loss": st.floats(1e-5, 0.1),
        "logit_scale": st.floats(0.1, 1),
        "softcap": st.floats(3, 50),
        "class_weight": st.just(uniform(vocab, seed=seed)),
        "token_weight": st.just(uniform(*shape, seed=seed)),
    }
    options = draw(st.fixed_dictionaries({}, optional=choices))
    upstream = uniform(*shape, seed=seed + 1) if options.get("reduction") == "none" else None
    with setup.active():
        setup.check(tensors, upstream, **options)
