"""Where a transformers modelling file keeps the kernels that it takes from other packages, if it found them."""

import types
from typing import Any

from torch import nn

from logitless.compat.wrapping import closure_of

# Before the decorator below, a file set these names to None when their import failed.
_IMPORTS = {"chunk_gated_delta_rule": "fla", "selective_state_update": "mamba_ssm", "causal_conv1d_fn": "causal_conv1d"}


def missing_packages(source: types.ModuleType | None) -> set[str]:
    """Name the packages in whose place the file runs plain torch. A file that says so in another way names none."""
    scope = vars(source) if source is not None else {}
    missing = {package for name, package in _IMPORTS.items() if scope.get(name, NotImplemented) is None}
    for value in list(scope.values()):
        if (cells := _wrapper_variables(value)).get("is_new_implementation") is False and "package" in cells:
            missing.add(cells["package"])
    return missing


def _wrapper_variables(function: Any) -> dict[str, Any]:
    """Read the wrapper that `use_kernel_func_from_hub_with_fallback` leaves."""
    if isinstance(function, nn.Module):  # The `kernels` package turns it into one.
        inner = map(closure_of, closure_of(type(function).forward).values())
        return next((cells for cells in inner if "is_new_implementation" in cells), {})
    return closure_of(function)
