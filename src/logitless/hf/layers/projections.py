"""Joining a layer's projections into one op, which reads their weights without calling them.

That is right only for a module that nothing hooks or wraps, and whose tensors are plain. An engine that gathers a
weight for its module's call does so through a hook, and one that shards it for good leaves a DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.compat.autograd import function_modes
from logitless.compat.modules import children, stored
from logitless.hf import peft
from logitless.hf.errors import Hooked, Unsupported
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.layers import fp8, weights
from logitless.hf.layers.casts import cast_factor
from logitless.hf.layers.dropout import draw_for, find_rate
from logitless.hf.layers.swap import SWAP, Swap, lasting_reason
from logitless.hf.snapshot import Snapshot
from logitless.ops.backend import autocast_dtype
from logitless.ops.checks import FP8_ALL
from logitless.ops.layers.projection import Lora, Projection
from logitless.ops.layers.saving import VersionGuard

_CAST_BY_AUTOCAST = {torch.float32, torch.bfloat16, torch.float16}
_PLAIN = Tensor, nn.Parameter
Cast = Callable[..., Any]
"""Maps a tensor to the dtype of the op. A LoRA factor's comes with its module."""


class Source(NamedTuple):
    """The modules that a projection's tensors are read from."""

    reader: weights.Reader
    base: nn.Module
    lora: tuple[nn.Module, nn.Module, Any, str, float] | None = None
    """A, B, the LoRA layer, the adapter's name, and the share of its input that is dropped."""


class Joined(NamedTuple):
    """The operands of a joined op, all in one dtype."""

    x: Tensor
    projections: list[Projection]
    guard: VersionGuard | None
    dtype: torch.dtype | None = None
    """What the result is to be cast to, if the stock layers return another dtype than they compute in."""


def join(
    swap: Swap, module: nn.Module, x: Tensor, key: Any, find: Callable[..., Sequence[Source]], *arguments: Any
) -> Joined | None:
    """Read the projections that `find` names, or report why they must be called one by one and return None."""
    try:
        if swap.unjoined_since is not None:
            raise Unsupported(swap.unjoined_since)
        if module is not swap.module:
            raise Unsupported("it runs under nn.DataParallel", "DistributedDataParallel is faster")
        if function_modes():
            raise Hooked("a torch function mode is active")
        joined = _read(swap.probe(x, ("joined", key), find, x, *arguments), x)
    except Unsupported as error:
        swap.give_up_masks(error)
        swap.unjoined_since = swap.unjoined_since or lasting_reason(error)
        swap.report.count(swap.report.unjoined_calls, f"{swap.kind}: {error}")
        if swap.report.precision == FP8_ALL and swap.kind in swap.report.fused_layers:
            fp8.leave_exact(swap, f"projections are not joined: {error}")
        return None
    swap.note_masks(any(each.lora is not None and each.lora.dropout is not None for each in joined.projections))
    if swap.kind in swap.report.fused_layers:  # Joined q, k and v count as the layers that they are.
        swap.report.count(swap.report.joined_calls, swap.kind)
    if swap.report.precision == FP8_ALL:
        return joined._replace(projections=fp8.choose(swap, x, joined.x, joined.projections))
    return joined


def find_source(module: Any, x: Tensor, snapshot: Snapshot) -> Source:
    """Examine a projection that another layer calls, with or without LoRA."""
    require_unhooked(module, "a projection", Trust.NOBODY, snapshot)
    swap = snapshot.item(vars(module), SWAP)
    if swap is None or not peft.is_lora(module):
        return _find_base(module, x, snapshot)
    names = peft.active_adapters(module)
    swap.probe(x, (), peft.probe_lora, into=snapshot)
    return find_lora_source(module, names, x, snapshot)


def find_lora_source(layer: Any, names: Sequence[str], x: Tensor, snapshot: Snapshot) -> Source:
    if len(names) != 1:
        raise Unsupported("several adapters are active" if names else "a LoRA layer has no adapter at work")
    peft.require_plain_adapters(layer, names, snapshot)
    a, b, dropout = (
        snapshot.item(children(each), names[0]) for each in (layer.lora_A, layer.lora_B, layer.lora_dropout)
    )
    for module in (layer.base_layer, a, b, dropout):
        require_unhooked(module, "a projection", Trust.NOBODY, snapshot)
    p = find_rate(dropout, snapshot)
    snapshot.attributes(a, ["bias"])
    if type(a) is not nn.Linear or type(b) is not nn.Linear or a.bias is not None:
        raise Unsupported("a LoRA factor is wrapped, parametrized or has a bias")
    return _find_base(layer.base_layer, x, snapshot)._replace(lora=(a, b, layer, names[0], p))


def _find_base(module: nn.Module, x: Tensor, snapshot: Snapshot) -> Source:
    for reader in weights.READERS:
        if reader.accepts(module, snapshot, x):
            return Source(reader, module)
    raise Unsupported(f"a projection is a {type(module).__name__}, not a plain nn.Linear")


def _read(sources: Sequence[Source], x: Tensor) -> Joined:
    autocast = autocast_dtype(x.device) if x.dtype in _CAST_BY_AUTOCAST else None
    dtype = autocast or x.dtype

    def cast(tensor: Any, factor: nn.Module | None = None) -> Any:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
            raise Unsupported(f"a weight is a {type(tensor).__name__}, not a plain tensor")
        if tensor.dtype is dtype:
            return tensor
        if autocast is None or tensor.dtype not in _CAST_BY_AUTOCAST:
            raise Unsupported("its weights differ in dtype from the input", "autocast, as with bf16=True, is faster")
        if factor is not None and type(tensor) is nn.Parameter:
            return cast_factor(factor, tensor, dtype)
        return tensor.to(dtype=dtype)

    projections = [read_projection(source, cast) for source in sources]
    if x.dtype != dtype:
        return Joined(x.to(dtype), projections, None, _output_dtype(sources, x))
    # PEFT would save a copy of the input, in fp32 or after dropout, where we save the input itself.
    is_guarded = any(source.lora and (autocast or source.lora[-1]) for source in sources)
    return Joined(x, projections, VersionGuard(x, "lora") if is_guarded else None)


def _output_dtype(sources: Sequence[Source], x: Tensor) -> torch.dtype | None:
    """Name the stock result's dtype, or None for autocast's, where x does not have that one."""
    keeps = {source.reader.KEEPS_DTYPE for source in sources}
    if keeps == {False}:
        return None
    if keeps != {True} or x.dtype is not torch.float32:  # Sums and products of two dtypes would be in a third.
        raise Unsupported("its projections differ in the dtype of their results")
    return x.dtype


def read_projection(source: Source, cast: Cast) -> Projection:
    """Take the tensors as they are now: FSDP puts new ones in place for each call of the decoder layer."""
    weight, bias = source.reader.read(source.base, cast)
    if source.lora is None:
        return Projection(weight, bias)
    a, b, layer, name, p = source.lora
    factors = cast(stored(a, "weight"), a), cast(stored(b, "weight"), b), peft.scale(layer, name)
    return Projection(weight, bias, Lora(*factors, draw_for(factors[0], p) if p else None))
