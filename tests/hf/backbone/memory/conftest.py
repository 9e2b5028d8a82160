import pytest

from tests.hf.backbone.memory import stand_in


@pytest.fixture(autouse=True)
def card_on_any_device(monkeypatch):
    stand_in.install(monkeypatch)
