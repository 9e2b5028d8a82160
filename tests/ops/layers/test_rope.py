import pytest

import logitless
from tests.ops.layers.cases import check, eager_rope, normal
from tests.ops.setups import DEVICE

ROTATIONS = {
    "grouped heads": {},
    "one table for all rows": {"rows": 1},
    "partial": {"turned": 10},
    "interleaved and partial": {"turned": 16, "interleaved": True},
    "heads after tokens": {"unsqueeze_dim": 2},
    "more heads than a tile": {"heads": 70},
}


@pytest.mark.parametrize("case", ROTATIONS.values(), ids=ROTATIONS)
def test_rope(setup, case):
    options = dict(case)
    heads, rows, turned = options.pop("heads", 6), options.pop("rows", 2), options.pop("turned", 24)
    # As one projection gives them. The tables' halves differ, so that a mixed-up half shows.
    packed = setup.leaf(normal(2, 3, heads + 2, 24))
    cos, sin = (setup.leaf(normal(rows, 3, turned, seed=seed)).detach() for seed in (1, 2))

    def split(function):
        axis = options.get("unsqueeze_dim", 1)
        return lambda qk, cos, sin: function(*qk.transpose(axis, 2).split([heads, 2], axis), cos, sin, **options)

    check(setup, split(logitless.rope), split(eager_rope), packed, cos, sin)


def test_rope_gives_trained_tables_their_gradients(route):
    shapes = (2, 4, 3, 8), (2, 2, 3, 8), (1, 3, 8), (1, 3, 8)
    check(route, logitless.rope, eager_rope, *(route.leaf(normal(*each, seed=at)) for at, each in enumerate(shapes)))


def test_rope_leaves_a_frozen_k_frozen(route):
    q, k, table = route.leaf(normal(1, 2, 3, 8)), normal(1, 1, 3, 8).to(DEVICE), normal(1, 3, 8).to(DEVICE)
    assert [each.requires_grad for each in logitless.rope(q, k, table, table)] == [True, False]


def test_rope_keeps_a_contiguous_input_s_layout(route):
    q, table = route.leaf(normal(2, 4, 3, 8)), normal(1, 3, 8).to(DEVICE)
    assert all(each.is_contiguous() for each in logitless.rope(q, q, table, table))
