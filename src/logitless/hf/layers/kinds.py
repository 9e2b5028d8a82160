"""Going through a model's modules, to swap those that are recognised and to name the rest in the report."""

from collections import Counter
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from logitless.hf import binding
from logitless.hf import probing as trial
from logitless.hf.layers import lora, mlp
from logitless.hf.layers import rms_norm as norm
from logitless.hf.layers import rope as rotary
from logitless.hf.layers.swap import SWAP, Swap, outlast_hub_kernels
from logitless.hf.report import Report

_FAMILIES = {lora: {"lora"}, rotary: {"rope"}, norm: {"rms_norm"}, mlp: {"swiglu", "geglu"}}
KINDS = ("rms_norm", "rope", "swiglu", "geglu", "lora")


def chosen_kinds(layers: Any) -> frozenset[str]:
    if isinstance(layers, bool):
        return frozenset(KINDS if layers else ())
    if isinstance(layers, str | dict) or not isinstance(layers, Collection):
        raise TypeError(f"layers must be True, False or a list of kinds, not {layers!r}")
    for kind in layers:
        if kind not in KINDS:
            raise ValueError(f"unknown kind of layer {kind!r}: choose from {', '.join(KINDS)}")
    return frozenset(layers)


def swap_layers(model: Any, kinds: frozenset[str], report: Report) -> None:
    """Afterwards exactly the recognised layers of these kinds are swapped, whichever were before."""
    restore_layers(model)
    outlast_hub_kernels()
    found = list(_candidates(model, kinds))
    verdicts = trial.apart(lambda: [_verdict(module, family) for module, family in found])
    fused, stock = Counter[str](), Counter[str]()
    for (module, family), verdict in zip(found, verdicts, strict=True):
        if verdict in kinds:
            vars(module)[SWAP] = Swap(verdict, family.forward, report)
            binding.bind_as_method(module, family.forward)
            fused[verdict] += 1
        elif verdict not in KINDS:
            stock[f"{type(module).__name__}: {verdict}"] += 1
    report.fused_layers, report.stock_layers = dict(fused), dict(stock)
    counts = ", ".join(f"{fused[kind]} {kind}" for kind in KINDS if fused[kind])
    report.layers = f"fused: {counts}" if fused else f"stock: {'none was recognised' if kinds else 'layers=False'}"


def adapters_of(model: nn.Module) -> tuple[int, ...]:
    """Changes when PEFT adds layers to the model, which may be after the patch."""
    return tuple(map(id, model.__dict__.get("peft_config", {}).values()))


def report_of(model: nn.Module) -> Report | None:
    return next((vars(module)[SWAP].report for module in model.modules() if SWAP in vars(module)), None)


def restore_layers(model: nn.Module) -> None:
    for module in model.modules():
        if (swap := vars(module).pop(SWAP, None)) is not None:
            binding.unbind(module)
            swap.report.layers, swap.report.fused_layers, swap.report.stock_layers = "stock: unpatched", {}, {}


def _candidates(model: Any, kinds: frozenset[str]) -> Iterator[tuple[nn.Module, ModuleType]]:
    head = model.get_output_embeddings()
    # The head has its own handlers. A wrapper that passes attributes through is not the layer inside it.
    taken = set(head.modules()) if isinstance(head, nn.Module) else set()
    for module in model.modules():
        is_opaque = isinstance(module, torch.jit.ScriptModule) or "_fsdp_wrapped_module" in module._modules
        if kinds and module is not model and module not in taken and not is_opaque:
            family = next((family for family in _FAMILIES if family.is_candidate(module)), None)
            if family is not None and _FAMILIES[family] & kinds:
                yield module, family


def _verdict(module: nn.Module, family: ModuleType) -> str:
    """The layer's kind, or the reason why it stays stock."""
    if source := binding.foreign_forward(module, ("accelerate.hooks",), outer=True):
        return f"its forward was replaced by code from {source}"
    if family in (norm, mlp) and not trial.takes_one_input(module):
        return "its forward needs more than one input"
    return trial.attempt(lambda: family.recognise(module))
