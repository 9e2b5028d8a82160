"""Twins of which one has a budget, and ways to see what a step computed."""

import weakref

from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import DEVICE


def twins(change=lambda model: model, family="llama", memory="auto", **changes):
    models = (tiny.model(family, **{"num_hidden_layers": 3, **changes}) for _ in range(2))
    stock, patched = (tiny.fill(change(each)).to(DEVICE).train() for each in models)
    return stock, patched, logitless.patch(patched, memory=memory)


class AttentionCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "attention" in str(op) and "backward" not in str(op):
            self.outputs.append(weakref.ref(result[0]))
        return result


def dense():
    return tiny.batch(device=DEVICE)


def count_passes(model):
    """Return a live list of how often each decoder layer has computed its attention."""
    layers = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    passes = [0] * len(layers)
    for index, layer in enumerate(layers):
        layer.input_layernorm.register_forward_pre_hook(lambda *_, at=index: passes.__setitem__(at, passes[at] + 1))
    return passes
