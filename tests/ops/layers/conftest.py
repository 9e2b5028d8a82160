import pytest

from tests.ops import setups


@pytest.fixture(params=[*setups.GENERAL, *setups.TORCH[:3]], ids=str)
def setup(request):
    with request.param.active() as active:
        yield active


@pytest.fixture(params=[setups.GENERAL[0], setups.TORCH[1]], ids=str)
def route(request):
    with request.param.active() as active:
        yield active
