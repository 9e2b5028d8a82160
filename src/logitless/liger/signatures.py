"""The order and the defaults of the switches of each `apply_liger_kernel_to_<type>`, which vary with the type."""

import inspect

from logitless.integrations.switches import SWITCHES

_LOSSES = "cross_entropy fused_linear_cross_entropy"
_USUAL = f"rope {_LOSSES} rms_norm swiglu model"
_ORDERS = {
    f"rope {_LOSSES} rms_norm geglu model": "gemma gemma2 gemma3_text gemma4_text",
    f"rope {_LOSSES} layer_norm rms_norm geglu model": "gemma3 gemma4 paligemma",
    f"rope {_LOSSES} layer_norm rms_norm swiglu model": "mllama muse_glimmer",
    f"rope {_LOSSES} rms_norm layer_norm swiglu model": "qwen2_vl",
    f"rope {_LOSSES} rms_norm swiglu model layer_norm": "llama4",
    f"{_LOSSES} rms_norm layer_norm model": "internvl smolvlm",
    f"{_LOSSES} model": "llava",
    f"relu_squared {_LOSSES} model": "nemotron",
    "rope rms_norm swiglu model": "pixtral",
}
# The types for which a switch has the opposite of its usual default.
_FLIPPED = {
    "rope": "gemma4 gemma4_text glm4 glm4v glm4v_moe qwen3_next deepseek_v2 deepseek_v3 deepseek_v4",
    "swiglu": "gpt_oss qwen3_vl deepseek_v4",
    "layer_norm": "gemma4",
    "cross_entropy": "granite",
    "fused_linear_cross_entropy": "granite",
}
# Liger sends a text model to its family's function, except where it has one of its own.
_OWN_TEXT = ("gemma3_text", "gemma4_text")


def signature(model_type: str) -> inspect.Signature:
    """Liger's parameters for the type, and then any other switch as a keyword."""
    family = model_type if model_type in _OWN_TEXT else model_type.removesuffix("_model").removesuffix("_text")
    order = next((order for order, types in _ORDERS.items() if family in types.split()), _USUAL).split()
    defaults: dict[str, bool | None] = {"model": None}
    for name, usual in SWITCHES.items():
        on = usual or (name in order and name != "cross_entropy")
        defaults[name] = on != (family in _FLIPPED.get(name, "").split())
    kinds = dict.fromkeys(order, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return inspect.Signature(
        [
            inspect.Parameter(name, kinds.get(name, inspect.Parameter.KEYWORD_ONLY), default=defaults[name])
            for name in dict.fromkeys([*order, *SWITCHES])
        ]
    )
