"""Fine-tuning on transformers' Trainer. `check_samples` and `Guard` also serve a trainer of your own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitless.finetune.checks.own_samples import check_samples
    from logitless.finetune.checks.report import CheckReport
    from logitless.finetune.findings import Finding
    from logitless.finetune.guard.callback import Guard
    from logitless.finetune.guard.incident import GuardError

__all__ = ["CheckReport", "Finding", "Guard", "GuardError", "check_samples"]

# The command line imports this package before it knows whether transformers is installed.
_MODULES = {
    "CheckReport": "checks.report",
    "Finding": "findings",
    "Guard": "guard.callback",
    "GuardError": "guard.incident",
    "check_samples": "checks.own_samples",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
