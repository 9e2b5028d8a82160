"""The one list of the kinds of layer, and the walk that swaps those it recognises and names the rest in the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from logitless.compat.modules import children, has_weights, without_fsdp
from logitless.hf import binding, peft
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_own_forward
from logitless.hf.layers import experts, gated_norm, linear, lora, mlp, rms_norm, rope, swap
from logitless.hf.layers.recurrent import slow_layers
from logitless.hf.layers.swap import SWAP, Swap
from logitless.hf.report import Report
from logitless.hf.snapshot import Snapshot


class Family(Protocol):
    """A source file that recognises and runs some kinds of layer."""

    @property
    def KINDS(self) -> tuple[str, ...]: ...

    def is_candidate(self, module: Any) -> bool:
        """Tell from its structure alone whether the module might be of one of these kinds."""

    def recognise(self, module: Any, snapshot: Snapshot) -> str:
        """Probe the module and return its kind, or raise `Unsupported`."""

    def run(self, swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """See `swap.Run`."""


FAMILIES: list[Family] = [gated_norm, rms_norm, rope, mlp, experts, lora]
KINDS = tuple(dict.fromkeys(kind for family in FAMILIES for kind in family.KINDS))


def swap_layers(model: Any, kinds: frozenset[str], report: Report) -> None:
    """Leave exactly the recognised layers of these kinds swapped, whichever were before."""
    restore_layers(model)
    fused, stock = Counter[str](), defaultdict[str, list[str]](list)
    for name, module, family in list(_candidates(model)) if kinds else ():
        try:
            kind = _recognise(module, family, kinds)
        except Unsupported as error:
            stock[f"{type(module).__name__}: {error}"].append(name)
            continue
        assert family is not None
        vars(module)[SWAP] = Swap(module, kind, family.run, report)
        binding.bind(module, swap.forward)
        fused[kind] += not peft.parameter_wrappers(module)[0]  # The experts inside are counted.
    for name, module, packages in slow_layers(model):
        stock[f"{type(module).__name__}: it runs transformers' slow fallback (pip install {packages})"].append(name)
    fused[linear.KIND] = linear.swap_linears(model, report)
    report.fused_layers, report.stock_layer_names = dict(+fused), dict(stock)
    report.stock_layers = {reason: len(names) for reason, names in stock.items()}
    counts = ", ".join(f"{fused[kind]} {kind}{_remark(model, kind)}" for kind in (*KINDS, linear.KIND) if fused[kind])
    report.layers = f"fused: {counts}" if counts else f"stock: {'none was recognised' if kinds else 'layers=False'}"


def _remark(model: nn.Module, kind: str) -> str:
    """Say how many experts an adapter reaches, since `target_modules` can miss them all without a word."""
    if kind != "experts" or not peft.adapters_of(model):
        return ""
    wrapped = {base for wrappers, base in map(peft.parameter_wrappers, model.modules()) if wrappers}
    return f" ({sum(SWAP in vars(each) for each in wrapped) or 'none'} with LoRA)"


def restore_layers(model: nn.Module) -> None:
    for module in model.modules():
        if (found := vars(module).get(SWAP)) is not None:
            binding.unbind(module)
            report = found.report
            report.layers, report.fused_layers, report.stock_layers = "stock: unpatched", {}, {}


def keeping_swaps(set_use_kernels: Callable[..., Any]) -> Callable[..., Any]:
    """With `kernels` installed, a loaded model resets its norms' forwards at each `train()` and `eval()`."""

    def wrapper(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = set_use_kernels(model, *args, **kwargs)
        for module in model.modules():
            if SWAP in vars(module):
                binding.bind(module, swap.forward)  # This leaves a kernel from the Hub in place.
        return result

    return wrapper


def _candidates(model: Any) -> Iterator[tuple[str, nn.Module, Family | None]]:
    """Yield each layer that is worth a word in the report, with no family where there is no kernel for it."""
    head = model.get_output_embeddings()
    skipped = {model, *(head.modules() if isinstance(head, nn.Module) else ())}  # The head has its own handlers.
    for name, module in model.named_modules():
        # A wrapper that passes attributes through is not the layer inside it.
        if module in skipped or isinstance(module, torch.jit.ScriptModule) or without_fsdp(module) is not module:
            continue
        if peft.is_lora(module):
            skipped.update(peft.parameter_wrappers(module)[0] if experts.is_candidate(module) else ())
            skipped.update(set(module.modules()) - set(children(module)["base_layer"].modules()))
        family = next((family for family in FAMILIES if family.is_candidate(module)), None)
        if family is not None or _is_experts(module):
            yield name, module, family


def _is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts") and has_weights(module)


def _recognise(module: nn.Module, family: Family | None, kinds: frozenset[str]) -> str:
    if family is None:
        raise Unsupported("its weights are not stacked as gate_up_proj and down_proj")
    kind, snapshot = family.KINDS[0], Snapshot()
    if not kinds.isdisjoint(family.KINDS):
        require_own_forward(module, "the layer", Trust.ENGINES, snapshot, outer=True)
        kind = family.recognise(module, snapshot)
    if kind not in kinds:
        raise Unsupported("its kind was not chosen", f"add {' and '.join(map(repr, family.KINDS))} to `layers`")
    return kind
