"""The report says what was gained, what stays stock, and what to do about it."""

import pytest
import torch

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny
from tests.hf.models import with_lora


def test_the_bytes_of_logits_that_were_not_built():
    model = tiny.model().bfloat16()
    report = logitless.patch(model)
    model(**tiny.batch(length=20))
    logitless.token_scores(model, **tiny.batch(length=10))
    model(**tiny.batch(), skip_logits=False)
    row = tiny.BATCH * tiny.VOCAB * 2
    assert (report.skipped_logits_bytes, report.largest_skipped_logits_bytes) == (30 * row, 20 * row)
    assert str(report).splitlines()[-2:] == [
        "  calls    2 fused, 0 fell back, 1 built logits as asked",
        "  saved    24.7 KiB of logits not built, up to 16.5 KiB in one call",
    ]


def test_dora_is_named_with_its_remedy_and_without_peft_s_insides():
    model = with_lora(tiny.model(), target_modules=["q_proj", "lm_head"], use_dora=True)
    with pytest.warns(FallbackWarning, match="plain LoRA is faster"):
        report = logitless.patch(model)
    assert str(report).splitlines()[2:] == [
        "  layers   fused: 5 rms_norm, 2 rope, 2 swiglu",
        "           stock: 2 x Linear: it is a variant of LoRA, DoraLinearVariant (plain LoRA is faster)",
        "             model.layers.*.self_attn.q_proj",
    ]


def test_every_layer_that_stays_stock_is_named():
    report = logitless.patch(with_lora(tiny.model("phi"), target_modules=["q_proj"]), layers=["rms_norm", "rope"])
    names = {reason.partition(":")[0]: names for reason, names in report.stock_layer_names.items()}
    assert names["Linear"] == [f"model.layers.{index}.self_attn.q_proj" for index in range(2)]
    assert "model.final_layernorm" in names["LayerNorm"] and "add 'lora' to `layers`" in str(report)


def test_a_head_whose_calls_all_fell_back_is_not_called_fused():
    _, patched, report = tiny.twins()
    patched.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning), torch.no_grad():
        patched(**tiny.batch())
    assert "head     fell back so far" in str(report) and "route" not in str(report)
