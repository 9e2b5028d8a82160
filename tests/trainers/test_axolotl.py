"""Axolotl, with LoRA and a trained copy of the embeddings and the head."""

import pytest

from tests.trainers import runs

PLUGIN = "logitless.integrations.axolotl.LogitlessPlugin"
ALONE = ["axolotl", "train", "config.yaml", "--launcher", "python"]
CONFIG = {
    "base_model": "model",
    "datasets": [{"path": "chat.jsonl", "ds_type": "json", "type": "chat_template"}],
    "dataset_num_proc": 1,
    "dataset_prepared_path": "prepared",
    "output_dir": "out",
    "save_strategy": "no",
    "sequence_len": 128,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "optimizer": "adamw_torch",
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_linear": True,
    "lora_modules_to_save": ["embed_tokens", "lm_head"],
    "lora_mlp_kernel": False,
    "bf16": False,
    "fp16": False,
}
# As in Axolotl's own examples for Liger.
LIGER_KEYS = {
    f"liger_{name}": True for name in ("rope", "rms_norm", "glu_activation", "layer_norm", "fused_linear_cross_entropy")
}
ADAPTERS = ("LoraModel", "ModulesToSaveWrapper")


@pytest.fixture
def folder(tmp_path):
    runs.print_versions("axolotl", "peft", "accelerate")
    return runs.prepare(tmp_path)


def test_alone(folder):
    patched = runs.run(folder, "patched", ALONE, CONFIG | LIGER_KEYS | {"plugins": [PLUGIN]})
    runs.assert_same_training(patched, runs.run(folder, "stock", ALONE, CONFIG), engines=ADAPTERS)


def test_the_options_of_patch(folder):
    patched = runs.run(folder, "patched", ALONE, CONFIG | LIGER_KEYS | {"plugins": [PLUGIN], "logitless": runs.OPTIONS})
    runs.assert_has_options(patched)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_under_fsdp(folder, use_orig_params):
    fsdp = {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
        "state_dict_type": "FULL_STATE_DICT",
        "use_orig_params": use_orig_params,
        **dict.fromkeys(("cpu_ram_efficient_loading", "offload_params", "sync_module_states"), False),
    }
    config = CONFIG | {"fsdp_version": 1, "fsdp_config": fsdp}

    def train(name, settings):
        command = [*runs.two_ranks(), "-m", "axolotl.cli.train", "config.yaml"]
        return runs.run(folder, name, command, settings, ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu")

    patched = train("patched", config | LIGER_KEYS | {"plugins": [PLUGIN, "cpu_fsdp.OnCPU"]})
    stock = train("stock", config | {"plugins": ["cpu_fsdp.OnCPU"]})
    engines = (*ADAPTERS, f"FSDP FULL_SHARD use_orig_params={use_orig_params}")
    runs.assert_same_training(patched, stock, ranks=2, engines=engines)


def plugin_on(model, **keys):
    from axolotl.utils.dict import DictDefault

    from logitless.integrations.axolotl import LogitlessPlugin

    plugin, config = LogitlessPlugin(), DictDefault(keys)
    plugin.register(keys)
    plugin.pre_model_load(config)
    plugin.post_model_load(config, model)
    return model


def test_every_key_of_the_liger_plugin_is_known():
    from axolotl.integrations.liger import LigerArgs

    from logitless.integrations.axolotl import LogitlessArgs

    assert LigerArgs.model_fields.keys() ^ LogitlessArgs.model_fields.keys() == {
        "liger_kernel_impl",
        "liger_lora",
        "logitless",
    }


@pytest.mark.parametrize(
    ("keys", "fused"),
    [({}, True), ({"liger_fused_linear_cross_entropy": False}, False), ({"liger_cross_entropy": True}, False)],
)
def test_the_head_follows_the_keys(keys, fused):
    runs.tiny.assert_same_step(runs.tiny.model(), plugin_on(runs.tiny.model(), **keys), fused=fused)


def test_token_scaling_applies_in_training_only():
    model, batch = plugin_on(runs.tiny.model(), liger_use_token_scaling=True), runs.tiny.batch()
    plain, scaled = (model(**batch, use_token_scaling=asked).loss.item() for asked in (False, True))
    assert model(**batch).loss.item() == scaled < plain / 10
    assert model.eval()(**batch).loss.item() == plain


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"plugins": ["axolotl.integrations.liger.LigerPlugin", PLUGIN]}, "remove that from plugins"),
        ({"liger_glu_activation": True, "tiled_mlp": True}, "set only one"),
        ({"logitless": {"graphs": True, "unpad": False}}, "needs both head and unpad"),
        ({"liger_kernel_impl": "cutile"}, "liger_kernel_impl: cutile"),
        ({"liger_cross_entropy": True, "liger_fused_linear_cross_entropy": True}, "pick one"),
        ({"liger_use_token_scaling": True, "liger_cross_entropy": True}, "token scaling needs the fused head"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        plugin_on(runs.tiny.model(), **keys)
