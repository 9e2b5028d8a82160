"""The names under which transformers, peft and the engines save a model and a checkpoint."""

import re
from pathlib import PurePath

WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# A run writes these too, or they would change how its model loads.
COMPANIONS = (
    *("adapter_config.json", "config.json", "generation_config.json", "trainer_state.json", "curves.png"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
    *("vocab.json", "merges.txt", "tokenizer.model", "additional_chat_templates"),
)
REFERENCE_SCORES = "reference_scores.safetensors"
# What a checkpoint has beside its model: from Trainer, FSDP and DeepSpeed, and from a write that was cut short.
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model_fsdp)(_\d+)?(\.(pt|pth|bin))?"
    r"|global_step\d+|latest|zero_to_fp32\.py|README\.md|complete\.json(\.partial)?|\.tmp\w+"
    rf"|{re.escape(REFERENCE_SCORES)}"
)


def is_model_file(path: PurePath) -> bool:
    return bool(WEIGHTS.fullmatch(path.name)) or path.name in COMPANIONS


def is_checkpoint_file(name: str) -> bool:
    """Tell whether a Trainer writes this path within a checkpoint."""
    top = PurePath(name).parts[0]
    return is_model_file(PurePath(top)) or bool(TRAINING_STATE.fullmatch(top))
