"""TRL's ORPO and CPO trainers, which have no head of their own: their `concatenated_forward` reads the logits."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitless.hf.errors import Unsupported
from logitless.hf.scores import token_scores
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl import internals
from logitless.losses.sequences import chosen_nll, masked, pairs, token_mean
from logitless.ops.checks import IGNORE_INDEX

_SHARED = {
    "accelerator",
    "aux_loss_enabled",
    "concatenated_inputs",
    "get_batch_logps",
    "is_encoder_decoder",
    "_shift_right",
}
READS = {"ORPOTrainer": {*_SHARED, "padding_value"}, "CPOTrainer": {*_SHARED, "pad_token_id", "cpo_alpha", "loss_type"}}
"""What each trainer's method takes from the trainer. Anything else would be an option that is dropped here."""


def from_scores(cls: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `cls.concatenated_forward`."""
    names = inspect.unwrap(original).__code__.co_names

    def concatenated_forward(self: Any, model: Any, batch: Any) -> Any:
        if (patched := patched_within(model)) is None:
            return original(self, model, batch)
        try:
            read = {name for name in names if hasattr(self, name)}
            internals.require_same(f"the settings of {cls.__name__}'s forward", read, READS[cls.__name__])
            if self.is_encoder_decoder or not state_of(patched).shifts_labels():
                raise Unsupported(f"{cls.__name__} is fused only for causal models")
            if self.get_batch_logps is not cls.get_batch_logps:
                raise Unsupported(f"{type(self).__name__} has a get_batch_logps of its own, which reads the logits")
            return _forward(self, model, batch, cls.__name__ == "ORPOTrainer")
        except Unsupported as error:
            state_of(patched).report.fall_back(str(error))
        return original(self, model, batch)

    return concatenated_forward


def _forward(trainer: Any, model: Any, batch: Any, is_orpo: bool) -> tuple[Any, ...]:
    """Return both halves' log-probs [pairs] and mean logits, the chosen rows' cross-entropy, and any router loss."""
    padding = trainer.padding_value if is_orpo else trainer.pad_token_id
    joined = trainer.concatenated_inputs(batch, padding_value=padding, device=trainer.accelerator.device)
    ids, attention_mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    routers: dict[str, Any] = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
    scores = token_scores(
        model,
        input_ids=ids,
        attention_mask=attention_mask,
        labels=_with_chosen_prompts(labels, ids, attention_mask) if is_orpo else labels,
        outputs=("mean_logits",),
        use_cache=False,
        **routers,
    )
    assert scores.log_probs is not None and scores.mask is not None and scores.mean_logits is not None
    answers = (labels[:, 1:] != IGNORE_INDEX).to(scores.mask.device)
    totals = masked(scores.log_probs, answers).sum(1)
    totals = totals / answers.sum(1) if is_orpo or trainer.loss_type in ("ipo", "simpo") else totals
    nll = chosen_nll(scores.log_probs, scores.mask) if is_orpo or trainer.cpo_alpha else totals.new_zeros(())
    logits = map(token_mean, pairs(scores.mean_logits.detach()), pairs(answers))
    found = (*pairs(totals), *logits, nll)
    return (*found, scores.aux_loss) if trainer.aux_loss_enabled else found


def _with_chosen_prompts(labels: Tensor, ids: Tensor, attention_mask: Tensor) -> Tensor:
    """ORPO's cross-entropy covers every real token of the chosen rows."""
    chosen, rejected = pairs(labels)
    whole = pairs(torch.where(attention_mask == 1, ids, IGNORE_INDEX))[0]
    if ((chosen != whole) & (chosen != IGNORE_INDEX)).any():
        raise Unsupported("the chosen rows' labels are not their own tokens")
    return torch.cat([whole, rejected])
