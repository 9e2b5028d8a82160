"""Delta-net and Mamba layers: their gated norms, and the libraries that the rest of them wants."""

import importlib.util

import pytest
import torch
from torch import nn

import logitless
from logitless.hf.layers.kinds import swap_layers
from tests.hf.layers import experts_models as models

_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
FAMILIES = {
    "qwen3_next": (
        {**_DELTA, "layer_types": ["linear_attention"], "mlp_only_layers": [0]},
        "fla",
        "flash-linear-attention",
    ),
    "mamba2": (_MAMBA, "mamba_ssm", "mamba-ssm"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(route, family):
    changes, package, distribution = FAMILIES[family]
    stock, patched = (models.model(family, **changes) for _ in range(2))
    report = logitless.patch(patched, layers=["rms_norm"])
    models.assert_same_step(stock, patched, tolerance=1e-4)
    assert report.layer_calls == report.fused_layers == {"rms_norm": 4 if family == "qwen3_next" else 3}, report
    assert (f"slow fallback (pip install {distribution}" in str(report)) == (importlib.util.find_spec(package) is None)


class ClampedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x, gate):
        return nn.functional.rms_norm(x, [16], self.weight, 1e-6) * nn.functional.silu(gate.clamp(max=40))


def test_another_formula_stays_stock():
    holder, report = nn.Sequential(ClampedGate()), logitless.Report("")
    holder.get_output_embeddings = lambda: None
    swap_layers(holder, frozenset(["rms_norm"]), report)
    assert list(report.stock_layers) == ["ClampedGate: it is not an RMSNorm with a gate before it or after it"]
