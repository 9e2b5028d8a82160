"""Two hooks on a model's backbone, for what a trainer could otherwise get wrong in silence.

The backbone is the one module that every trainer calls, even one that goes around the model's forward and its head.
"""

import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from logitless.compat.autograd import tensors_in
from logitless.compat.modules import children, drop_hooks
from logitless.hf import binding
from logitless.hf.errors import FallbackWarning
from logitless.hf.report import Report

# Liger's forward hands these to its loss. Any other forward hands them to the backbone, which drops them.
_LOSS_KEYWORDS = (
    "use_token_scaling",
    "label_smoothing",
    "lse_square_scale",
    "ce_weight",
    "bias",
    "final_logit_softcapping",
    "accum_dtype",
)
# A fused model takes these itself, so they reach the backbone only where the head is stock.
_FIELDS = ("return_token_accuracy", "return_predicted_tokens")


def _backbone(model: Any) -> Any:
    """Find the model inside, if there is one. On the model itself our hooks would run on the wrong side of the head."""
    backbone = model.base_model
    if backbone is model:  # Some classes' `base_model_prefix` names no attribute of theirs.
        backbone = next((each for each in reversed([*model.children()]) if isinstance(each, PreTrainedModel)), None)
    # Some forwards call the decoder inside it directly.
    return None if backbone is None else children(backbone).get("decoder", backbone)


def install(model: Any, report: Report) -> None:
    if (backbone := _backbone(model)) is not None:
        drop_hooks(vars(backbone), lambda hook: hook is _refuse or isinstance(hook, _FirstStep))
        backbone.register_forward_pre_hook(_refuse, with_kwargs=True)
        if report.fused:
            backbone.register_forward_hook(_FirstStep(report))
        binding.mark(backbone)


def _refuse(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for name in _LOSS_KEYWORDS:
        value = kwargs.get(name)
        if value is not None and (torch.is_tensor(value) or value):
            needs = "the fused head" if name == "use_token_scaling" else "LigerFusedLinearCrossEntropyLoss"
            raise ValueError(f"logitless: this model's loss would ignore {name}={value!r}, which needs {needs}")
    for name in filter(kwargs.get, _FIELDS):
        # Not an error: older TRL asks for the accuracy unbidden, and trains as well without it.
        warnings.warn(f"logitless: {name}=True has no effect without the fused head", FallbackWarning, stacklevel=1)


class _FirstStep:
    """Reports a fallback if the first gradient to reach the backbone did not come through the fused head."""

    def __init__(self, report: Report) -> None:
        self.report, self.done = report, False

    def __call__(self, module: Any, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.done:
            return
        hidden = next(iter(tensors_in(output)), None)
        if hidden is not None and hidden.requires_grad:
            fused = self.report.fused_calls
            hidden.register_hook(lambda gradient: self._judge(fused))

    def _judge(self, fused_before: int) -> None:
        done, self.done = self.done, True
        # A fallback that was reported has had its warning, with a better reason.
        if not done and self.report.fused and self.report.fused_calls == fused_before and not self.report.fallbacks:
            self.report.fall_back(
                "the first training step bypassed the fused head: it gave the model no labels, asked for logits, "
                "left the model in evaluation mode, or went around its forward"
            )
