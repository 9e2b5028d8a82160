"""Per-token log-probabilities and their companions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head import checks
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.routes import Choice
from logitless.ops.head.types import Head


@dataclass(frozen=True)
class Scores:
    """Each has the target's shape, is 0 where the target is ignored, and is None unless it was asked for.

    `log_probs`, `score_log_probs`, `entropy`, `logsumexp` and `mean_logits` are differentiable.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    predicted: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None  # shaped like `score_ids`, and 0 at their padding


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    outputs: Sequence[str] = (),
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    uniform_upstream: bool = False,
    scratch_bytes: int | None = None,
) -> Scores:
    """Each target's log-probability under `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`
    divided by `temperature`, without building those logits. `outputs` names the other fields of `Scores` to fill.

    `score_ids` and `support_ids` are `[..., K]`, padded with -1. The first asks for those ids' log-probabilities too.
    The second normalises all log-probabilities over those ids and the target, as a top-k or top-p sampler does.

    `uniform_upstream` says that every valid token will get the same upstream gradient, as under a sum or a mean.
    A trainable head then costs three matmuls and not four. If it turns out untrue, the gradients are still right.
    """
    checks.check_direct_call(hidden, weight, target)
    head = Head(hidden, weight, bias, scale=logit_scale, softcap=softcap, temperature=temperature)
    return score(
        head,
        Targets(target, ignore_index),
        outputs=outputs,
        score_ids=score_ids,
        support_ids=support_ids,
        uniform_upstream=uniform_upstream,
        scratch_bytes=scratch_bytes,
    )[0]


def score(
    head: Head,
    targets: Targets,
    outputs: Sequence[str] = (),
    *,
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    uniform_upstream: bool = False,
    placeholder: Tensor | None = None,
    scratch_bytes: int | None = None,
    fp8: bool = False,
) -> tuple[Scores, Tensor | None, Choice]:
    """Compute `linear_log_probs` for a `Head`. Also return `project`'s placeholder and route."""
    checks.check_head(head, targets.labels)
    checks.check_outputs(outputs, ("log_probs", *checks.NAMED_OUTPUTS))
    labels = targets.labels.to(head.hidden.device, torch.int64)[..., None]
    groups = {"score_ids": score_ids, "support_ids": support_ids}
    chosen = {name: checks.checked_ids(name, ids, head) for name, ids in groups.items() if ids is not None}
    if support_ids is not None:
        chosen |= {"support_ids": _others(chosen["support_ids"], labels), "target": labels}
    hidden_outputs = ("logsumexp",) if score_ids is not None and support_ids is None else ()
    result = project(
        head,
        targets,
        LossOptions("none"),
        outputs=[name for name in (*outputs, *hidden_outputs) if name != "log_probs"],
        ids=torch.cat([*chosen.values()], -1) if chosen else None,
        uniform_upstream=uniform_upstream,
        placeholder=placeholder,
        scratch_bytes=scratch_bytes,
        fp8=fp8,
    )
    fields = {name: result.outputs[name] for name in outputs if name != "log_probs"} | {"log_probs": 0 - result.value}
    if chosen:
        sizes = [ids.shape[-1] for ids in chosen.values()]
        logits = dict(zip(chosen, result.outputs["selected"].split(sizes, -1), strict=True))
        fields |= _from_selected(chosen, logits, result.outputs.get("logsumexp"), labels != targets.ignore_index)
    return Scores(**fields), result.placeholder, result.route


def _others(support: Tensor, labels: Tensor) -> Tensor:
    """Replace the repeats and the target in `support` [..., K] by -1."""
    ordered = support.sort(-1).values
    repeated = ordered == F.pad(ordered, (1, 0), value=-1)[..., :-1]
    return ordered.masked_fill(repeated | (ordered == labels), -1)


def _from_selected(
    ids: dict[str, Tensor], logits: dict[str, Tensor], logsumexp: Tensor | None, valid: Tensor
) -> dict[str, Tensor]:
    fields = {}
    if "target" in logits:
        own, others = logits["target"], logits["support_ids"]
        # A finite floor: the logsumexp of nothing but -inf has a NaN gradient.
        lowest = torch.finfo(own.dtype).min
        rest = others.masked_fill(ids["support_ids"] < 0, lowest).clamp(min=lowest).logsumexp(-1, keepdim=True)
        log_probs = F.logsigmoid(own - rest)
        fields["log_probs"] = torch.where(valid, log_probs, 0)[..., 0]
        logsumexp = (own - log_probs)[..., 0]
    if "score_ids" in logits and logsumexp is not None:
        wanted = valid & (ids["score_ids"] >= 0)
        fields["score_log_probs"] = torch.where(wanted, logits["score_ids"] - logsumexp[..., None], 0)
    return fields
