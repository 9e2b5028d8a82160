import pytest

from logitless.ops.head.labels import Targets
from tests.ops import setups


@pytest.fixture(autouse=True)
def labels_have_arrived(monkeypatch):
    """On a GPU, timing decides whether a call speculates. The tests of speculation decide for themselves."""
    monkeypatch.setattr(Targets, "is_under_way", lambda self: False)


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
