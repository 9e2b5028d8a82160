"""The decoder's linear layers that no other swapped layer covers. They are swapped for FP8, or to join q, k and v.

In 16 bits torch's own layer is faster on the host. On the GPU it is as fast, but for adding up the input gradients of
q, k and v. So those are joined only for graphs, whose replays cost the host nothing.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from logitless.compat.modules import children
from logitless.hf import binding
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_own_forward
from logitless.hf.layers import fp8, projections, qkv
from logitless.hf.layers.swap import SWAP, Swap, forward, only_input
from logitless.hf.report import Report
from logitless.hf.snapshot import Snapshot
from logitless.ops.checks import FP8_ALL
from logitless.ops.layers.linear import linear

KIND = "linear"


def swap_linears(model: Any, report: Report) -> int:
    """Swap those that may gain, after all other kinds, and return their number."""
    candidates = _for_fp8(model) if report.precision == FP8_ALL else _to_join(model) if report.graphs else ()
    found = set(filter(_has_own_forward, candidates))
    for module in found:
        vars(module)[SWAP] = Swap(module, KIND, run, report)
        binding.bind(module, forward)
    return len(found)


def _to_join(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if SWAP in vars(module) and vars(module)[SWAP].kind == "rope":
            found = [each for name, each in children(module).items() if name in qkv.NAMES and type(each) is nn.Linear]
            if len(found) == len(qkv.NAMES):
                yield from found


def _for_fp8(model: Any) -> Iterator[nn.Module]:
    head = model.get_output_embeddings()
    skipped = set(head.modules() if isinstance(head, nn.Module) else ())
    for name, module in model.get_decoder().named_modules():
        if module in skipped:
            continue
        _note_norms(module)
        if hasattr(module, "base_layer") or (SWAP in vars(module) and vars(module)[SWAP].kind != "rope"):
            skipped.update(module.modules())
        elif isinstance(module, nn.Linear) and _may_gain(name, module):
            yield module


def _note_norms(layer: nn.Module) -> None:
    swaps = [vars(each)[SWAP] for each in layer.children() if SWAP in vars(each)]
    if any(each.kind == "rope" for each in swaps):
        fp8.DECODER_NORMS.update(each for each in swaps if each.kind == "rms_norm")


def _may_gain(name: str, module: nn.Linear) -> bool:
    """k and v are narrow, but are joined with q."""
    is_wide = module.out_features >= fp8.LEAST.width or name.rpartition(".")[2] in qkv.NAMES
    return is_wide and module.in_features >= fp8.LEAST.width


def _has_own_forward(module: nn.Module) -> bool:
    try:
        require_own_forward(module, "the layer", Trust.ENGINES, Snapshot(), outer=True)
    except Unsupported:
        return False
    return True


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = only_input(args, kwargs)
    if (y := qkv.project(swap, module, x)) is not None:
        return y
    swap.count()
    if (joined := projections.join(swap, module, x, (), _find_sources)) is None:
        return binding.call_inner(module, x)
    y = linear(joined.x, joined.projections[0], joined.guard)
    return y if joined.dtype is None else y.to(joined.dtype)


def _find_sources(module: Any, snapshot: Snapshot, x: Tensor, **_: Any) -> list[projections.Source]:
    return [projections.find_source(module, x, snapshot)]
