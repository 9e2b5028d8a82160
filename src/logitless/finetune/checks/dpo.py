"""Hold `task: dpo` against the model that it is to train."""

from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.model.new_tokens import NewRows


def check_dpo(config: Config, model: Any, new_rows: NewRows) -> None:
    """`model` has no weights. It has its adapter, which `new_rows` have not joined yet."""
    if config.task != "dpo":
        return
    has_routers = hasattr(model.config.get_text_config(), "output_router_logits")
    if (weight := config.dpo.router_aux_loss_coef) and not has_routers:
        raise InputError(f"{config.file}: dpo: router_aux_loss_coef is {weight}, but the model has no routers.")
    is_adapted = any(isinstance(each, BaseTunerLayer) for each in model.get_output_embeddings().modules())
    if not config.patch and (is_adapted or (config.lora is not None and new_rows != NewRows())):
        raise InputError(
            f"{config.file}: with `patch: false` DPO runs TRL's own head, which ignores LoRA on the head and an "
            "adapter's new tokens. Remove `patch: false`."
        )
