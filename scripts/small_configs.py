"""Shrink any transformers config to a model that trains in a moment, going by the names of its fields."""

import re
from collections.abc import Iterator
from typing import Any

import transformers

VOCAB = 307
WIDTH = 64

# The first pattern that matches a whole name gives a positive integer field its new value.
SIZES = [
    (r".*vocab.*size.*|.*_vocab|vocab_size.*", VOCAB),
    (r"qk_(rope|nope)_head_dim|rotary_dim", 8),
    (r".*(head_dim|d_head|lora_rank|d_state|state_size|chunk_size|per_layer_input)|kv_channels", 16),
    (r"(num|n)_(\w+_)?(key_value_|kv_)?heads?|\w*attention_heads|\w+_num_(\w+_)?heads|index_n_heads", 4),
    (r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts", 2),
    (r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num", 4),
    (r"sliding_window", 8),
    (r"n_groups?|topk_group", 1),
    (r"num_kv_shared_layers", 0),
    (r".*(hidden_size|intermediate_size|embed(ding)?_(dim|size)|ffn_dim).*|(n|d)_(embd|model|inner)", WIDTH),
    (r"dff|emb_dim|lru_width|word_embed_proj_dim|mamba_d_ssm|projection_dim", WIDTH),
]
DEPTH = re.compile(r"num_(hidden_)?layers|n_layers?|(en|de)coder_layers|depth")
# At their defaults these do next to nothing, and a patch that dropped them would pass.
LOGIT_TRANSFORMS = {r".*logits?_soft_?cap(ping)?": 2.5, r"logits?_scal(e|ing)|(lm_head|output)_multiplier": 0.6}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
# Fields that have no usable default, or that must agree with others.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA,
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "deepseek_v2": _MOE,
    "deepseek_v3": {"first_k_dense_replace": 1},
    "dots1": _MOE,
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 4.0}},
    "falcon_h1": {"mamba_n_heads": 4},
    "granitemoehybrid": _MAMBA,
    "lfm2_moe": {"num_dense_layers": 1, "layer_types": ["full_attention", "conv"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCAB - 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCAB - 2},
    # Reformer seeds its dropout afresh on each call, so with dropout two stock steps differ too.
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"],
        "local_attn_chunk_length": 8,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def candidates(model_type: str) -> Iterator[Any]:
    """Yield ways to make a small config, from the smallest. Each is a function, since making one may raise."""
    cls = transformers.CONFIG_MAPPING[model_type]
    for depth, trim_lists in ((2, True), (4, False), (None, False)):
        yield lambda depth=depth, trim_lists=trim_lists: cls(**_shrunk(cls(), depth, trim_lists))


def _shrunk(config: Any, depth: int | None, trim_lists: bool) -> dict[str, Any]:
    fields = config.to_dict()
    layers = next((value for name, value in fields.items() if DEPTH.fullmatch(name) and type(value) is int), None)
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig):
            changes[name] = _shrunk(part, depth, trim_lists)
            changes[name] |= {"model_type": part.model_type} if part.model_type else {}
        elif depth and trim_lists and isinstance(value, list) and len(value) == layers:
            changes[name] = [value[0], value[-1]]  # The last layer is often of the rarer kind.
        elif (new := _value(name, value, depth)) is not None:
            changes[name] = new
    if "qk_rope_head_dim" in fields:
        changes.pop("head_dim", None)  # Derived from the others.
    return changes | _rotary(fields) | SPECIAL.get(config.model_type, {})


def _value(name: str, value: Any, depth: int | None) -> Any:
    for pattern, new in LOGIT_TRANSFORMS.items():
        if re.fullmatch(pattern, name) and not name.startswith("attn"):
            return new
    if name in ("is_decoder", "output_router_logits"):
        return True
    if value is None:
        return {"head_dim": 16, "num_key_value_heads": 4}.get(name)
    if type(value) is not int or value <= 0:
        return None
    if DEPTH.fullmatch(name):
        return depth
    if name.endswith(("token_id", "token_index")):
        return (0 if "pad" in name else VOCAB - 1) if value >= VOCAB else None
    return next((new for pattern, new in SIZES if re.fullmatch(pattern, name)), None)


def _rotary(fields: dict[str, Any]) -> dict[str, Any]:
    """Multimodal rotary embeddings split half of a head among time, height and width."""
    rotary = fields.get("rope_parameters")
    if not (isinstance(rotary, dict) and "rope_theta" in rotary and re.search("vl|4v|ocr|omni", fields["model_type"])):
        return {}
    half = int(8 * rotary.get("partial_rotary_factor", 1))
    side = half * 3 // 8
    sections = [side, side, half - 2 * side] if "ernie" in fields["model_type"] else [half - 2 * side, side, side]
    return {"rope_parameters": {**rotary, "mrope_section": sections}}
