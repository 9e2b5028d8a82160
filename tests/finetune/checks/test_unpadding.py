from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from logitless.finetune.checks.unpadding import require_unpadding
from logitless.finetune.config import config_from
from logitless.finetune.model.lora import with_empty_lora
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.errors import Unsupported
from tests.finetune.tiny import tiny_llama


class MixingMlp(torch.nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1)


def reason(has_copies=False, change=lambda model: None, **settings):
    config = config_from({"model": "unused", "data": "unused", **settings}, Path("c.yaml"))
    with torch.device("meta"):
        change(model := AutoModelForCausalLM.from_config(tiny_llama(num_hidden_layers=5)))
    with_empty_lora(model, config)
    stack = Stack(model, attention=config.attn_implementation)
    try:
        return require_unpadding(config, config.training, model, stack, has_copies)
    except Unsupported as error:
        return str(error)
    finally:
        assert list(model.model.layers.children()) == stack.layers


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"unpad": False}, "`unpad` is off"),
        ({"attn_implementation": "flex_attention"}, "flex_attention"),
        ({"training": {"neftune_noise_alpha": 5}}, "NEFTune"),
        ({"training": {"train_sampling_strategy": "batch_rebalance"}}, "batch_rebalance"),
        ({"lora": {"use_dora": True}}, "DoRA"),
    ],
)
def test_a_setting_that_may_keep_the_padding_is_named(settings, words):
    assert words in reason(**settings)


def test_copies_matter_only_under_dropout():
    lora = {"lora_dropout": 0.1}
    assert "dropout mask" in reason(has_copies=True, lora=lora)
    assert reason(has_copies=True) is reason(lora=lora) is reason(has_copies=True, lora=lora, task="dpo") is None


def test_a_last_layer_that_differs_is_probed():
    assert "running count" in reason(change=lambda model: setattr(model.model.layers[-1], "mlp", MixingMlp()))
    assert "dropout" in reason(True, lambda model: setattr(model.model.layers[-1].self_attn, "attention_dropout", 0.1))


class NamedLayers(torch.nn.ModuleDict):
    def __getitem__(self, index):
        return list(self.values())[index]


def test_layers_in_a_dictionary_are_all_probed():
    def name_layers(model):
        model.model.layers = NamedLayers({f"layer{at}": each for at, each in enumerate(model.model.layers)})

    assert reason(change=name_layers) is None
