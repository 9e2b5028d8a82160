"""The places in ms-swift's arguments and trainers that turn to Liger, or that read a fused call's logits."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitless.compat import swift, wrapping
from logitless.hf.head.outputs import SkippedLogits
from logitless.hf.scores import token_scores
from logitless.hf.state import patched_within
from logitless.hf.trainers.trl.trainers import note_noisy_ratios, patch_reference
from logitless.integrations.scoring import next_real_tokens
from logitless.integrations.trainer import replace_liger
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.divergence import kind_for, linear_divergence

Method = Callable[..., Any]


def enter(options: dict[str, Any]) -> None:
    replace_liger(**options)
    for module, cls, name, wrap in (
        ("trainers.arguments", "TrainArgumentsMixin", swift.CHECK_LIGER, _requiring_flag),
        ("arguments.rlhf_args", "RLHFArguments", swift.CHECK_GRPO, _hiding_flag),
        ("trainers.seq2seq_trainer", "Seq2SeqTrainer", "get_use_logits_to_keep", _keeping_all_positions),
        ("trainers.mixin", "SwiftMixin", "__init__", _with_plain_adapters),
        ("trainers.mixin", "SwiftMixin", swift.ACCURACY, _only_with_logits),
        ("template.base", "Template", "pre_forward_hook", _passing_scoring_on),
    ):
        _wrap(getattr(wrapping.require(f"swift.{module}", cls), cls), name, wrap)
    # These trainers import packages that a run of another kind may not have.
    wrapping.for_each_subclass(sys.modules["swift.trainers.mixin"].SwiftMixin, _adopt)


def _adopt(cls: type) -> None:
    if (cls.__module__, cls.__name__) == ("swift.rlhf_trainers.grpo_trainer", "GRPOTrainer"):
        _wrap(cls, swift.PREPARE_LOSS, _keeping_own_loss)
        _wrap(cls, swift.LOG_PROBS, _from_scores)
    if (cls.__module__, cls.__name__) == ("swift.rlhf_trainers.gkd_trainer", "GKDTrainer"):
        _wrap(cls, "__init__", _with_stock_head)
        module = wrapping.require(cls.__module__, swift.HAS_LIGER)
        vars(module).update({swift.HAS_LIGER: True, "LigerFusedLinearJSDLoss": _divergence})


def _wrap(cls: type, name: str, wrap: wrapping.Wrap) -> None:
    if not hasattr(cls, name):
        raise wrapping.moved("swift", f"{cls.__name__} has no {name}")
    wrapping.wrap_once(cls, name, wrap)


def _requiring_flag(original: Method) -> Method:
    """Replace the check of the arguments, which insists that Liger is installed."""

    def check(self: Any) -> None:
        if not self.use_liger_kernel:
            raise ValueError("logitless takes the place of Liger in ms-swift: add --use_liger_kernel true")

    return check


def _hiding_flag(original: Method) -> Method:
    """GRPO keeps ms-swift's own loss, so none of the limits of Liger's apply."""

    def check(self: Any) -> None:
        with wrapping.rebound(self, "use_liger_kernel", False):
            original(self)

    return check


def _with_plain_adapters(original: Method) -> Method:
    """Unwrap LoRA's factors, so that they can be fused.

    ms-swift's wrapper only moves their input to their device, and its flag for Liger rules out a `device_map`.
    """

    def construct(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        for module in model.modules():
            if getattr(vars(module).get("forward"), "__name__", None) == "keep_device_forward":
                module.forward = vars(module).pop("forward_origin")
        original(self, model, *args, **kwargs)

    return construct


def _keeping_own_loss(original: Method) -> Method:
    def prepare(self: Any) -> None:
        with wrapping.rebound(self.args, "use_liger_kernel", False):
            original(self)
        if (policy := patched_within(self.model)) is not None:
            note_noisy_ratios(policy)
            if self.ref_model is not None:
                patch_reference(self.ref_model, policy)

    return prepare


def _keeping_all_positions(original: Method) -> Method:
    """The fused head drops ignored positions itself, and a call with `logits_to_keep` could not be unpadded."""

    def decide(self: Any, default_value: bool = True) -> bool:
        return original(self, default_value and (patched_within(self.model) is None or _reads_logits(self)))

    return decide


def _reads_logits(trainer: Any) -> bool:
    """Tell whether the trainer takes the labels away from the model, to compute a loss of its own."""
    args = trainer.args
    own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    own_loss = own_loss or args.enable_dft_loss or args.enable_channel_loss
    return own_loss or not trainer.template.loss_scale.is_binary_loss_scale


def _only_with_logits(original: Method) -> Method:
    def accuracy(self: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(outputs.logits, SkippedLogits):
            original(self, outputs, *args, **kwargs)

    return accuracy


def _passing_scoring_on(original: Method) -> Method:
    """A multimodal model's template rebuilds each call, from the keywords that it knows."""

    def hook(self: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ours = {name: kwargs.pop(name) for name in ("scoring", "shift_labels")} if "scoring" in kwargs else {}
        args, kwargs = original(self, model, args, kwargs)
        return args, kwargs | ours

    return hook


def _from_scores(original: Method) -> Method:
    parameters = "self", "model", "model_inputs", "logits_to_keep", "input_ids", "compute_entropy"
    wrapping.require_parameters("swift", original, *parameters, exactly=True)

    def log_probs(
        self: Any, model: Any, model_inputs: Any, logits_to_keep: int, input_ids: Tensor, compute_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Score the last `logits_to_keep` tokens of each row, as [rows, logits_to_keep]."""
        if patched_within(model) is None:
            return original(self, model, model_inputs, logits_to_keep, input_ids, compute_entropy)
        mask = model_inputs.get("attention_mask")
        labels = next_real_tokens(input_ids, mask if mask is not None and mask.ndim == 2 else None)
        labels[:, : -logits_to_keep - 1] = IGNORE_INDEX
        inputs = {name: each for name, each in model_inputs.items() if name != "logits_to_keep"}
        inputs |= {"shift_labels": labels, "use_cache": False}
        outputs = ("entropy",) if compute_entropy else ()
        scores = token_scores(model, **inputs, temperature=self.temperature, outputs=outputs)
        kept = slice(None), slice(-logits_to_keep - 1, -1)
        return scores["log_probs"][kept], scores["entropy"][kept] if compute_entropy else None

    return log_probs


def _with_stock_head(original: Method) -> Method:
    """The trainer calls both backbones itself, and hands their hidden states to `_divergence`."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        settings = kwargs["args"]
        settings.liger_kernel_config = {**(settings.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
        original(self, *args, **kwargs)

    return construct


def _divergence(
    *,
    weight_hard_loss: float,
    weight_soft_loss: float,
    beta: float,
    ignore_index: int,
    temperature: float,
    compiled: bool,
) -> Callable[..., Tensor]:
    """Stand in for `LigerFusedLinearJSDLoss`, as the trainer makes it."""
    if (weight_hard_loss, weight_soft_loss) != (0, 1):
        raise wrapping.moved("swift", "its GKD loss is no longer the divergence alone")
    divergence = functools.partial(linear_divergence, temperature=temperature, **kind_for(beta))

    def loss(*, true_labels: Tensor, **heads: Any) -> Tensor:
        names = ("student_input", "student_weight", "teacher_input", "teacher_weight", "student_bias", "teacher_bias")
        return divergence(*(heads[name] for name in names), mask=true_labels != ignore_index)

    return loss
