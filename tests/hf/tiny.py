"""Tiny models and batches, and the comparison of a patched model with its stock twin."""

import contextlib
import math
import zlib

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.hf.head.outputs import SkippedLogits

# A prime, so that no number of ranks divides it, and no other size in a model equals it.
VOCAB = 211
BATCH, LENGTH = 2, 12


def config(family="llama", **changes):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "tie_word_embeddings": False,
        "use_cache": False,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(family, **{**sizes, **changes})


def fill(model, whole=lambda parameter: contextlib.nullcontext()):
    """Give every weight values that depend on its name alone. None is left at zero, as LoRA's B would be."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            with whole(parameter), torch.no_grad():
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                centre = 1.0 if "norm" in name and name.endswith("weight") else 0.0
                parameter.copy_(torch.normal(centre, 0.2, parameter.shape, generator=generator))
    return model


def model(family="llama", **changes):
    return fill(transformers.AutoModelForCausalLM.from_config(config(family, **changes))).train()


def twins(family="llama", **changes):
    """A stock model, a patched one with the same weights, and the report."""
    stock, patched = model(family, **changes), model(family, **changes)
    return stock, patched, logitless.patch(patched)


def batch(seed=0, rows=BATCH, length=LENGTH, device="cpu"):
    ids = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids[:, 6:8] = torch.tensor([5, 200])  # The trainable tokens.
    labels = ids.clone()
    for row in range(rows):
        labels[row, : 2 + (seed + row) % 4] = -100
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def step(model, inputs):
    """The output of one training step, and every gradient that it leaves."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    output.loss.backward()
    return output, {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def largest_error(got, want):
    """The largest relative error of any tensor, and its name. A tensor near zero is judged beside the largest."""
    assert got.keys() == want.keys(), f"only one side has {sorted(got.keys() ^ want.keys())}"
    norms = {name: each.float().norm().item() for name, each in want.items()}
    floor = 1e-3 * max(norms.values())
    assert floor > 0, "the reference is all zeros"
    distances = {name: (got[name] - each).float().norm().nan_to_num(math.inf).item() for name, each in want.items()}
    return max((distances[name] / max(norms[name], floor), name) for name in want)


def is_fused(output):
    return isinstance(output.logits, SkippedLogits)


def assert_same_step(stock, patched, inputs=None, *, stock_inputs=None, fused=True, tolerance=2e-5):
    """One step gives the same loss and gradients on both, and on the patched model it is `fused` or not."""
    inputs = inputs or batch()
    want, want_gradients = step(stock, stock_inputs or inputs)
    got, got_gradients = step(patched, inputs)
    assert is_fused(got) == fused
    assert torch.is_tensor(want.logits)
    torch.testing.assert_close(got.loss, want.loss, rtol=tolerance / 10, atol=0)
    error, name = largest_error(got_gradients, want_gradients)
    assert error < tolerance, f"the gradient of {name} is off by {error:.1e}"
    return got, got_gradients


class LargestTensor(TorchDispatchMode):
    """Records the most elements in any tensor that an operation returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else (result,):
            if torch.is_tensor(each):
                self.elements = max(self.elements, each.numel())
        return result
