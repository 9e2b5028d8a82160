"""The wrapper in front of TRL's head: it turns `fused_lm_head=True` into a request for scores."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.wrapping import rebound
from logitless.hf.context import local
from logitless.hf.scores import Scoring, TokenScores
from logitless.hf.state import is_patched, require_patched, state_of
from logitless.hf.trainers.trl import internals
from logitless.hf.trainers.trl.fallback import leave_to_trl, require_no_adapter


def connect(model: nn.Module, *, uniform_upstream: bool = False) -> None:
    """Have a patched model answer `fused_lm_head=True` itself. Call it after your own `add_fused_lm_head(model)`.

    TRL's trainers need no such call. `uniform_upstream` says that the loss is a plain sum or mean of the log-probs,
    which saves a product when it is true and costs one when it is not.
    """
    patched = require_patched(model)
    first = outermost_head(patched)
    if isinstance(first, _ForwardWrapper):
        first.uniform_upstream = uniform_upstream
        return
    try:
        if first is None:
            raise internals.UnknownInternals("no head from add_fused_lm_head was found on it")
        wrapper = _ForwardWrapper(patched, internals.read(first), uniform_upstream)
    except internals.UnknownInternals as error:
        leave_to_trl(patched, str(error))
    else:
        patched.forward = types.MethodType(_as_function(wrapper), patched)


def outermost_head(model: Any) -> Any:
    return next(
        (each for each in internals.wrappers(model) if isinstance(each, _ForwardWrapper) or internals.is_head(each)),
        None,
    )


class _ForwardWrapper:
    """Bound to a model as its forward. The request goes on through the other wrappers, for autocast may be one."""

    __slots__ = ("__signature__", "beneath", "owners", "settings", "uniform_upstream")
    __name__ = "forward"

    def __init__(self, model: Any, settings: internals.Settings, uniform_upstream: bool) -> None:
        self.beneath, self.settings, self.uniform_upstream = model.forward, settings, uniform_upstream
        self.owners = [each for each in map(internals.owner, internals.wrappers(model)) if each is not None]
        self.__signature__ = inspect.signature(type(model).forward)  # Trainer and `generate` read it.

    def __call__(self, model: Any, /, *args: Any, **inputs: Any) -> Any:
        function = getattr(self.beneath, "__func__", None)
        # A deep copy shares this object, so the method is bound afresh.
        forward = self.beneath if function is None else functools.partial(function, model)
        if not inputs.get("fused_lm_head"):
            return forward(*args, **inputs)
        if self._takes_call(model):
            return self._answer(model, forward, args, inputs)
        # The reason has been reported. The patch may lie between here and TRL's head, and must not report another.
        with rebound(local, "keep_logits", True):
            return forward(*args, **inputs)

    def _answer(self, model: Any, forward: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        del inputs["fused_lm_head"]
        divisor, aux_weight = inputs.pop("num_items_in_batch", None), inputs.pop("router_aux_loss_coef", None)
        ids = inputs.pop("score_ids", None), inputs.pop("support_ids", None)
        scoring = Scoring(self.settings.outputs, self.settings.temperature, *ids, self.uniform_upstream)
        config = model.config.get_text_config()
        balanced = inputs.get("output_router_logits", getattr(config, "output_router_logits", False))
        dense = any(getattr(config, name, None) == 0 for name in ("num_local_experts", "num_experts"))
        if balanced:
            # Vision-language wrappers heed only the keyword. And a model's own balancing loss fails on no routers.
            inputs["output_router_logits"] = not dense
        scores = forward(*args, **{**inputs, "use_cache": False}, scoring=scoring)
        fields = _fields(scores, divisor)
        if balanced and not dense and scores.router_logits is None:
            state_of(model).report.note("the model returns no router logits, so TRL's load-balancing loss is 0")
        if balanced:
            fields["aux_loss"] = _balancing_loss(model, scores, inputs.get("attention_mask"))
            weight = getattr(config, "router_aux_loss_coef", 0.0) if aux_weight is None else aux_weight
            fields["loss"] = fields["loss"] + weight * fields["aux_loss"]
        return self.settings.output_class(**fields)

    def _takes_call(self, model: Any) -> bool:
        if not is_patched(model):
            require_no_adapter(model, "the model is not patched")
            return False
        reason = self._unsupported_reason(model)
        if reason is not None:
            leave_to_trl(model, reason)
        return reason is None

    def _unsupported_reason(self, model: Any) -> str | None:
        if any(each is not model for each in self.owners):
            return "it was copied from a model that had TRL's head, and its forward still runs that model"
        if self.settings.in_fp32:
            return "cast_lm_head_to_fp32 is set"
        if not state_of(model).shifts_labels():
            return "TRL shifts labels that this model takes as aligned"
        is_linear = isinstance(model.get_output_embeddings(), nn.Linear)
        # TRL's head reads only a weight and a bias. Any other head that cannot be fused has to build its logits.
        return state_of(model).examine().unsupported_reason if is_linear else None


def _as_function(wrapper: _ForwardWrapper) -> Any:
    """torch.compile cannot trace a method that is made of any other callable."""

    def forward(model: Any, /, *args: Any, **inputs: Any) -> Any:
        return wrapper(model, *args, **inputs)

    vars(forward).update(__wrapped__=wrapper, __signature__=wrapper.__signature__)
    return forward


def _fields(scores: TokenScores, divisor: Any) -> dict[str, Any]:
    if not isinstance(scores, TokenScores):
        raise RuntimeError("logitless: the patch is no longer among this model's wrappers. Patch it again.")
    assert scores.log_probs is not None and scores.mask is not None
    return {
        "loss": -scores.log_probs.sum() / (scores.mask.sum().clamp(min=1) if divisor is None else divisor),
        "label_mask": scores.mask,
        "mean_logits": None if scores.mean_logits is None else scores.mean_logits.detach(),
        **{
            name: scores.get(name)
            for name in ("log_probs", "entropy", "log_sum_sq_probs", "is_top1", "score_log_probs")
        },
    }


def _balancing_loss(model: Any, scores: TokenScores, attention_mask: Tensor | None) -> Tensor:
    """TRL gives Mixtral's loss to every mixture of experts, also to the many whose own forward has none."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    assert scores.log_probs is not None
    if not scores.router_logits:
        return torch.zeros((), device=scores.log_probs.device)
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or model.num_experts_per_tok
    return load_balancing_loss_func(scores.router_logits, scores.router_logits[0].shape[-1], chosen, attention_mask)
