"""Finding what ties a token to its neighbours or to its place in the row, too faintly to show in a probe's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf.backbone import flat
from logitless.hf.backbone.attention import ATTEND
from logitless.hf.backbone.synthetic import SyntheticMath
from logitless.hf.errors import Unsupported

_LOOKUPS = {"__getitem__", "__setitem__", "index_select", "gather", "index_add", "index_add_", "scatter", "scatter_"}


@torch.enable_grad()
def require_no_leak(forward: Callable[..., Any], inputs: dict[str, Any], flat_batch: flat.FlatBatch) -> None:
    """Send a gradient into some tokens' hidden states. The other tokens' embeddings must get exactly none.

    `forward(inputs, run, mode)` calls the synthetic model under `mode`, with `run` in front of its backbone.
    """
    mode, outputs, count = _EmbeddingsAsLeaves(), [], len(flat_batch.sources)

    def run(backbone: nn.Module, named: dict[str, Any]) -> Any:
        named = flat_batch.flatten(named) | {ATTEND: _attend_to_self}
        if named.get("inputs_embeds") is not None:
            named["inputs_embeds"] = mode.leaf(named["inputs_embeds"])
        output = binding.call_inner(backbone, **named)
        outputs.append(output[0])
        return flat_batch.expand(output, {})

    forward(inputs, run, mode)
    hidden, leaves = outputs[0].reshape(count, -1), [each for each in mode.leaves if each.shape[:2] == (1, count)]
    if not leaves or not hidden.requires_grad:
        raise Unsupported("its hidden states have no gradient that leads to an embedding")
    upstream = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    for chosen in (torch.arange(count) % 3 == 1, torch.arange(count) % 5 == 0):
        found = torch.autograd.grad(hidden, leaves, upstream * chosen[:, None], True, materialize_grads=True)
        if any(gradient[0, ~chosen].any() for gradient in found):
            raise Unsupported("something other than attention mixes its tokens")


def _attend_to_self(stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """Return something of attention's shape that depends on all of each token's own query, key and value."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return (value * (query * key).mean(-1, keepdim=True).sin()).transpose(1, 2).contiguous(), None


class _EmbeddingsAsLeaves(SyntheticMath):
    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []

    def leaf(self, embedded: Tensor) -> Tensor:
        self.leaves.append(embedded.detach().requires_grad_())
        return self.leaves[-1].clone()

    def compute(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().compute(func, name, args, kwargs)
        return self.leaf(result) if name == "embedding" and not result.requires_grad else result


class NoIndices(SyntheticMath):
    """Refuses what changes a result only in rows far longer than the probe's.

    That is arithmetic on a token's index in the row, such as a temperature that rises every 8192 tokens, and a running
    count along the row, by which a router fills an expert's capacity.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.indices: dict[int, Tensor] = {}

    def compute(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().compute(func, name, args, kwargs)
        if not isinstance(result, Tensor):
            return result
        if name == "cumsum" and result.shape[kwargs["dim"] if "dim" in kwargs else args[1]] % self.tokens == 0:
            raise Unsupported("it keeps a running count along the row")
        operands = args[:1] if name in _LOOKUPS else args
        if (name == "arange" and len(result) == self.tokens) or any(id(each) in self.indices for each in operands):
            if result.is_floating_point():
                raise Unsupported("it computes with a token's index in the row, and not only with its position")
            self.indices[id(result)] = result
        return result
