"""verl: `actor_rollout_ref.model.external_lib=logitless.integrations.verl`, beside `use_fused_kernels=True`.

verl imports that module in each worker, and importing it calls `install`.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitless.compat import wrapping
from logitless.compat.verl import BUILD_MODULE
from logitless.hf import FallbackWarning
from logitless.hf.scores import Scoring
from logitless.hf.trainers.trl.trainers import note_noisy_ratios
from logitless.integrations.scoring import keep_own_attention, next_real_tokens
from logitless.integrations.switches import check_options, switch_on
from logitless.ops.head.log_probs import linear_log_probs

_ENGINE, _PATCHES = "verl.workers.engine.fsdp.transformer_impl", "verl.models.transformers.monkey_patch"
_STOCK_HEAD = {"fused_linear_cross_entropy": False}
_options: dict[str, Any] = {}


def install(**options: Any) -> None:
    """Have verl's FSDP engine patch the models that it builds in this process, with these options of `patch`."""
    global _options
    _options = check_options(options)
    head = wrapping.require("verl.utils.experimental.torch_functional", "FusedLinearForPPO").FusedLinearForPPO
    wrapping.require_parameters("verl", head.forward, *inspect.signature(_linear_scores).parameters, exactly=True)
    head.forward = _linear_scores
    engine = wrapping.require(_ENGINE, "FSDPEngine", "apply_monkey_patch")
    wrapping.require(_PATCHES, "patch_forward_with_backends")
    wrapping.require_parameters("verl", engine.apply_monkey_patch, "use_fused_kernels")
    if not hasattr(engine.FSDPEngine, BUILD_MODULE):
        raise wrapping.moved("verl", f"FSDPEngine has no {BUILD_MODULE}")
    wrapping.wrap_once(engine.FSDPEngine, BUILD_MODULE, _patching)


def _linear_scores(
    self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor | None]:
    """Stand in for `FusedLinearForPPO.forward`, in the forwards that verl has written for some models."""
    scores = linear_log_probs(hidden_states, vocab_weights, input_ids, temperature=temperature, outputs=("entropy",))
    return scores.log_probs, scores.entropy


def _patching(build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Patch once the model is built. Until then verl silences warnings, and most ranks make tensors without data."""

    def build_and_patch(self: Any) -> Any:
        if self.model_config.model_type != "language_model":
            return build(self)
        engine, stock = sys.modules[_ENGINE], {"use_fused_kernels": False}
        prepare = engine.apply_monkey_patch
        # Its fused kernels replace the forward of the model's class.
        with wrapping.rebound(engine, "apply_monkey_patch", lambda **given: prepare(**given | stock)):
            model = build(self)
        if self.model_config.use_fused_kernels:
            _fuse(model, self.ulysses_sequence_parallel_size)
        else:
            switch_on(model, _STOCK_HEAD, why_no_head="use_fused_kernels is off")
            warnings.warn("logitless: verl builds the logits without use_fused_kernels=True", FallbackWarning, 1)
        return model

    return build_and_patch


def _fuse(model: Any, sequence_parallel_size: int) -> None:
    # verl's own forwards for vision models also split their inputs over ranks.
    switches = _STOCK_HEAD if hasattr(model.config, "vision_config") else {}
    reason = "verl's own forward for a vision model calls FusedLinearForPPO, which is linear_log_probs"
    if not switch_on(model, switches, why_no_head=reason, options=_options).fused:
        sys.modules[_PATCHES].patch_forward_with_backends(model, use_fused_kernels=True, fused_kernels_backend="torch")
        return
    note_noisy_ratios(model)
    if sequence_parallel_size > 1:
        keep_own_attention(model, "verl's sequence parallelism")
    model.forward = wrapping.wrapped_once(model.forward, _answering)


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
