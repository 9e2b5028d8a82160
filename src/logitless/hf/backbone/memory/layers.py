"""Running decoder layers as a plan says, through the function with which transformers checkpoints each of them.

That function and its switch are ours only for the length of one forward. So the model's own settings stay as the user
and the trainer leave them, for `generate`, for saving and after `unpatch`.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from logitless.compat.autograd import version
from logitless.compat.modules import CHECKPOINT_FUNCTION
from logitless.hf.backbone.attention import ATTEND
from logitless.hf.backbone.memory.measure import Tally
from logitless.hf.backbone.memory.offload import Offloaded, saving_as
from logitless.hf.backbone.memory.settings import SWITCH, Settings
from logitless.hf.context import Recomputed, local
from logitless.ops.layers.attention.sequences import Sequences

RunLayer = Callable[[int, Callable[..., Any], Tensor, tuple[Any, ...]], Any]
"""Takes a layer's index, its forward, its hidden states and its other positional arguments."""


class Takeover:
    """A context in which `run` takes this thread's calls of `layers`."""

    def __init__(self, layers: list[nn.Module], run: RunLayer) -> None:
        self._states, self._run, self._thread = list(map(vars, layers)), run, threading.get_ident()

    def __enter__(self) -> None:
        self._before = [(state.get(SWITCH), state.get(CHECKPOINT_FUNCTION)) for state in self._states]
        for index, state in enumerate(self._states):
            state[SWITCH], state[CHECKPOINT_FUNCTION] = True, functools.partial(self._call, index)

    def __exit__(self, *_: Any) -> None:
        for state, (switch, function) in zip(self._states, self._before, strict=True):
            state[SWITCH], state[CHECKPOINT_FUNCTION] = switch, function
            if switch is None:
                del state[SWITCH]
            if function is None:
                del state[CHECKPOINT_FUNCTION]

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _call(self, index: int, forward: Any, *args: Any) -> Any:
        if not args and isinstance(hidden := keywords_of(forward).get("hidden_states"), Tensor):
            others = {name: each for name, each in forward.keywords.items() if name != "hidden_states"}
            forward, args = functools.partial(_by_name, forward.func, forward.args, **others), (hidden,)
        if args and type(args[0]) is Tensor and args[0].numel() and threading.get_ident() == self._thread:
            return self._run(index, forward, args[0], args[1:])
        switch, function = self._before[index]
        return function(forward, *args) if switch and function else forward(*args)


def keywords_of(forward: Any) -> dict[str, Any]:
    return getattr(forward, "keywords", {})


def sequences_of(forward: Any) -> Sequences | None:
    """Return the layout of the flat row that a layer is given, if its call is unpadded."""
    return getattr(keywords_of(forward).get(ATTEND), "sequences", None)


def _by_name(forward: Callable[..., Any], args: tuple[Any, ...], hidden: Tensor, /, **kwargs: Any) -> Any:
    return forward(*args, hidden_states=hidden, **kwargs)


def recomputed(
    settings: Settings,
    forward: Any,
    args: tuple[Any, ...],
    how: Recomputed,
    tally: Tally | None = None,
    draws: bool = True,
) -> Any:
    """Checkpoint a layer's call. `tally` counts what its first pass saves."""
    # The first pass takes these out, so that the checkpoint holds only the detached copy from then on.
    first_pass = [(forward, contextlib.nullcontext() if tally is None else tally.counting())]
    again = _detached(forward)

    def run(*args: Any) -> Any:
        function, context = first_pass.pop() if first_pass else (_detached(again), settings.restored())
        outer, local.recomputed = local.recomputed, how
        if how.attention is not None:
            how.attention.rewind()
        try:
            with context:
                return function(*args)
        finally:
            local.recomputed = outer

    # Autocast's cache would keep the weights' copies until the whole forward ends.
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=draws)
    finally:
        torch.set_autocast_cache_enabled(caches)


def _detached(forward: Any) -> Any:
    """Give `forward` copies of the tables through which layers pass each other tensors, such as shared keys.

    The table itself would lead from this layer's outputs back to its checkpoint, in a cycle that Python cannot collect.
    """
    tables = {name: copy.copy(each) for name, each in keywords_of(forward).items() if isinstance(each, MutableMapping)}
    return functools.partial(forward.func, *forward.args, **forward.keywords | tables) if tables else forward


@contextlib.contextmanager
def offloading(hidden: Tensor, offloaded: Offloaded, wait_for: Callable[[Any], None]) -> Iterator[None]:
    """Have the checkpoint within save `offloaded` in place of `hidden`."""
    before = version(hidden)
    try:
        with saving_as(hidden, offloaded):
            yield
    finally:
        wait_for(offloaded.copied)
    if version(hidden) != before:  # Autograd leaves this check to the hooks.
        raise RuntimeError("logitless: a decoder layer changes its input in place, and so cannot be recomputed")
