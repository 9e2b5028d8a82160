"""Liger's cross-entropy losses, with and without the logits.

Unlike the other losses they are not dataclasses, since a class weight may be a parameter or a buffer of the module.
"""

import dataclasses

import torch
from torch import Tensor, nn

from logitless.kernels import hardware
from logitless.liger.base import accumulating
from logitless.losses.checks import check_choice
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head import checks
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head


@dataclasses.dataclass
class CrossEntropyOutput:
    """Returned in place of the loss if anything else was asked for. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy`, with the weight first."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = IGNORE_INDEX,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.ce_weight, self.ignore_index, self.reduction = ce_weight, ignore_index, reduction
        self.lse_square_scale, self.label_smoothing, self.softcap = lse_square_scale, label_smoothing, softcap
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens
        self.accum_dtype, self.use_token_scaling = accum_dtype, use_token_scaling

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        checks.check_direct_call(_input, lin_weight, target)
        with accumulating(lin_weight, self.accum_dtype) as weight:
            head = Head(_input, weight, bias, softcap=self.softcap)
            return _plain_if_alone(_evaluate(self, head, target, self.ce_weight, self.use_token_scaling))


class LigerCrossEntropyLoss(nn.Module):
    """`cross_entropy`. The loss has the logits' dtype unless `loss_dtype` is float32."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = IGNORE_INDEX,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__()
        check_choice("loss_dtype", loss_dtype, (None, torch.float32))
        self.weight, self.ignore_index, self.reduction = weight, ignore_index, reduction
        self.lse_square_scale, self.label_smoothing, self.softcap = lse_square_scale, label_smoothing, softcap
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens
        self.loss_dtype, self.in_place = loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        checks.check_beside(_input, target)
        found = _evaluate(self, Head(_input, None, softcap=self.softcap), target, self.weight, scaled=False)
        dtype = self.loss_dtype or _input.dtype
        z_loss = None if found.z_loss is None else found.z_loss.to(dtype)
        return _plain_if_alone(dataclasses.replace(found, loss=found.loss.to(dtype), z_loss=z_loss))


_Settings = LigerFusedLinearCrossEntropyLoss | LigerCrossEntropyLoss


def _evaluate(
    settings: _Settings, head: Head, target: Tensor, class_weight: Tensor | None, scaled: bool
) -> CrossEntropyOutput:
    targets = Targets(target, settings.ignore_index)
    options = LossOptions(settings.reduction, settings.label_smoothing, settings.lse_square_scale, class_weight)
    if scaled:
        with torch.no_grad():
            probability = project(head, targets, LossOptions("none")).value.neg().exp()
        options = dataclasses.replace(options, token_weight=probability)
    wanted = {
        "logsumexp": settings.return_z_loss,
        "predicted": settings.return_token_accuracy or settings.return_predicted_tokens,
    }
    outputs = [name for name, asked in wanted.items() if asked]
    result = project(head, targets, _z_loss_by_count(options, head, targets), outputs=outputs)
    found = CrossEntropyOutput(result.value)
    if outputs:
        _add_statistics(found, settings, result.outputs, target.to(result.value.device), options.token_weight)
    return found


def _z_loss_by_count(options: LossOptions, head: Head, targets: Targets) -> LossOptions:
    """Our mean divides the z-loss too by the targets' class weights. Liger's divides it by their number."""
    if options.class_weight is None or not options.z_loss or options.reduction != "mean":
        return options
    checks.check_options(head, options, (), None)
    weights = options.class_weight[targets.valid_tokens(head.vocab, options.class_weight.device).labels]
    mean = weights.to(hardware.widest_float(weights.device)).sum().item() / max(len(weights), 1)
    # A weighted mean is the same with every weight negated, and so the z-loss need not be.
    class_weight = options.class_weight if mean >= 0 else -options.class_weight
    return dataclasses.replace(options, class_weight=class_weight, z_loss=options.z_loss * abs(mean))


def _add_statistics(
    found: CrossEntropyOutput, settings: _Settings, outputs: dict[str, Tensor], target: Tensor, scale: Tensor | None
) -> None:
    counted = target != settings.ignore_index
    count = counted.sum().clamp(min=1)
    if settings.return_z_loss:
        terms = settings.lse_square_scale * outputs["logsumexp"].detach().square() * (1 if scale is None else scale)
        found.z_loss = {"none": terms, "sum": terms.sum(), "mean": terms.sum() / count}[settings.reduction]
    if settings.return_token_accuracy:
        hits = ((outputs["predicted"] == target) & counted).float()
        found.token_accuracy = hits if settings.reduction == "none" else hits.sum() / count
    if settings.return_predicted_tokens:
        found.predicted_tokens = torch.where(counted, outputs["predicted"], -1)


def _plain_if_alone(found: CrossEntropyOutput) -> Tensor | CrossEntropyOutput:
    alone = found.z_loss is None and found.token_accuracy is None and found.predicted_tokens is None
    return found.loss if alone else found
