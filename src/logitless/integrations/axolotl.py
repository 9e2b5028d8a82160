"""Axolotl: `plugins: [logitless.integrations.axolotl.LogitlessPlugin]`, in place of its Liger plugin."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from logitless.compat import wrapping
from logitless.integrations.switches import check_options, check_switches, switch_on
from logitless.integrations.trainer import replace_liger


class LogitlessArgs(BaseModel):
    """The Liger plugin's keys, one for LoRA, and `patch`'s options. Axolotl drops a key that no plugin declares."""

    logitless: dict[str, Any] | None = None
    liger_lora: bool | None = None
    liger_rope: bool | None = None
    liger_rms_norm: bool | None = None
    liger_rms_norm_gated: bool | None = None
    liger_layer_norm: bool | None = None
    liger_swiglu: bool | None = None
    liger_glu_activation: bool | None = None
    liger_cross_entropy: bool | None = None
    liger_fused_linear_cross_entropy: bool | None = None
    liger_use_token_scaling: bool | None = None


class LogitlessPlugin(BasePlugin):
    """Fuses the layers that Liger's keys name, and the head and all other kinds of layer unless a key says not to."""

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(BasePlugin, "post_model_load"):
            raise wrapping.moved("axolotl", "its plugins have no post_model_load")

    def get_input_args(self) -> str:
        return f"{__name__}.LogitlessArgs"

    def register(self, cfg: Any) -> None:
        """Here the config is still as the user wrote it."""
        if others := [name for name in cfg.get("plugins") or () if name.endswith(".LigerPlugin")]:
            raise ValueError(f"LogitlessPlugin takes the place of {others[0]}: remove that from plugins")
        for key, value in cfg.items():
            if key.startswith("liger_") and key not in LogitlessArgs.model_fields and value is not None:
                raise ValueError(f"LogitlessPlugin does not support {key}: {value}")

    def pre_model_load(self, cfg: Any) -> None:
        _switches(cfg)  # A bad combination should not cost the loading of a model.
        replace_liger(**check_options(cfg.logitless))  # Axolotl's DPO and GRPO keys for Liger become Trainer's.

    def post_model_load(self, cfg: Any, model: Any) -> None:
        switch_on(model, _switches(cfg), token_scaling=bool(cfg.liger_use_token_scaling), options=cfg.logitless)


def _switches(cfg: Any) -> dict[str, bool]:
    if cfg.liger_swiglu is not None and cfg.liger_glu_activation is not None:
        raise ValueError("liger_swiglu is the old name of liger_glu_activation: set only one")
    head, glu = cfg.liger_fused_linear_cross_entropy, cfg.liger_glu_activation or cfg.liger_swiglu
    if glu and cfg.tiled_mlp:
        raise ValueError("liger_glu_activation and tiled_mlp both replace the MLP's forward: set only one")
    named = ("rope", "rms_norm", "rms_norm_gated", "layer_norm", "cross_entropy")
    switches = {name: cfg.get(f"liger_{name}") for name in named} | {"swiglu": glu, "geglu": glu}
    switches["lora"] = cfg.liger_lora is not False
    switches["fused_linear_cross_entropy"] = not cfg.liger_cross_entropy if head is None else head
    return check_switches(switches)
