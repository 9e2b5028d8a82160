import pytest
import transformers.trainer

from logitless.liger import families
from tests.hf.conftest import no_unexpected_fallback  # noqa: F401


@pytest.fixture(autouse=True)
def no_lasting_switch(monkeypatch):
    """Naming a family and replacing Liger in Trainer both last for the process."""
    monkeypatch.setattr(families, "_actions", {})
    trainer = transformers.trainer
    for holder, name in (
        (trainer, "apply_liger_kernel"),
        (trainer.Trainer, "__init__"),
        (trainer.Trainer, "call_model_init"),
    ):
        if hasattr(holder, name):
            monkeypatch.setattr(holder, name, getattr(holder, name))
