"""verl: `actor_rollout_ref.model.external_lib=logitless.integrations.verl`, beside `use_fused_kernels=True`.

verl imports that module in each worker, and importing it calls `install`.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from logitless.compat import wrapping
from logitless.hf import FallbackWarning
from logitless.hf.scores import Scoring
from logitless.integrations.scoring import keep_own_attention, next_real_tokens
from logitless.integrations.switches import check_options, switch_on
from logitless.ops.head.log_probs import linear_log_probs

_options: dict[str, Any] = {}


def install(**options: Any) -> None:
    """Have verl's FSDP engine patch the models that it builds in this process, with these options of `patch`."""
    global _options
    _options = check_options(options)
    head = wrapping.require("verl.utils.experimental.torch_functional", "FusedLinearForPPO").FusedLinearForPPO
    wrapping.require_parameters("verl", head.forward, *inspect.signature(_linear_scores).parameters, exactly=True)
    head.forward = _linear_scores
    engine = wrapping.require("verl.workers.engine.fsdp.transformer_impl", "apply_monkey_patch")
    wrapping.require_parameters("verl", engine.apply_monkey_patch, "model", "ulysses_sp_size", "use_fused_kernels")
    wrapping.wrap_once(engine, "apply_monkey_patch", _patching)


def _linear_scores(
    self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor | None]:
    """Stand in for `FusedLinearForPPO.forward`, in the forwards that verl has written for some models."""
    scores = linear_log_probs(hidden_states, vocab_weights, input_ids, temperature=temperature, outputs=("entropy",))
    return scores.log_probs, scores.entropy


def _patching(prepare: Callable[..., None]) -> Callable[..., None]:
    def prepare_and_patch(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(prepare).bind(*args, **kwargs).arguments
        model = given["model"]
        if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:  # A critic.
            prepare(**given)
        elif not given.get("use_fused_kernels"):
            prepare(**given)
            switch_on(model, {"fused_linear_cross_entropy": False}, why_no_head="use_fused_kernels is off")
            warnings.warn("logitless: verl builds the logits without use_fused_kernels=True", FallbackWarning, 1)
        elif hasattr(model.config, "vision_config"):
            # verl's own forward for these also splits images over ranks.
            prepare(**given | {"fused_kernels_backend": "torch"})
            reason = "verl's own forward for a vision model calls FusedLinearForPPO, which is linear_log_probs"
            switch_on(model, {"fused_linear_cross_entropy": False}, why_no_head=reason, options=_options)
        else:
            prepare(**given | {"use_fused_kernels": False})
            if not switch_on(model, {}, options=_options).fused:
                prepare(**given | {"fused_kernels_backend": "torch"})
                return
            if given.get("ulysses_sp_size", 1) > 1:
                keep_own_attention(model, "verl's sequence parallelism")
            model.forward = wrapping.wrapped_once(model.forward, _answering)

    return prepare_and_patch


def _answering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """verl's engine passes a `temperature` when it expects `log_probs` and `entropy` in place of logits."""

    def answer(*args: Any, temperature: float | None = None, **inputs: Any) -> Any:
        if temperature is None:
            return forward(*args, **inputs)
        if inputs.get("shift_labels") is None:
            inputs["shift_labels"] = next_real_tokens(inputs["input_ids"], inputs.get("attention_mask"))
        return forward(*args, **inputs, scoring=Scoring(("entropy",), temperature))

    return answer


install()
