import pytest
import torch
from torch import nn

from logitless.ops.layers.tiled_mlp import tiled_mlp


class Routed(nn.Module):
    """Returns flat scores beside its output, as some mixtures of experts do."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.router = nn.Linear(8, 32), nn.Linear(32, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).relu()), self.router(x.flatten(0, -2))


@pytest.mark.parametrize(("length", "tiles"), [(37, 3), (37, None), (2, 3)])
def test_both_outputs_and_each_gradient_are_the_whole_call_s_and_hooks_fire_once(length, tiles):
    torch.manual_seed(0)
    module, x = Routed().double(), torch.randn(2, length, 8, dtype=torch.float64, requires_grad=True)
    leaves, fired, results = [x, *module.parameters()], [], []
    for each in leaves:
        each.register_hook(lambda _: fired.append("hook"))
        each.register_post_accumulate_grad_hook(lambda _: fired.append("engine"))
    for y, scores in (module(x), tiled_mlp(module, x, tiles=tiles)):
        (y.sin().sum() + (scores.cumsum(0) ** 2).sum()).backward()
        results.append([y, scores, *(each.grad for each in leaves)])
        x.grad = None
        module.zero_grad()
    torch.testing.assert_close(*results)
    assert fired.count("hook") == fired.count("engine") == 2 * len(leaves)


def test_only_the_input_is_saved():
    module, x, saved = Routed(), torch.randn(2, 37, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        tiled_mlp(module, x, tiles=3)
    assert sum(saved) == x.numel()


def test_the_backward_pass_has_the_forward_s_dropout_masks():
    x = torch.ones(2, 37, 8, requires_grad=True)
    y = tiled_mlp(nn.Dropout(0.5), x, tiles=3)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"tiles must be .* got 0"):
        tiled_mlp(torch.sin, torch.ones(4, 2), tiles=0)
    with pytest.raises(ValueError, match=r"a row for each token, .* returned \[\]"):
        tiled_mlp(torch.sum, torch.ones(4, 2), tiles=2)
