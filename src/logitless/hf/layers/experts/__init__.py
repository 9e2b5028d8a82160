"""A mixture's experts that are stored as stacked weights, and PEFT's LoRA on those. The router stays the model's.

`probe.py` learns their formula, `stacks.py` reads their weights, `layer.py` runs them, and `lora.py` runs PEFT's
wrappers around them. `four_bit.py` stores them in 4 bits, and `loading.py` loads them so.
"""

from typing import Any

from torch import nn

from logitless.hf import peft, probing
from logitless.hf.layers.experts import layer, lora, probe, stacks
from logitless.hf.layers.swap import Swap
from logitless.hf.snapshot import Snapshot

KINDS = ("experts",)


def is_candidate(module: nn.Module) -> bool:
    return bool(stacks.names_of(peft.parameter_wrappers(module)[1]))


def recognise(module: nn.Module, snapshot: Snapshot) -> str:
    wrappers, base = peft.parameter_wrappers(module)
    if wrappers:
        lora.probe_wrappers(module, snapshot)
    else:
        probing.probed(lambda: probe.fit(base), snapshot, [base], ignored=stacks.STATE)
    return "experts"


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (lora.run if peft.is_lora(module) else layer.run)(swap, module, args, kwargs)
