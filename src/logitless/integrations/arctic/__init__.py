"""ArcticTraining: a recipe with `model.type: liger` gets logitless when its `code:` calls `install`.

The type has to stay `liger`. For any other, the trainer's sequence-parallel loss goes around the model's forward.
"""

import functools
from collections.abc import Callable
from typing import Any

from logitless.compat import wrapping


def install() -> None:
    liger = wrapping.require("arctic_training.model.liger_factory", "LigerModelFactory").LigerModelFactory
    plain = wrapping.require("arctic_training.model.hf_factory", "HFModelFactory").HFModelFactory
    base = wrapping.require("arctic_training.model.factory", "ModelFactory").ModelFactory
    if "create_model" not in vars(liger) or "__call__" not in vars(base):
        raise wrapping.moved("arctic_training", "its factories no longer make a model through create_model")
    liger.create_model = plain.create_model
    wrapping.wrap_once(base, "__call__", functools.partial(_patching, liger))


def _patching(liger: type, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Printing the recipe's line should not wait for transformers.
    from logitless.integrations.switches import switch_on

    def make_and_patch(factory: Any) -> Any:
        config = factory.trainer.config
        if config.model.type != "liger":
            raise ValueError(f"logitless takes the place of model.type: liger, and the recipe has {config.model.type}")
        model = make(factory)
        if isinstance(factory, liger):
            # The tiled MLP has a forward of its own.
            switch_on(model, dict.fromkeys(("swiglu", "geglu"), not config.tiled_mlp_compute))
        return model

    return make_and_patch
