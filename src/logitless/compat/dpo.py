"""The private parts of TRL's DPOTrainer, for a caller that brings the model, its batches and the reference's scores."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from transformers import Trainer
from trl import DPOTrainer

from logitless.compat.wrapping import rebound


class _BeneathTrl(Trainer):
    """TRL's constructor calls this one, which undoes what that has done to the model and the tokenizer so far."""

    given: contextlib.ExitStack
    given_model: Any

    def __init__(self, model: Any, **arguments: Any) -> None:
        self.given.close()
        super().__init__(model=self.given_model, **arguments)


class ScoredDpoTrainer(DPOTrainer, _BeneathTrl):
    """Each batch must have `ref_chosen_logps` and `ref_rejected_logps`, so there is no reference model or adapter."""

    def __init__(self, model: Any, processing_class: Any, **arguments: Any) -> None:
        self.given_model, self.given = model, contextlib.ExitStack()
        # TRL makes the end token the pad token, which would be saved so, and casts a QLoRA adapter to bf16.
        changed = [(each, "pad_token_id") for each in (model.config.get_text_config(), model.generation_config)]
        changed += [(processing_class, "pad_token")] * (processing_class.pad_token is None)
        changed += [(weight, "data") for weight in model.parameters() if weight.requires_grad]
        for holder, name in changed:
            self.given.callback(setattr, holder, name, getattr(holder, name, None))
        # To a PeftModel it would add a second adapter, and beside any other model it would load a copy.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        module = sys.modules[DPOTrainer.__module__]
        loads = hasattr(module, "create_model_from_path")
        with rebound(module, "create_model_from_path", lambda *_, **__: None) if loads else contextlib.nullcontext():
            super().__init__(inner, processing_class=processing_class, **arguments)
        self.precompute_ref_logps = True

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        """TRL would tell its makers of the run, and of its model's kind and its hardware."""

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """TRL's own also writes a model card to the top of the output folder, over the user's."""
        super(DPOTrainer, self)._save_checkpoint(*arguments, **options)

    def weigh_evaluation(self, weights: Sequence[int]) -> None:
        """Have TRL log the mean of the evaluated batches' metrics under `weights`, in place of their plain mean."""
        for values in getattr(self, "_metrics", {}).get("eval", {}).values():
            if len(values) == len(weights):
                values[:] = [sum(each * weight for each, weight in zip(values, weights, strict=True)) / sum(weights)]
