"""Calls that cannot be unpadded get the stock result, and the report says why."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logitless.hf import token_scores
from tests.hf import tiny
from tests.hf.backbone.batches import assert_steps_aside, assert_unpadded, packed, padded, twins


@pytest.fixture(scope="module")
def llama():
    return twins()


def test_a_mask_switches_the_boundaries_of_a_packed_row_off(llama):
    inputs = packed("abc de")
    masked = {**inputs, "attention_mask": torch.ones(1, 5, dtype=torch.int64)}
    apart = assert_unpadded(*llama, inputs)
    assert assert_steps_aside(*llama, "an attention_mask switches the boundaries", masked).loss != apart.loss


def test_so_does_a_cache_unless_checkpointing_or_the_call_turns_it_off():
    models, inputs = twins(use_cache=True), packed("abc de")
    assert_steps_aside(*models, "the stock model attends across", inputs)
    assert_unpadded(*models, {**inputs, "use_cache": False})
    for model in models[:2]:
        model.gradient_checkpointing_enable()
    assert_unpadded(*models, inputs)


@pytest.mark.parametrize("position", [(3, 2), (1, 9)], ids=["the first token after padding", "a label on padding"])
def test_a_label_that_reads_padding(llama, position):
    inputs = padded()
    inputs["labels"][position] = 5
    assert_steps_aside(*llama, "predicted from a padded position", inputs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attention_mask": torch.ones(5, 1, 14, 14, dtype=torch.bool)}, "attention_mask is not a plain tensor"),
        ({"attention_mask": padded()["attention_mask"] * 2}, "other values than 0 and 1"),
        ({"attention_mask": padded()["attention_mask"] * 0.5}, "other values than 0 and 1"),
        ({"use_cache": True}, "cache"),
        ({"output_attentions": True}, "attention weights"),
        ({"pixel_values": torch.zeros(1)}, "passes pixel_values"),
        ({"is_causal": False}, "not causal"),
    ],
    ids=["4-D mask", "numbered mask", "fractions", "use_cache", "attentions", "images", "bidirectional"],
)
def test_inputs_that_the_plan_does_not_cover(llama, change, reason):
    assert_steps_aside(*llama, reason, {**padded(), **change})


def test_a_cache_that_is_passed_is_filled(llama):
    cache = transformers.DynamicCache()
    llama[1](**padded(), past_key_values=cache)
    assert cache.get_seq_length() == 14


def test_positions_with_three_axes():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 2}
    text = tiny.config("qwen2_vl_text", rope_parameters=rope).to_dict()
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    models = twins(lambda _: transformers.Qwen2VLForConditionalGeneration(config))
    assert_unpadded(*models)
    positions = (torch.arange(14) // torch.tensor([7, 2, 1])[:, None, None]).expand(3, 5, 14)
    assert_steps_aside(*models, "position_ids is not a plain tensor", {**padded(), "position_ids": positions})


def test_padding_inside_a_window():
    models = twins(family="mistral", sliding_window=4)
    inputs = padded("ab..cdef", "ghijklmn")
    assert_steps_aside(*models, "and no position_ids", inputs)
    assert_steps_aside(*models, "sliding window", {**inputs, "position_ids": torch.arange(8)[None]})


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_a_forward_that_makes_its_own_mask_or_positions_for_some_batches(name):
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **inputs):
            if (input_ids == ord("X")).any():
                inputs[name] = (input_ids != ord("X")).long()
            return super().forward(input_ids, **inputs)

    models = twins(lambda model: Own(model.config))
    assert_unpadded(*models)
    assert_steps_aside(*models, f"makes its own {name}", padded("aXcdefg", "aXcd..."))


@pytest.mark.parametrize("dropout", ["attention", "lora"])
def test_copies_of_a_row_get_their_own_dropout_masks(dropout):
    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.3))

    _, model, report = twins(attention_dropout=0.3) if dropout == "attention" else twins(adapt)
    inputs = padded("abcdefgh", "abcdefgh")
    assert not torch.equal(*token_scores(model, **inputs).log_probs)
    assert torch.equal(*token_scores(model.eval(), **inputs).log_probs) and report.unpadded_calls == 1


def test_a_flattening_collator_s_edges(llama):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    assert_unpadded(*llama, collator([{"input_ids": [5, 6, 7, 8]}, {"input_ids": [5, 6, 9]}]), 5)


def test_neftune_scales_its_noise_by_the_stock_batch():
    from transformers.integrations.neftune import neftune_post_forward_hook

    def add_noise(model):
        model.model.embed_tokens.neftune_noise_alpha = 5.0
        model.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)

    assert_steps_aside(*twins(add_noise), "neftune watches model.embed_tokens")


@pytest.mark.parametrize("name", ["model", "model.layers.1"])
def test_a_hook_that_comes_later_gets_the_stock_call_while_it_lasts(llama, name):
    def centre(module, args, output):
        hidden = output if torch.is_tensor(output) else output.last_hidden_state
        hidden.sub_(hidden.detach().mean(1, keepdim=True))

    assert_unpadded(*llama)
    with (
        llama[0].get_submodule(name).register_forward_hook(centre),
        llama[1].get_submodule(name).register_forward_hook(centre),
    ):
        assert_steps_aside(*llama, f"watches {name}")
    assert_unpadded(*llama)


def test_attention_that_is_replaced_later_as_sequence_parallelism_does(monkeypatch):
    models, sdpa = twins(), F.scaled_dot_product_attention
    assert_unpadded(*models)
    with monkeypatch.context() as patcher:
        patcher.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: 2 * sdpa(*args, **kwargs))
        assert_steps_aside(*models, "scaled_dot_product_attention was replaced")
    for table in (ALL_ATTENTION_FUNCTIONS._local_mapping, ALL_ATTENTION_FUNCTIONS._global_mapping):
        assert_unpadded(*models)
        with monkeypatch.context() as patcher:
            patcher.setitem(table, "sdpa", lambda *args, **kwargs: sdpa_attention_forward(*args, **kwargs))
            assert_steps_aside(*models, "its attention function is from")


def test_a_compiled_model_or_layer():
    stock, patched, report = twins(num_hidden_layers=1)
    assert_unpadded(stock, patched, report)
    got = torch.compile(patched, backend="eager", fullgraph=True)(**padded())
    torch.testing.assert_close(got.loss, stock(**padded()).loss)
    assert "the call is compiled" in str(report) and report.unpadded_calls == 1
    patched.model.layers[0].compile(backend="eager")
    assert_steps_aside(stock, patched, report, "model.layers.0 is compiled")


def test_a_replica_of_data_parallel():
    stock, patched, report = twins()
    assert_unpadded(stock, patched, report)
    replica = patched._replicate_for_data_parallel()
    torch.testing.assert_close(replica(**padded()).loss, stock(**padded()).loss)
    assert report.padded_calls == {"the model is a replica of nn.DataParallel": 1}
