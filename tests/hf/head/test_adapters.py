"""PEFT's adapters, with the patch applied before or after them."""

import peft
import pytest
import torch

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny


def lora(**settings):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj"], **settings})


def on_head(**settings):
    return lora(target_modules=["q_proj", "lm_head"], **settings)


def adapted(adapter, patch_first=False, family="llama", **changes):
    """A stock and a patched model with this adapter, and the report."""
    stock, patched = tiny.model(family, **changes), tiny.model(family, **changes)
    report = logitless.patch(patched) if patch_first else None
    stock, patched = (tiny.fill(peft.get_peft_model(model, adapter())).train() for model in (stock, patched))
    return stock, patched, report or logitless.patch(patched)


ADAPTERS = {
    "lora": lora,
    "on the head": on_head,
    "on the head, dropout and rank-stabilised": lambda: on_head(lora_dropout=0.3, use_rslora=True),
    "modules_to_save": lambda: lora(modules_to_save=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[5, 200]),
    "trainable tokens of the head": lambda: lora(trainable_token_indices={"lm_head": [5, 200]}),
    "prompt tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("patch_first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings")
def test_every_trainable_tensor_gets_the_stock_gradient(name, patch_first, tied):
    stock, patched, report = adapted(ADAPTERS[name], patch_first, tie_word_embeddings=tied)
    _, gradients = tiny.assert_same_step(stock, patched)
    assert gradients.keys() == {name for name, each in patched.named_parameters() if each.requires_grad}
    assert report.fused_calls == 1


@pytest.mark.parametrize(("family", "changes"), [("gemma2", {"final_logit_softcapping": 2.0}), ("phi", {})])
def test_lora_on_the_head_comes_before_the_tail(family, changes):
    stock, patched, report = adapted(on_head, family=family, tie_word_embeddings=False, **changes)
    tiny.assert_same_step(stock, patched)
    assert "LoRA as a low-rank term" in report.head


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "ensure_weight_tying"), reason="this PEFT cannot keep tables tied")
def test_saved_tables_that_stay_tied():
    settings = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    stock, patched, report = adapted(lambda: lora(**settings), tie_word_embeddings=True)
    tiny.assert_same_step(stock, patched)
    assert (report.fused_calls, report.head) == (1, "linear 32 x 211") and "not unpadded" not in str(report)


def test_fp32_lora_on_a_bf16_head():
    stock, patched = (tiny.fill(peft.get_peft_model(tiny.model().bfloat16(), on_head())) for _ in range(2))
    logitless.patch(patched)
    _, gradients = tiny.assert_same_step(stock, patched, tolerance=3e-2)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}


def test_two_adapters_at_once():
    stock, patched, _ = adapted(on_head)
    for model in (stock, patched):
        model.add_adapter("second", on_head(r=2, lora_alpha=5))
        model.base_model.set_adapter(["default", "second"])
        tiny.fill(model)
    _, gradients = tiny.assert_same_step(stock, patched)
    assert sum("lm_head" in name for name in gradients) == 4


def assert_same_loss(stock, patched):
    with torch.no_grad():
        output, want = patched(**tiny.batch()), stock(**tiny.batch()).loss
    assert tiny.is_fused(output)
    torch.testing.assert_close(output.loss, want)
    return want.item()


@pytest.mark.parametrize("name", ["on the head", "modules_to_save", "trainable tokens of the head"])
def test_adapters_switched_off_merged_and_unloaded(name):
    stock, patched, report = adapted(ADAPTERS[name])
    with_adapter = assert_same_loss(stock, patched)
    with stock.disable_adapter(), patched.disable_adapter():
        assert assert_same_loss(stock, patched) != pytest.approx(with_adapter, rel=1e-4)
    for model in (stock, patched):
        model.merge_adapter()
    assert assert_same_loss(stock, patched) == pytest.approx(with_adapter)
    with stock.disable_adapter(), patched.disable_adapter():  # This has to unmerge first.
        assert_same_loss(stock, patched)
    assert_same_loss(stock.merge_and_unload(), patched.merge_and_unload())
    assert report.fused_calls == 5


UNFUSABLE = {
    "variant": lambda: on_head(use_dora=True),
    "has a bias": lambda: on_head(lora_bias=True),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM", target_modules=["lm_head"], feedforward_modules=[]),
}


@pytest.mark.parametrize("patch_first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("words", UNFUSABLE)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_other_adapters_on_the_head_stay_stock(words, patch_first):
    with pytest.warns(FallbackWarning, match=words) as caught:
        stock, patched, report = adapted(UNFUSABLE[words], patch_first)
        for _ in range(2):
            tiny.assert_same_step(stock, patched, fused=False)
    assert sum(each.category is FallbackWarning for each in caught) == 1
    assert words in str(report) and report.fused_calls == 0


def test_a_batch_of_mixed_adapters_falls_back():
    stock, patched, _ = adapted(on_head)
    inputs = {**tiny.batch(), "adapter_names": ["default", "__base__"]}
    with pytest.warns(FallbackWarning, match="adapter_names"):
        torch.testing.assert_close(patched.eval()(**inputs).loss, stock.eval()(**inputs).loss)


def test_a_head_that_declines_inside_lora_keeps_the_adapter():
    class Subclass(torch.nn.Parameter):
        pass

    stock, patched, _ = adapted(on_head)
    linear = patched.get_output_embeddings().base_layer
    linear.weight = Subclass(linear.weight.data, requires_grad=False)
    with pytest.warns(FallbackWarning, match="weight is a Subclass"):
        tiny.assert_same_step(stock, patched, fused=False)


def test_context_aware_prompt_tuning_reads_logits():
    def adapter():
        tokens = {"cpt_token_ids": [3, 4, 5, 6], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
        return peft.CPTConfig(task_type="CAUSAL_LM", **tokens)

    with pytest.warns(FallbackWarning, match="context-aware"):
        stock, patched, _ = adapted(adapter)
    tiny.assert_same_step(stock, patched, fused=False)
    with pytest.raises(AttributeError, match="skip_logits=False"):
        adapted(adapter, patch_first=True)[1](**tiny.batch())
