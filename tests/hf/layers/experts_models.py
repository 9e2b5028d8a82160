"""Tiny mixtures of experts, with and without LoRA on the experts."""

import peft
import pytest
import transformers

import logitless
from tests.hf import tiny
from tests.ops.setups import DEVICE

_ROUTED = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_FULL = {"layer_types": ["full_attention"]}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "qwen3_5_moe_text": {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 8, **_FULL},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {**_ROUTED, **_LATENT, "num_key_value_heads": 4},
    "glm4_moe": _ROUTED,
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.5, **_FULL},
}
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
needs_stacked_experts = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="each expert is a module of its own"
)


def model(family="qwen3_moe", **changes):
    options = {"num_hidden_layers": 1, "num_experts_per_tok": 2, **FAMILIES.get(family, {}), **changes}
    return tiny.model(family, **options).to(DEVICE)


def with_lora(base, targets=TARGETS, **options):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=targets, **options)
    return tiny.fill(peft.get_peft_model(base, config))


def twins(family="qwen3_moe", prepare=lambda each: each, **changes):
    stock, patched = (prepare(model(family, **changes)) for _ in range(2))
    return stock, patched, logitless.patch(patched, layers=["experts"])


def experts_of(model):
    return next(each for each in model.modules() if type(each).__name__.endswith("Experts"))


def assert_same_step(stock, patched, **options):
    return tiny.assert_same_step(stock, patched, tiny.batch(device=DEVICE), **options)


def assert_fused_step(stock, patched, report, **options):
    before = report.layer_calls.get("experts", 0)
    results = assert_same_step(stock, patched, **options)
    assert report.layer_calls.get("experts", 0) > before and not report.layer_fallbacks, report
    return results
