"""The rotations that are not Llama's."""

import pytest
import torch
import transformers
from torch import nn

import logitless
from logitless.hf.layers.kinds import swap_layers
from tests.hf import tiny
from tests.hf.layers import experts_models as models
from tests.ops.layers.cases import eager_rope, normal
from tests.ops.setups import DEVICE

FAMILIES = {
    "gpt_oss": {},
    "deepseek_v3": {},
    "glm4": {},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 16},
    "gemma4_text": {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(route, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    stock, patched = (models.model(family, **FAMILIES[family]) for _ in range(2))
    report = logitless.patch(patched, layers=["rope"])
    models.assert_same_step(stock, patched)
    assert report.layer_calls["rope"] and not report.layer_fallbacks, report


def by_sections(q, k, cos, sin, mrope_section):
    axes = torch.arange(6).repeat_interleave(torch.tensor(mrope_section * 2)) % 3
    picked = (sum(each[axis] * (axes == axis).to(each) for axis in range(3)) for each in (cos, sin))
    return eager_rope(q, k, *picked)


class Attention(nn.Module):
    def forward(self, *tensors):
        return by_sections(*tensors, [1, 3, 2])


def test_tables_with_axes_for_time_height_and_width(route):
    holder, report = nn.Sequential(Attention()), logitless.Report("")
    holder.get_output_embeddings = lambda: None
    swap_layers(holder, frozenset(["rope"]), report)
    q, k = (normal(2, heads, 5, 12, seed=heads).to(DEVICE).requires_grad_() for heads in (4, 2))
    tables = normal(2, 3, 2, 5, 12).to(DEVICE)
    got, want = (torch.cat(each(q, k, *tables), 1) for each in (holder[0], Attention()))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), [q, k]) for each in (got, want)))
    assert report.layer_calls == {"rope": 1}
