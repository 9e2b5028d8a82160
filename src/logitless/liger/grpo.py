"""Liger's GRPO loss and its relatives, over `linear_log_probs`.

`logitless.losses.grpo` has the clipped objective alone. Liger adds CISPO (arXiv 2506.13585), SAPO (2511.20347), VESPO,
a second clip and a correction for the sampler's own probabilities, so each token's loss is put together here.
"""

import math
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.liger.base import Loss, require_unused
from logitless.losses.checks import check_choice, check_number, check_shape, check_tokens
from logitless.losses.grpo import importance_ratio, kl_estimate, other_policy
from logitless.losses.sequences import row_means, token_mean
from logitless.ops.backend import autocast_dtype
from logitless.ops.head.log_probs import linear_log_probs

_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_OTHERS = ("cispo", "sapo", "vespo")
# Not -100: where the mask is true, that is a bad id and must be refused.
_MASKED = -(2**31)
# VESPO keeps each log ratio within these bounds.
_LOWEST, _HIGHEST = math.log(1e-8), 20.0


@dataclass(eq=False)
class LigerFusedLinearGRPOLoss(Loss):
    """Returns `(loss, metrics)`: the mean KL unless `beta` is 0, and then the share of tokens that were clipped."""

    beta: float = 0.04
    compiled: bool = True
    use_ref_model: bool = True
    chunk_size: int = 1
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    loss_type: str = "dapo"
    max_completion_length: int | None = None
    importance_sampling_level: str = "token"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    temperature: float = 1.0
    delta: float | None = None
    use_bias_correction_kl: bool = False
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    def check(self) -> None:
        check_choice("loss_type", self.loss_type, (*_CLIPPED, *_OTHERS))
        levels = ("token",) if self.loss_type in _OTHERS else ("token", "sequence")
        check_choice(f"importance_sampling_level for {self.loss_type}", self.importance_sampling_level, levels)
        for name in ("sapo_temperature_pos", "sapo_temperature_neg", *(() if self.delta is None else ("delta",))):
            check_number(name, getattr(self, name), positive=True)
        if self.loss_type in _OTHERS:
            require_unused(f"loss_type is {self.loss_type!r}", delta=self.delta)
        if self.loss_type == "dr_grpo" and not self.max_completion_length:
            raise ValueError(f"loss_type='dr_grpo' needs a max_completion_length, not {self.max_completion_length!r}")

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        check_shape("attention_mask", attention_mask, selected_token_ids.shape)
        check_shape("advantages", advantages, attention_mask.shape[:1])
        mask, advantages = attention_mask.bool(), advantages.detach()[:, None]
        ids = selected_token_ids.long().masked_fill(~mask, _MASKED)
        log_probs = self._log_probs(_input, lin_weight, ids, bias)
        check_tokens(log_probs, attention_mask)
        log_ratio = log_probs - other_policy("old_per_token_logps", old_per_token_logps, log_probs, mask)
        ratio = importance_ratio(log_ratio, mask, self.importance_sampling_level)
        sampler = _sampler_ratio(vllm_is_ratio, mask)
        if self.loss_type == "vespo":
            losses = -self._vespo_weight(log_ratio.detach(), advantages, sampler) * advantages * log_probs
        else:
            losses = -self._gain(ratio, log_probs, advantages) * (1 if sampler is None else sampler)
        metrics = [token_mean(self._is_clipped(ratio, advantages).float(), mask)]
        if self.beta:
            reference = self._reference(ids, ref_per_token_logps, ref_input, ref_weight, ref_bias)
            kl = kl_estimate(log_probs, other_policy("ref_per_token_logps", reference, log_probs, mask))
            kl = kl * (ratio if self.use_bias_correction_kl else 1)
            losses = losses + self.beta * kl
            metrics.insert(0, token_mean(kl.detach(), mask))
        return self._reduce(losses, mask, num_items_in_batch), tuple(metrics)

    def _log_probs(self, hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
        if autocast_dtype(hidden.device) is None:
            weight = weight.to(hidden.dtype)  # Trainers that keep fp32 weights call this loss outside their autocast.
        return linear_log_probs(hidden, weight, ids, bias, ignore_index=_MASKED, temperature=self.temperature).log_probs

    @torch.no_grad()
    def _reference(
        self, ids: Tensor, given: Tensor | None, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor | None:
        if not self.use_ref_model:
            require_unused("use_ref_model is False", ref_per_token_logps=given, ref_input=hidden)
            return None
        if given is not None:
            if hidden is not None:
                warnings.warn("logitless: ref_input is not used, since ref_per_token_logps is given", stacklevel=2)
            return given
        if hidden is None or weight is None:
            raise ValueError("use_ref_model=True needs ref_per_token_logps, or ref_input and ref_weight")
        return self._log_probs(hidden, weight, ids, bias)

    def _gain(self, ratio: Tensor, log_probs: Tensor, advantages: Tensor) -> Tensor:
        if self.loss_type == "cispo":
            return ratio.detach().clamp(max=self.epsilon_high) * advantages * log_probs
        if self.loss_type == "sapo":
            sharpness = torch.where(advantages > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
            return 4 / sharpness * (sharpness * (ratio - 1)).sigmoid() * advantages
        capped = ratio if self.delta is None else ratio.clamp(max=self.delta)
        return torch.minimum(capped * advantages, ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high) * advantages)

    def _vespo_weight(self, log_ratio: Tensor, advantages: Tensor, sampler: Tensor | None) -> Tensor:
        """Return `w**k * exp(rate * (1 - w))` for each row's whole importance ratio `w`."""
        log_w = log_ratio.clamp(-_HIGHEST, _HIGHEST).sum(-1, keepdim=True)
        if sampler is not None:
            log_w = log_w + sampler.log().clamp(_LOWEST, _HIGHEST).sum(-1, keepdim=True)
        log_w = log_w.clamp(_LOWEST, _HIGHEST)
        power = torch.where(advantages >= 0, self.vespo_k_pos, self.vespo_k_neg)
        rate = torch.where(advantages >= 0, self.vespo_lambda_pos, self.vespo_lambda_neg).clamp(min=1e-4)
        return (power * log_w - rate * log_w.expm1()).exp()

    def _is_clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        bounds = {"cispo": (0, self.epsilon_high), "sapo": (0, math.inf), "vespo": (0, math.inf)}
        low, high = bounds.get(self.loss_type, (1 - self.epsilon_low, 1 + self.epsilon_high))
        return ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))

    def _reduce(self, losses: Tensor, mask: Tensor, count: Tensor | float | None) -> Tensor:
        if self.loss_type in ("grpo", "sapo"):
            return row_means(losses, mask).mean()
        if self.loss_type == "luspo":
            return token_mean(losses, mask, len(mask))
        if self.loss_type == "dr_grpo":
            assert self.max_completion_length is not None
            return token_mean(losses, mask, len(mask) * self.max_completion_length)
        return token_mean(losses, mask, None if self.loss_type == "bnpo" else _tokens_of_a_rank(mask, count))


def _sampler_ratio(ratio: Tensor | None, mask: Tensor) -> Tensor | None:
    if ratio is None:
        return None
    check_shape("vllm_is_ratio", ratio, mask.shape[:1], (len(mask), 1), mask.shape)
    ratio = ratio.detach().reshape(len(mask), -1)
    return torch.where(mask, ratio, 1) if ratio.shape == mask.shape else ratio


def _tokens_of_a_rank(mask: Tensor, count: Tensor | float | None) -> Tensor:
    """Divide all ranks' token count by the number of ranks, whose gradients will be averaged."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    total = torch.as_tensor(mask.sum() if count is None else count, device=mask.device).float()
    if count is None and ranks > 1:
        dist.all_reduce(total)
    return (total / ranks).clamp(min=1)
