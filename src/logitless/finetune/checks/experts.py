"""Hold `lora` against a model's stacked experts, and name the kernels that its recurrent layers lack."""

from typing import Any

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.hf.layers.experts.loading import stacked_weights
from logitless.hf.layers.recurrent import slow_layers
from logitless.hf.peft import parameter_wrappers

_MLP_NAMES = {"all-linear", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


def check_experts(config: Config, model: Any, findings: Findings) -> None:
    """`model` has its adapter, and no weights."""
    if config.lora is None:
        return
    wrapped = {name: parameter_wrappers(module)[0] for name, module in model.named_modules()}
    reached = [f".{name}.{each.parameter_name}" for name, wrappers in wrapped.items() for each in wrappers]
    stacked = stacked_weights(model)
    names = sorted({".".join(path.replace(".base_layer", "").split(".")[-2:]) for path in stacked})
    for target in config.lora.get("target_parameters") or ():
        if not any(each.endswith(f".{target}") for each in reached):
            known = f" The experts' weights are {' and '.join(names)}." if names else ""
            raise InputError(f"{config.file}: lora: target_parameters has {target!r}, which matches nothing.{known}")
    if config.quantize and (trained := [path for path, place in stacked.items() if getattr(*place).requires_grad]):
        raise InputError(f"{config.file}: lora: modules_to_save has {trained[0]}, which `quantize` freezes in 4 bits.")
    targets = config.lora.get("target_modules") or ()
    asked = _MLP_NAMES.intersection([targets] if isinstance(targets, str) else targets)
    if stacked and asked and not any(each.endswith(tuple(names)) for each in reached):
        message = f"lora: {min(asked)!r} does not reach the experts, so they will not train."
        remedy = f"Add `target_parameters: [{', '.join(names)}]`."
        findings.warn("experts-not-trained", config.place, message, remedy)


def check_recurrent_layers(config: Config, model: Any, findings: Findings) -> None:
    if (found := next(slow_layers(model), None)) is not None:
        message = f"its {type(found[1]).__name__} layers would run transformers' slow fallback."
        findings.warn("slow-fallback", config.place, message, f"On a GPU, `pip install {found[2]}`.")
