"""Find out, on a model with no weights, whether every batch of a run will be unpadded."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from logitless.finetune.config import Config
from logitless.finetune.model.lora import lora_config
from logitless.hf.backbone.batch import Form
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.backbone.unpad import find_recipe
from logitless.hf.errors import Unsupported
from logitless.hf.snapshot import Memo

_LEAST_LAYERS = 2


def require_unpadding(config: Config, training: dict[str, Any], model: Any, stack: Stack, has_copies: bool) -> None:
    """Raise `Unsupported` if some batch may be computed whole. With `has_copies` one may hold a sample twice."""
    lora, decoder = lora_config(config), model.get_decoder()
    obstacles = {
        "`unpad` is off": not config.unpad,
        f"an unpadded batch is estimated only for sdpa, and attention is {stack.attention}": stack.attention != "sdpa",
        "the model returns attention weights": model.config.output_attentions,
        # Recurrent layers have them too. The probe would refuse those as well, but may take half a minute to.
        "the model has convolutions over tokens": any(isinstance(each, nn.Conv1d) for each in decoder.modules()),
        "NEFTune hooks the embedding": training.get("neftune_noise_alpha") is not None,
        "batch_rebalance changes the batches' sizes": training.get("train_sampling_strategy") == "batch_rebalance",
        # The model here has no DoRA, which reads the weights, and PEFT adds aLoRA's hooks only during a call.
        "the adapter is DoRA or aLoRA": lora and (lora.use_dora or getattr(lora, "alora_invocation_tokens", None)),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise Unsupported(reason)
    with _first_layers(decoder, stack):
        try:
            recipe = find_recipe(model, _form(config, stack.config), Memo())
        except Unsupported as error:
            raise Unsupported(f"the model is not unpadded, as {error}") from error
    if has_copies and recipe.has_dropout and not (config.task == "dpo" and config.dpo.disable_dropout):
        raise Unsupported("a batch may have copies of a sample, and each needs its own dropout mask")


def _form(config: Config, architecture: Any) -> Form:
    """Describe the calls that the task's trainer makes."""
    switches: dict[str, bool] = {}
    if config.task == "dpo":
        weight = config.dpo.router_aux_loss_coef
        if getattr(architecture, "router_aux_loss_coef", 0) if weight is None else weight:
            switches["output_router_logits"] = True
        switches["use_cache"] = False
    return Form(embeds=False, mask=True, positions=False, packed=False, switches=tuple(switches.items()))


@contextlib.contextmanager
def _first_layers(decoder: nn.Module, stack: Stack) -> Iterator[None]:
    """Take out the last layers, as far as each repeats an earlier one. Probing them all takes seconds."""
    kinds = [(shape, _settings(layer)) for shape, layer in zip(stack.shapes, stack.layers, strict=True)]
    count = max(_LEAST_LAYERS, 1 + max(map(kinds.index, kinds)))
    lists = [each for each in decoder.children() if isinstance(each, nn.ModuleList | nn.ModuleDict)]
    is_alone = [list(each.children()) for each in lists] == [stack.layers]  # Or others may run between the layers.
    if not is_alone or not isinstance(layers := lists[0], nn.ModuleList):
        yield
        return
    del layers[count:]
    try:
        yield
    finally:
        layers.extend(stack.layers[count:])


def _settings(layer: nn.Module) -> list[Any]:
    """List the class and the plain attributes of each of a layer's modules, but for the layer's own number."""
    plain = int, float, str, type(None)
    return [
        (
            type(module),
            {name: each for name, each in vars(module).items() if isinstance(each, plain)} | {"layer_idx": 0},
        )
        for module in layer.modules()
    ]
