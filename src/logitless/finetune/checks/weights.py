"""Hold a checkpoint's tensors against the model that is to load them, and a tokenizer against the model's own."""

from collections.abc import Collection
from typing import Any

from transformers import AutoTokenizer

from logitless.compat.loading import may_be_missing, weights_filled_by
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, counted
from logitless.finetune.findings import Findings, Place
from logitless.finetune.model.load import describe_missing
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.model.weights import stored_tensors, tensor_files
from logitless.finetune.parallel.engines import deepspeed_settings
from logitless.finetune.run.arguments import TASK_DEFAULTS

# bf16 has 8 significant bits, and an update below half of a weight's spacing is lost.
BF16_STEPS = 2**9
TRAINERS_RATE = 5e-5


def check_weights(model: Any, source: Pretrained, place: Place, findings: Findings) -> list[str]:
    """Report weights that would not load, and return the names of the checkpoint's tensors that are not loaded.

    `model` has no weights and no adapter.
    """
    names = tensor_files(source)
    if not names or stored_quantization(model.config):
        return []  # A quantiser changes the modules, and with them the names.
    filled, weights = weights_filled_by(names, model), model.state_dict(keep_vars=True)
    unused = [name for name, keys in filled.items() if not keys]
    loaded = {id(weights[key]) for keys in filled.values() for key in keys}  # A tied weight has several keys.
    fix = "Check that the folder's config.json and weights belong together, and that the names have no extra prefix."
    unloaded = (key for key, weight in model.named_parameters() if id(weight) not in loaded)
    if missing := [key for key in unloaded if not may_be_missing(key, model)]:
        findings.error("weights-not-loaded", place, describe_missing(missing, unused), fix)
    # Only the headers are read, but from the hub every shard would be downloaded for them.
    for name, tensor in stored_tensors(source).items() if source.is_local else ():
        if filled.get(name) == [name] and (wanted := weights[name].shape).numel() != tensor.numel():
            message = f"{name} has the shape {list(tensor.shape)}, but the model's config gives {list(wanted)}."
            findings.error("weights-not-loaded", place, message, fix, token="shape")
    return unused


def check_eva(config: Config, findings: Findings) -> None:
    """peft leaves that initialisation to a later call, with data."""
    if not config.adapter and str((config.lora or {}).get("init_lora_weights")).lower() == "eva":
        message = "init_lora_weights 'eva' needs a pass over the data that `train` does not make, and is plain LoRA."
        findings.warn("eva-not-run", config.place, message, "Remove it, or name an adapter that EVA has made as model.")


def check_rounding(config: Config, training: dict[str, Any], findings: Findings) -> None:
    """DeepSpeed keeps fp32 copies to update, and peft keeps an adapter in fp32."""
    if config.dtype == "bfloat16" and config.lora is None and not deepspeed_settings(config):
        rate = (TASK_DEFAULTS.get(config.task, {}) | training).get("learning_rate", TRAINERS_RATE)
        findings.warn(
            "updates-rounded-away",
            config.place,
            f"in bfloat16, Adam's steps at a learning_rate of {rate:g} cannot change a weight that is larger than "
            f"{rate * BF16_STEPS:.2g}. A usual weight is about 0.02, and a norm's is 1.",
            "Remove `dtype`, which keeps the weights that train in fp32, or use `lora` or DeepSpeed.",
        )


def check_same_tokens(
    tokenizer: Any, used: Collection[int], rows: int, source: Pretrained, place: Place, findings: Findings
) -> None:
    """Warn if the `used` ids of another tokenizer stand for other text than in the model's, which has `rows` rows."""
    try:
        own = source.load(AutoTokenizer)
        # An instruction-tuned model's tokenizer may give new names to reserved tokens.
        ordinary = {index: token for token, index in own.get_vocab().items() if index not in own.added_tokens_decoder}
    except (InputError, TypeError):
        ordinary = {}
    message = None
    compared = sorted(ordinary.keys() & used)
    if other := [index for index in compared if tokenizer.convert_ids_to_tokens(index) != ordinary[index]]:
        first = other[0]
        message = (
            f"the tokenizer is not the model's: {counted(len(other), 'id')} in the data stand for other tokens. "
            f"Id {first} is {tokenizer.convert_ids_to_tokens(first)!r}, and to the model {ordinary[first]!r}."
        )
    elif len(ordinary) < 256 and 2 * len(tokenizer) < rows:  # The model came without a tokenizer.
        message = (
            f"the tokenizer has {len(tokenizer):,} tokens and the model {rows:,}, so the ids may mean other tokens."
        )
    if message:
        fix = "Remove `tokenizer`. To give the model only a chat template, set `chat_template`."
        findings.warn("foreign-tokenizer", place, message, fix)
