"""Hold `quantize` against the checkpoint, the engine and the model's modules."""

import importlib.util
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from logitless.finetune.checks.packages import warn_of_missing
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.parallel.engines import deepspeed_settings
from logitless.hf.layers.experts.loading import stacked_weights

MOST_LEFT = 0.25
"""The share of the weights between the two tables that may stay unquantised without a warning."""


def check_sharding(config: Config, stored: str | None = None) -> None:
    """`stored` is how the checkpoint is quantised already, if an engine cannot shard that."""
    deepspeed = deepspeed_settings(config)
    is_zero3 = deepspeed is not None and deepspeed["zero_optimization"]["stage"] == 3
    if (config.quantize or stored) and (is_zero3 or config.engine == "fsdp" or config.training.get("fsdp")):
        what = f"a model that is stored as {stored}" if stored else f"quantize {config.quantize!r}"
        raise InputError(
            f"{config.file}: {what} keeps the whole base on each GPU, and "
            f"{'ZeRO-3' if is_zero3 else 'FSDP'} would shard it. Remove one of them; torchrun alone uses every GPU."
        )


def check_initialisation(config: Config) -> None:
    """These rewrite the base's weights, which they need in floating point."""
    way = str((config.lora or {}).get("init_lora_weights")).lower()
    if way.startswith(("pissa", "corda", "loftq")):
        raise InputError(f"{config.file}: lora: init_lora_weights {way!r} cannot be combined with 4-bit weights.")


def check_quantization(config: Config, model: Any, findings: Findings) -> None:
    """`model` has no weights and no adapter."""
    stored = stored_quantization(model.config)
    if stored and config.quantize not in (None, stored):
        raise InputError(f"{config.file}: quantize is {config.quantize!r}, but the model is stored as {stored}.")
    if stored in ("nf4", "fp4", "int8") and config.lora is None:
        raise InputError(f"{config.file}: the model is stored as {stored}, in which weights cannot train. Add `lora`.")
    if stored in ("nf4", "fp4") and model.config.quantization_config.get("bnb_4bit_quant_storage", "uint8") == "uint8":
        check_sharding(config, stored)
    if config.quantize or stored in ("nf4", "fp4"):
        check_initialisation(config)
    if config.quantize is None:
        return
    if importlib.util.find_spec("bitsandbytes") is None:
        warn_of_missing(f"quantize {config.quantize!r} needs bitsandbytes.", config, findings)
    left, total = sizes_left(model)
    if sum(left.values()) > MOST_LEFT * total:
        message = (
            f"{sum(left.values()):,} of the decoder's {total:,} weights are not quantised, and "
            f"stay as they are, such as {max(left, key=left.__getitem__)}."
        )
        findings.warn("not-quantized", config.place, message, "Allow 2 bytes for each of those, or 4 without bf16.")


def sizes_left(model: Any) -> tuple[dict[str, int], int]:
    """Return the sizes of the weights that are not quantised, and of all weights, both without the tables."""
    tables = {id(each.weight) for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each}
    linear = {id(module.weight) for module in model.modules() if isinstance(module, (nn.Linear, Conv1D))}
    if not stored_quantization(model.config):  # A 4-bit checkpoint's experts stay as it has them.
        linear |= {id(getattr(module, name)) for module, name in stacked_weights(model).values()}
    weights = {name: weight for name, weight in model.named_parameters() if id(weight) not in tables}
    left = {name: weight.numel() for name, weight in weights.items() if id(weight) not in linear}
    return left, sum(weight.numel() for weight in weights.values())
