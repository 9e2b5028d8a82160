import gc

import pytest
import torch
import torch.nn.functional as F

import logitless
from logitless.ops.layers.glu import gated
from logitless.ops.layers.saving import recomputing
from tests.ops.layers.cases import normal


def recomputed_projection(gate, up, weight, calls):
    def again():
        calls.append(1)
        return gated(gate, up, "silu")

    product = again()
    with recomputing(product, again):
        return F.linear(product, weight), torch.multiprocessing.reductions.StorageWeakRef(product.untyped_storage())


def test_a_recomputed_tensor_is_freed_and_gives_the_same_gradients(route):
    tensors, calls = [route.leaf(normal(*shape, seed=at)) for at, shape in enumerate([(2, 3, 8)] * 2 + [(5, 8)])], []
    output, storage = recomputed_projection(*tensors, calls)
    gc.collect()  # Triton's interpreter leaves cycles.
    assert storage.expired()
    got = torch.autograd.grad(output.square().sum(), tensors)
    want = torch.autograd.grad(F.linear(logitless.swiglu(*tensors[:2]), tensors[2]).square().sum(), tensors)
    assert len(calls) == 2 and all(map(torch.equal, got, want))


def test_recomputing_still_notices_a_weight_that_was_changed(route):
    tensors = [route.leaf(normal(*shape)) for shape in [(3, 8), (3, 8), (5, 8)]]
    output, _ = recomputed_projection(*tensors, [])
    with torch.no_grad():
        tensors[2].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_recomputing_leaves_other_hooks_in_charge(route):
    tensors, calls, seen = [route.leaf(normal(*shape)) for shape in [(3, 8), (3, 8), (5, 8)]], [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: seen.append(1) or saved.detach(), lambda saved: saved):
        output, _ = recomputed_projection(*tensors, calls)
    output.sum().backward()
    assert (len(calls), len(seen)) == (1, 4)
