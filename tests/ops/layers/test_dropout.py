"""LoRA's dropout inside the projections: gradients against the very mask that was drawn, and its statistics."""

import pytest
import torch

from logitless.kernels.layers.types import Dropout
from logitless.ops.layers.dropout import dropout_grads, dropout_matmul
from logitless.ops.layers.linear import linear
from tests.ops import setups
from tests.ops.layers import cases
from tests.ops.layers.cases import check, mask_of, mlp_case, normal, seeded_dropout


@pytest.fixture(params=setups.GENERAL, ids=str)
def setup(request):
    with request.param.active() as active:
        yield active


@pytest.fixture
def half():
    with setups.GENERAL[1].active() as active:
        yield active


@pytest.mark.parametrize("ranks", [(3, 16, 40), (0, 8, 0), (70, 5)], ids=str)
def test_mlp(setup, ranks):
    ours, eager, tensors = mlp_case(setup, ranks, bias=True, tokens=(3, 23), p=0.5)
    check(setup, ours, eager, *tensors)


@pytest.mark.parametrize("trained", [0, 1, 2, 3, 7, 8, 9])
def test_any_one_tensor_alone_can_be_trained(half, trained):
    ours, eager, tensors = mlp_case(half, (4, 4, 4), tokens=(2, 9), inner=20, p=0.5)
    check(half, ours, eager, *(each.requires_grad_(at == trained) for at, each in enumerate(tensors)))


def test_lora_s_part_of_the_product_s_gradient_is_added_before_it_is_rounded(half, monkeypatch):
    """With these masks, which a GPU draws, rounding that part by itself gave A's gradient 2.4 times eager's error."""
    seeds = [1634321805, 1888317098, 914515801, 1695157948, -1031641930, 216909267, -11681793, 1295001479, -1806670170]
    seeds = torch.tensor(seeds, dtype=torch.int32, device=setups.DEVICE)
    monkeypatch.setattr(cases, "seeded_dropout", lambda p, at: Dropout(p, seeds[3 * at : 3 * at + 3].clone()))
    test_any_one_tensor_alone_can_be_trained(half, 2)


@pytest.mark.parametrize(("tokens", "inputs", "rank"), [(1, 7, 1), (900, 24, 16), (5, 3500, 64)])
def test_a_lora_layer_whose_strided_input_holds_zeros(setup, tokens, inputs, rank):
    """A mask must not be inferred from the zeros of a dropped input. The long sums are split between programs."""
    shapes = [shape for shape in cases.layer_shapes(12, inputs, rank, bias=False) if shape]
    tensors = [normal(*shape, seed=1 + at, size=shape[-1] ** -0.5) for at, shape in enumerate(shapes)]
    dropout = seeded_dropout(0.3)

    def on_tensors(function):
        return lambda x, weight, a, b: function(x.T, cases.projection(weight, None, a, b, 4.0, dropout))

    leaves = map(setup.leaf, (normal(inputs, tokens).relu(), *tensors))
    check(setup, on_tensors(linear), on_tensors(cases.eager_linear), *leaves)


@torch.no_grad()
def test_all_kernels_have_the_same_mask_and_zeros_stay_zeros(half):
    dropout, identity = seeded_dropout(0.5), torch.eye(40).to(setups.DEVICE, half.dtype)
    ones, want = torch.ones_like(identity), 2 * mask_of(dropout, (40, 40)).to(half.dtype)
    assert torch.equal(dropout_matmul(ones, identity, dropout), want)
    assert all(torch.equal(each, want) for each in dropout_grads(identity, ones, dropout, ones, needs_dx=True))
    assert not any(each.any() for each in dropout_grads(0 * ones, ones, dropout, ones, needs_dx=True))


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_masks_look_like_independent_draws(half, p):
    size = 512
    first, second = ((mask_of(seeded_dropout(p, seed), (size, size)).double() - (1 - p)) for seed in (1, 2))
    first, second = (each / (p * (1 - p)) ** 0.5 for each in (first, second))
    across, down = first * first.roll(1, 0), first * first.roll(1, 1)
    # Each is a sum of size**2 terms with a mean of 0 and a variance of 1.
    for terms in (first, first * second, across, down, across * across.roll(1, 1), first * first.T.triu(1) * 2**0.5):
        assert abs(terms.sum() / size) < 4.5
    for axis in (0, 1):
        assert 0.75 < first.sum(axis).var() / size < 1.25
    # Any low-rank pattern, which LoRA could learn, would stand out from the singular values of noise.
    assert torch.linalg.matrix_norm(first.cpu(), 2) < 1.06 * 2 * size**0.5
