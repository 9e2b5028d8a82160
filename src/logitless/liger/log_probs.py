"""Liger's per-token losses for reinforcement learning and for a vocabulary that is split over ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from logitless.liger.base import Loss, accumulating
from logitless.losses.checks import check_choice, check_number
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head import checks
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.log_probs import score
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head, Shard

Outputs = Tensor | tuple[Tensor, ...]


class LigerFusedLinearScaledCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        temperature: float = 1.0,
        ignore_index: int = IGNORE_INDEX,
        m_tiles_per_cluster: int = 1,
        return_entropy: bool = False,
        selected_token_ids: Tensor | None = None,
        accum_dtype: torch.dtype | None = None,
    ) -> Outputs:
        """Return each token's loss, and if asked for its entropy and the log-probs of ids [K] or [tokens, K]."""
        checks.check_direct_call(_input, weight, target)
        ids = None if selected_token_ids is None else selected_token_ids.expand(*target.shape, -1)
        with accumulating(weight, accum_dtype) as weight:
            return _scores(Head(_input, weight, temperature=temperature), target, ignore_index, return_entropy, ids)


def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    tp_group: Any,
    temperature: float = 1.0,
    ignore_index: int = IGNORE_INDEX,
    tiles_per_reduce: int = 1,
    return_entropy: bool = False,
    accum_dtype: torch.dtype | None = None,
) -> Outputs:
    """Return each token's loss, and if asked for its entropy. Each rank's `weight` is an equal part of the head."""
    checks.check_direct_call(input, weight, target)
    shard = Shard(tp_group, dist.get_rank(tp_group) * len(weight), dist.get_world_size(tp_group) * len(weight))
    with accumulating(weight, accum_dtype) as weight:
        return _scores(Head(input, weight, temperature=temperature, shard=shard), target, ignore_index, return_entropy)


class LigerFusedLinearScaledCrossEntropyTPFunction:
    apply = staticmethod(liger_fused_linear_scaled_cross_entropy_tp)


def _scores(head: Head, target: Tensor, ignore_index: int, entropy: bool, ids: Tensor | None = None) -> Outputs:
    scores = score(head, Targets(target, ignore_index), ("entropy",) if entropy else (), score_ids=ids)[0]
    others = [each for each in (scores.entropy, scores.score_log_probs) if each is not None]
    return (0 - scores.log_probs, *others) if others else 0 - scores.log_probs


@dataclass(eq=False)
class LigerVocabParallelCrossEntropy(Loss):
    """Each token's loss, from logits [..., vocabulary / ranks] of which each rank of `tp_group` holds an equal part."""

    ignore_index: int = IGNORE_INDEX
    label_smoothing: float = 0.0
    reduction: str = "none"
    label_smoothing_formula: str = "pytorch"
    label_smoothing_mode: str = "global"

    def check(self) -> None:
        check_choice("reduction", self.reduction, ("none",))
        check_number("label_smoothing", self.label_smoothing, below=1)
        check_choice("label_smoothing_formula", self.label_smoothing_formula, ("pytorch", "megatron"))
        check_choice("label_smoothing_mode", self.label_smoothing_mode, ("global", "partition"))

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any = None) -> Tensor:
        ranks, width = 1 if tp_group is None else dist.get_world_size(tp_group), vocab_parallel_logits.shape[-1]
        smoothing, counted = self._smoothing(ranks, ranks * width), target != self.ignore_index
        checks.check_beside(vocab_parallel_logits, target)
        Targets(target, self.ignore_index).valid_tokens(ranks * width, target.device)  # It refuses a bad label.
        # Every rank scores the column that the target has in its own part. Only that part's loss is used.
        columns, owner = Targets(torch.where(counted, target % width, -1), -1), torch.where(counted, target // width, 0)
        outputs = ("logsumexp", "mean_logits") if smoothing else ("logsumexp",)
        local = project(Head(vocab_parallel_logits, None), columns, LossOptions("none"), outputs=outputs)
        parts = _gathered(torch.stack([local.value, *local.outputs.values()]), tp_group, ranks)
        own_loss, own_total = parts[:2].gather(-1, owner.long()[..., None].expand(2, *owner.shape, 1))[..., 0]
        others = parts[1].scatter(-1, owner.long()[..., None], torch.finfo(parts.dtype).min).logsumexp(-1)
        losses = own_loss + F.softplus(others - own_total, threshold=40)
        if smoothing:
            losses = torch.lerp(losses, parts[1].logsumexp(-1) - parts[2].mean(-1), smoothing)
        return torch.where(counted, losses, 0)

    def _smoothing(self, ranks: int, vocab: int) -> float:
        """Return torch's `label_smoothing`. Megatron's spreads its share over the entries other than the target."""
        if self.label_smoothing and ranks > 1 and self.label_smoothing_mode == "partition":
            raise ValueError("label_smoothing_mode='partition' would give each rank another loss: use 'global'")
        return self.label_smoothing * (vocab / (vocab - 1) if self.label_smoothing_formula == "megatron" else 1)


def _gathered(local: Tensor, group: Any, ranks: int) -> Tensor:
    """Stack all ranks' tensors on a last axis. All compute the same loss, so each needs only its own gradient."""
    if ranks == 1:
        return local[..., None]
    parts = [torch.empty_like(local) for _ in range(ranks)]
    dist.all_gather(parts, local.detach(), group=group)
    parts[dist.get_rank(group)] = local
    return torch.stack(parts, -1)
