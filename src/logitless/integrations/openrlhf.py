"""OpenRLHF: `python -m logitless.integrations.openrlhf train_ppo_ray ...` in place of `-m openrlhf.cli.train_ppo_ray`.

`Actor.forward` still packs the samples and puts the results back in their places. But its model is asked for scores,
and these travel in the place of the logits to the two functions that would have computed them.
"""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from logitless.compat import wrapping
from logitless.hf.head.outputs import SkippedLogits
from logitless.hf.scores import TokenScores, token_scores
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl.trainers import note_noisy_ratios
from logitless.integrations.scoring import keep_own_attention, next_real_tokens
from logitless.integrations.switches import check_options, switch_on
from logitless.ops.checks import IGNORE_INDEX

_MODULE = "logitless.integrations.openrlhf"
_COMMANDS = ("train_ppo_ray", "train_sft", "train_dpo")
_ARGUMENTS = ("sequences", "action_mask", "attention_mask", "return_logprobs", "return_entropy", "ring_attn_group")
_options: dict[str, Any] = {}


def main() -> None:
    # DeepSpeed's launcher puts its --local_rank first.
    command = next((each for each in sys.argv[1:3] if each in _COMMANDS), None)
    if command is None:
        sys.exit(f"usage: python -m {_MODULE} {'|'.join(_COMMANDS)} [OpenRLHF's arguments]")
    if find_spec("openrlhf") is None:
        sys.exit("logitless: OpenRLHF is not installed in this environment: pip install openrlhf")
    sys.argv.remove(command)
    importlib.import_module(_MODULE).install()  # Under its own name, which is how Ray's workers must find it.
    runpy.run_module(f"openrlhf.cli.{command}", run_name="__main__", alter_sys=True)


def install(**options: Any) -> None:
    """Patch each `Actor` made from now on with these options of `patch`: here, and wherever a strategy is sent."""
    global _options
    _options = check_options(options)
    names = "Actor", "log_probs_from_logits", "compute_entropy", "unpad_and_slice_tensor"
    module = wrapping.require("openrlhf.models.actor", *names)
    wrapping.require_parameters("openrlhf", module.Actor.forward, *_ARGUMENTS)
    wrapping.wrap_once(module.Actor, "__init__", _patching)
    wrapping.wrap_once(module.Actor, "forward", functools.partial(_scoring, module))
    wrapping.wrap_once(module, "log_probs_from_logits", functools.partial(_reading, "log_probs"))
    wrapping.wrap_once(module, "compute_entropy", functools.partial(_reading, "entropy"))
    strategy = wrapping.require("openrlhf.utils.deepspeed", "DeepspeedStrategy").DeepspeedStrategy
    wrapping.wrap_once(strategy, "__init__", _carrying_install)


class _Install:
    """Calls `install` where it is unpickled. Each of Ray's workers is sent the strategy before it makes its model."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (_options,)


def _arrive(options: dict[str, Any]) -> _Install:
    install(**options)
    return _Install()


def _carrying_install(original: Callable[..., None]) -> Callable[..., None]:
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.logitless = _Install()

    return construct


def _patching(original: Callable[..., None]) -> Callable[..., None]:
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_liger_kernel", None)
        original(self, *args, **kwargs)
        switch_on(self.model, {}, options=_options)

    return construct


class _Scored(SkippedLogits):
    """Carries the scores. They are fp32 and have seen the temperature, so the two steps that do that change nothing."""

    def __init__(self, scores: TokenScores) -> None:
        self.log_probs, self.entropy = scores.log_probs, scores.entropy

    def to(self, dtype: torch.dtype) -> "_Scored":
        return self

    def div_(self, temperature: float) -> "_Scored":
        return self


def _reading(name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def read(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(logits, name) if isinstance(logits, _Scored) else original(logits, *args, **kwargs)

    return read


class _WithModel:
    """An actor whose `model` is another callable, for one call."""

    def __init__(self, actor: Any, model: Callable[..., Any]) -> None:
        self.actor, self.model = actor, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.actor, name)


def _scoring(module: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given, patched = signature.bind(self, *args, **kwargs).arguments, patched_within(self.model)
        if patched is None or (given.get("action_mask") is None and not given.get("return_logprobs")):
            return original(self, *args, **kwargs)
        if not state_of(patched).shifts_labels():
            state_of(patched).report.fall_back("OpenRLHF shifts labels that this model takes as aligned")
            return original(self, *args, **kwargs)
        if given.get("action_mask") is not None:
            note_noisy_ratios(patched)
        attention_mask, group = given.get("attention_mask"), given.get("ring_attn_group")
        labels = _labels(given["sequences"], attention_mask, given.get("action_mask"))
        if self.packing_samples:
            if group is not None:
                keep_own_attention(patched, "OpenRLHF's ring attention")
            labels = module.unpad_and_slice_tensor(labels, attention_mask, group)[0]
        options = {"temperature": self.temperature, "outputs": ("entropy",) if given.get("return_entropy") else ()}

        def model(input_ids: Tensor, **inputs: Any) -> Any:
            scores = token_scores(self.model, input_ids=input_ids, shift_labels=labels, **options, **inputs)
            return MoeCausalLMOutputWithPast(
                aux_loss=scores.aux_loss, logits=_Scored(scores), router_logits=scores.router_logits
            )

        return original(_WithModel(self, model), *args, **kwargs)

    return forward


def _labels(sequences: Tensor, attention_mask: Tensor | None, action_mask: Tensor | None) -> Tensor:
    """Return the next tokens [rows, length] that count. `action_mask` [rows, actions] belongs to the last of them."""
    labels = next_real_tokens(sequences, attention_mask)
    if action_mask is None:
        return labels
    is_action = F.pad(action_mask != 0, (labels.shape[1] - 1 - action_mask.shape[1], 1))
    return torch.where(is_action, labels, IGNORE_INDEX)


if __name__ == "__main__":
    main()
