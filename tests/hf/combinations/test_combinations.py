"""Features that were each built alone, together. `tests/gpu/test_combinations.py` runs these on real graphs."""

import itertools

import pytest
import torch

from tests.hf.combinations.cases import BUDGETS, CASES, CHECKPOINTS, FEATURES, MORE_CASES
from tests.hf.combinations.compare import check
from tests.hf.fp8_models import any_size  # noqa: F401


def pairs(features):
    return set(itertools.combinations(sorted(features), 2))


def test_every_pair_occurs_in_a_case_where_no_third_feature_displaces_it():
    found = set()
    for features in (set(case.split()) for case in CASES):
        found |= pairs(features - CHECKPOINTS if features & BUDGETS else features)
        found |= pairs(features & (CHECKPOINTS | BUDGETS))
    assert found == pairs(FEATURES) - pairs(CHECKPOINTS)
    assert set(" ".join(MORE_CASES).split()) == FEATURES


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own file runs them")
@pytest.mark.filterwarnings("ignore:logitless. precision='fp8' gives")
@pytest.mark.parametrize("case", CASES)
def test_features_together_give_the_stock_step(case, request):
    check(case, request)
