import itertools
import random

import pytest

from logitless.hf.backbone.memory.planner import LayerBytes, Plan, Sizes, choose, peak
from tests.hf.backbone.memory.stand_in import A, K, O, R

LAYER = LayerBytes(input=10, kept=100, work=(130, 80, 70), gradients=0)
SIZES = Sizes((LAYER,) * 4, head=(50, 50, 20), after_head=0, embedding=10)
FREE = (K,) * 4


@pytest.mark.parametrize(
    ("room", "plan", "expected"),
    [
        (450, Plan((K, K, K, K)), 450),
        (449, Plan((R, K, K, K)), 360),
        (180, Plan((R, R, R, K)), 180),
        (179, Plan((R, R, R, R)), 160),
        (159, Plan((R, R, R, R), 1), 110),
        (100, Plan((O, R, R, R), 1), 100),
        (89, Plan((O, O, R, R), 2), 80),
    ],
)
def test_each_remedy_is_used_only_as_far_as_it_is_needed(room, plan, expected):
    assert choose(SIZES, room, 1000, FREE) == plan
    assert peak(SIZES, plan) == expected


def test_long_rows_keep_attention_s_output_for_as_long_as_tiles_make_room():
    sizes = SIZES._replace(layers=(LAYER._replace(attention=10),) * 4)
    plans = [choose(sizes, room, 1000, FREE) for room in (400, 190, 189, 130, 100)]
    assert plans == [
        Plan((A, K, K, K)),
        Plan((A,) * 4),
        Plan((A,) * 4, 1),
        Plan((R, A, A, A), 1),
        Plan((O, R, R, R), 1),
    ]


def test_offloading_stops_at_the_host_s_limit():
    assert choose(SIZES, 0, 19, FREE) == Plan((O, R, R, R), 2)
    assert choose(SIZES, 0, 0, FREE) == Plan((R, R, R, R), 2)


def test_gradients_take_the_place_of_activations_as_the_backward_pass_goes():
    sizes = SIZES._replace(layers=(LAYER._replace(gradients=90),) * 4)
    assert peak(sizes, Plan(FREE)) == 3 * 100 + 130 + 90
    assert peak(sizes, Plan((R,) * 4)) == 130 + 4 * 90


def test_forwards_that_share_a_backward_pass_share_the_room():
    assert choose(SIZES._replace(forwards=2), 500, 0, FREE) == Plan((R, R, K, K))


def test_layers_that_have_run_stay_as_they_were_and_one_that_must_be_recomputed_is():
    assert choose(SIZES, 100, 1000, (R, K, K, K), 1) == Plan((R, O, R, R), 1)
    assert choose(SIZES, 1000, 0, (O, K, R, K), 1) == Plan((O, K, R, K))


def test_a_plan_is_found_whenever_one_fits_and_more_room_never_costs_more():
    rng = random.Random(0)
    for _ in range(40):
        layers = []
        for _ in range(4):
            kept = rng.randint(10, 200)
            work = sorted((rng.randint(kept // 2, kept), rng.randint(kept // 2, kept), kept + rng.randint(0, 80)))
            layers.append(LayerBytes(10, kept, tuple(work[::-1]), rng.choice([0, 5, 150])))
        sizes = Sizes(tuple(layers), (60, 60, 30), rng.randint(0, 30), rng.randint(0, 60))
        plans = (Plan(actions, tiling) for actions in itertools.product((K, R, O), repeat=4) for tiling in range(3))
        least = min(peak(sizes, each) for each in plans) + 10  # One prefetched input more than the best.
        chosen = [(room, choose(sizes, room, 1000, FREE)) for room in range(least, least + 900, 30)]
        assert all(peak(sizes, plan) <= room for room, plan in chosen)
        recomputed = [plan.layers_with(R) for _, plan in chosen]
        assert recomputed == sorted(recomputed, reverse=True)
