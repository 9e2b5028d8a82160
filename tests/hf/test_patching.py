"""`patch` itself: what it takes, what it reports, and vision-language models."""

import pytest
import torch
import transformers

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny


def test_the_report_before_and_after_a_call():
    _, patched, report = tiny.twins("gemma2", final_logit_softcapping=2.0)
    assert isinstance(report, logitless.Report)
    assert (report.fused, report.expected_route, report.route, report.fused_calls) == (True, "torch", None, 0)
    patched(**tiny.batch())
    assert str(report).splitlines() == [
        "logitless: Gemma2ForCausalLM",
        f"  head     fused: linear 32 x {tiny.VOCAB}, soft-cap 2",
        f"  route    torch ({report.route_reason})",
        "  layers   fused: 9 rms_norm, 2 rope, 2 geglu (torch, as the tensors are on cpu)",
        "  unpad    computed 24 of 24 tokens",
        "  calls    1 fused, 0 fell back",
        "  saved    19.8 KiB of logits not built, up to 19.8 KiB in one call",
    ]
    assert "layers=False" in str(logitless.patch(patched, layers=False))


def test_a_model_without_weights_can_be_patched():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config("granite", logits_scaling=4.0))
        assert "scale 0.25" in logitless.patch(model, strict=True).head


def test_a_model_is_found_inside_a_wrapper():
    stock, model = tiny.model(), tiny.model()
    logitless.patch(torch.nn.ModuleDict({"policy": model}))
    tiny.assert_same_step(stock, model)


def test_a_model_without_an_lm_head_stays_stock():
    with pytest.warns(FallbackWarning, match="no output embeddings"):
        assert not logitless.patch(tiny.model().model).fused


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not str"):
        logitless.patch("gpt2")
    with pytest.raises(TypeError, match="Linear does not"):
        logitless.unpatch(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="strict must be True or False, not 'yes'"):
        logitless.patch(tiny.model(), strict="yes")
    with pytest.raises(ValueError, match="LlamaForCausalLM, PhiForCausalLM"):
        logitless.patch(torch.nn.ModuleList([tiny.model(), tiny.model("phi")]))


@pytest.mark.parametrize("family", ["llava", "paligemma"])
def test_a_vision_language_model_with_images(family):
    image_token = 2
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.config("gemma" if family == "paligemma" else "llama").to_dict(),
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        image_token_index=image_token,
        **({"projection_dim": 32} if family == "paligemma" else {}),
    )
    stock, patched = (tiny.fill(transformers.AutoModelForImageTextToText.from_config(config)) for _ in range(2))
    logitless.patch(patched, strict=True)
    inputs = {**tiny.batch(), "pixel_values": torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))}
    inputs["input_ids"][:, :4], inputs["labels"][:, :4] = image_token, -100
    if family == "paligemma":
        inputs["token_type_ids"] = (inputs["labels"] != -100).long()
    _, gradients = tiny.assert_same_step(stock, patched, inputs, tolerance=1e-4)
    assert any("vision" in name for name in gradients)
