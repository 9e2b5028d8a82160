"""Delta-net and Mamba layers. Other libraries have their kernels, and without those transformers runs plain torch."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from logitless.compat.recurrent import missing_packages

_DISTRIBUTIONS = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}


def slow_layers(model: Any) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the name of each layer that lacks its kernels, the layer, and what to install, as words for pip."""
    if getattr(model, "use_kernels", False):  # They come from the Hub.
        return
    for name, module in model.named_modules():
        # Each such layer has a convolution over the tokens, with one filter for each channel.
        if any(isinstance(each, nn.Conv1d) and each.groups > 1 for each in module.children()):
            missing = missing_packages(sys.modules.get(type(module).forward.__module__))
            if packages := " ".join(each for package, each in _DISTRIBUTIONS.items() if package in missing):
                yield name, module, packages
