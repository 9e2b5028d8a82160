import pytest

from tests.ops import setups


@pytest.fixture(params=setups.ALL, ids=str)
def setup(request):
    """Every route, in every dtype that it serves."""
    with request.param.active() as active:
        yield active


@pytest.fixture(params=setups.ONE_EACH, ids=str)
def route(request):
    """Every route once."""
    with request.param.active() as active:
        yield active
