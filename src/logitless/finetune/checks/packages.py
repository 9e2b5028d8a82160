"""Hold the task and the attention that a config names against what is installed."""

import copy
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief, suggestion
from logitless.finetune.findings import Findings

FIRST_TRL = "1.20"


def missing_for_task(config: Config) -> str | None:
    """Say what the task needs that this machine lacks."""
    if config.task == "dpo" and (not find_spec("trl") or Version(metadata.version("trl")) < Version(FIRST_TRL)):
        return f"task 'dpo' needs TRL {FIRST_TRL} or later."
    return None


def check_packages(config: Config, model: Any, findings: Findings) -> None:
    """`model` has no weights."""
    for message in filter(None, (missing_for_task(config), missing_for_attention(config, model))):
        warn_of_missing(message, config, findings)


def missing_for_attention(config: Config, model: Any) -> str | None:
    if (name := config.attn_implementation) is None:
        return None
    where = f"{config.file}: attn_implementation"
    if "/" in name:
        if not config.trust_remote_code:
            raise InputError(f"{where} {brief(name)} is code from the hub, which needs `trust_remote_code: true`.")
        return None
    known = sorted({"eager", *(each for each in ALL_ATTENTION_FUNCTIONS.valid_keys() if "paged" not in each)})
    if name not in known:
        raise InputError(f"{where} must be one of {known}, not {brief(name)}.{suggestion(name, known)}")
    try:
        with torch.device("meta"):
            options = {"attn_implementation": name, "trust_remote_code": config.trust_remote_code}
            AutoModelForCausalLM.from_config(copy.deepcopy(model.config), **options)
    except (ImportError, ValueError) as error:
        if "flash" in name:  # It depends on a package and on the device.
            return f"attn_implementation {name!r} cannot run here: {error}"
        raise InputError(f"{where}: {error}") from error
    return None


def warn_of_missing(message: str, config: Config, findings: Findings) -> None:
    """The machine that trains may have a package that this one lacks, so that is only a warning."""
    findings.warn("missing-package", config.place, message, "Install it where the run will train.", token=message)
