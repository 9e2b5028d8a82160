import pytest

from tests.ops import setups


@pytest.fixture(params=[setups.GENERAL[0], setups.TORCH[1]], ids=["triton", "torch"])
def route(request):
    with request.param.active():
        yield "triton" if request.param.route == "general" else "torch"
