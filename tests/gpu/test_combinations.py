"""Features that were each built alone, together, with real graphs, streams and kernels."""

import pytest

from tests.hf.combinations.cases import CASES, MORE_CASES
from tests.hf.combinations.compare import check
from tests.hf.fp8_models import any_size  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:logitless. precision='fp8' gives")]


@pytest.mark.parametrize("case", CASES + MORE_CASES)
def test_features_together_give_the_stock_step(case, request):
    check(case, request)
