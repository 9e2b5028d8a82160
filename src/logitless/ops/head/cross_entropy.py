"""The cross-entropy loss, with and without the logits."""

import warnings

from torch import Tensor

from logitless.compat.compiler import runs_while_tracing
from logitless.ops.checks import IGNORE_INDEX, asks_for_fp8
from logitless.ops.head import checks
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.routes import option_against_fp8, why_exact
from logitless.ops.head.types import Head


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    precision: str = "exact",
) -> Tensor:
    """Cross-entropy of `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`, which is never built.

    `hidden` is `[..., H]`, `weight` `[V, H]` and `target` `[...]`. Options shared with torch's `cross_entropy`
    mean the same; `class_weight` is its `weight`. `z_loss` adds `z_loss * logsumexp**2` to each token's loss, and
    `token_weight` multiplies that loss without changing the mean's divisor. `scratch_bytes` caps the working memory.
    `precision="fp8"` runs most of the two backward matmuls in FP8, and warns where the card or the shape rules it out.

    The loss is fp32, or fp64 for fp64 inputs. With no target at all it is 0, as is every gradient; torch gives NaN.
    """
    checks.check_direct_call(hidden, weight, target)
    head = Head(hidden, weight, bias, scale=logit_scale, softcap=softcap)
    options = LossOptions(reduction, label_smoothing, z_loss, class_weight, token_weight)
    if (fp8 := asks_for_fp8(precision)) and (option := option_against_fp8(head, options, scratch_bytes)):
        given = f"{reduction=}, {label_smoothing=}, {scratch_bytes=}"
        raise ValueError(f"precision='fp8' cannot be used, as {option} (got {given})")
    result = project(head, Targets(target, ignore_index), options, scratch_bytes=scratch_bytes, fp8=fp8)
    if result.route.fp8_unsupported_reason:
        _warn(why_exact(result.route))
    return result.value


@runs_while_tracing
def _warn(text: str) -> None:
    warnings.warn(f"logitless: {text}", stacklevel=3)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`linear_cross_entropy` for callers who hold the logits, `[..., V]`. It never overwrites them.

    Shift the labels and not the logits: a slice such as `logits[:, :-1]` cannot be flattened without a copy.
    """
    checks.check_beside(logits, target)
    head = Head(logits, None, scale=logit_scale, softcap=softcap)
    options = LossOptions(reduction, label_smoothing, z_loss, class_weight, token_weight)
    return project(head, Targets(target, ignore_index), options).value
