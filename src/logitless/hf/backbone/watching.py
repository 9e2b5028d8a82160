"""A hook on the embedding that leaves calls unpadded, since it is told how the flat row is laid out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from logitless.hf.context import local


class Layout(NamedTuple):
    """The batch behind a flat row. Both are [rows, width]."""

    ids: Tensor
    slots: Tensor
    """Each position's index in the flat row. For padding it is that row's length."""


def watch_embedding(module: nn.Module, look: Callable[[Any, Tensor, Tensor, Layout | None], None]) -> RemovableHandle:
    """Call `look(module, ids, output, layout)` after each call. It must not change the output."""

    def hook(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if args:
            layout = None if torch.compiler.is_compiling() or local.call is None else local.call.layout
            # Some models embed the whole batch before they call their backbone.
            is_flat = layout is not None and args[0] is not layout.ids and args[0].shape[:-1] == (1,)
            look(module, args[0], output, layout if is_flat else None)

    return module.register_forward_hook(hook)
