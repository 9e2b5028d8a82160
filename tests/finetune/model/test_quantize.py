"""`quantize: nf4` trains what stock QLoRA does, and the commands afterwards use the same base."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen3MoeConfig

from logitless.finetune.after.saved import Loading, Saved
from tests.finetune.after.commands import command, logits, refusal
from tests.finetune.tiny import (
    curve,
    infill_rows,
    record_reports,
    run_check,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    write_rows,
)

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.usefixtures("no_plot")
LORA = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}


def in_four_bits(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map={"": "cpu"})
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(scope="module")
def dense(tmp_path_factory, tokenizer):
    """It has no spare rows for the markers."""
    architecture = tiny_llama(vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.1)
    return save_random_model(tmp_path_factory.mktemp("dense"), architecture, tokenizer)


@pytest.fixture(scope="module")
def stored(tmp_path_factory, dense, tokenizer):
    in_four_bits(dense).save_pretrained(folder := tmp_path_factory.mktemp("stored"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def qlora(configure, dense, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", infill_rows(16))
    held = write_rows(tmp_path / "held.jsonl", infill_rows(20)[16:])
    settings = {"model": dense, "data": data, "eval_data": held, "eval_fraction": None, "quantize": "nf4", "lora": LORA}
    return lambda **changes: configure(**settings | changes)


def test_it_trains_as_the_stock_model_does_on_a_4_bit_checkpoint(qlora, stored, tmp_path, capsys, monkeypatch):
    reports, out = record_reports(monkeypatch), tmp_path / "out"

    def run(evaluate=True, **changes):
        printed = succeed(qlora(**changes, training={"eval_on_start": evaluate}), capsys, "--overwrite")
        return curve(out) + curve(out, "grad_norm"), printed.partition(" parameters, ")

    # An evaluation comes first, at which bitsandbytes would repack the weights on such a CPU.
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    got, (sizes, _, rest) = run()
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: False)
    want, _ = run(model=stored, quantize=None, patch=False, evaluate=False)
    unquantized, (dense_sizes, _, _) = run(quantize=None)
    assert got == pytest.approx(want, rel=1e-4) and got != pytest.approx(unquantized, rel=1e-3)
    assert reports[0].fused_calls and rest.startswith("4-bit and float32 weights")
    assert sizes.split()[-1] == dense_sizes.split()[-1]


def test_eval_and_merge_use_the_base_as_it_was_trained_on(qlora, dense, tmp_path, capsys):
    succeed(qlora(), capsys)
    out, held = tmp_path / "out", tmp_path / "held.jsonl"

    def loss(model, *flags):
        return json.loads(command(capsys, "eval", model, held, "--json", *flags).out)["loss"]

    trained = curve(out, "eval_loss")[-1]
    assert loss(out) == pytest.approx(trained, rel=1e-5)
    assert loss(out, "--unquantized") != pytest.approx(trained, rel=1e-4)
    for flags, base in (((), in_four_bits(dense)), (["--unquantized"], AutoModelForCausalLM.from_pretrained(dense))):
        shutil.rmtree(merged := tmp_path / "merged", ignore_errors=True)
        command(capsys, "merge", out, merged, *flags)
        model = AutoModelForCausalLM.from_pretrained(merged)
        assert not hasattr(model.config, "quantization_config") and loss(merged) == pytest.approx(loss(out, *flags))
        base.resize_token_embeddings(model.config.vocab_size, mean_resizing=False)
        torch.testing.assert_close(logits(model), logits(PeftModel.from_pretrained(base, out)), rtol=0, atol=1e-4)


def test_a_run_resumes_only_on_the_same_base(qlora, tmp_path, capsys):
    constant = {"lr_scheduler_type": "constant"}
    succeed(qlora(training=constant), capsys)
    whole = curve(tmp_path / "out")
    succeed(qlora(training=constant | {"max_steps": 2}), capsys, "--overwrite")
    status, printed = run_train(qlora(quantize=None, training=constant), capsys, "--resume")
    assert status == 1 and "quantize (nf4, now None)" in printed
    succeed(qlora(training=constant), capsys, "--resume")
    assert curve(tmp_path / "out") == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantize": "fn4"}, "quantize must be 'nf4'"),
        ({"engine": "zero3"}, "ZeRO-3 would shard it"),
        ({"engine": "fsdp"}, "FSDP would shard it"),
        ({"training": {"deepspeed": {"zero_optimization": {"stage": 3}}}}, "ZeRO-3 would shard it"),
    ],
)
def test_an_impossible_setting_is_named(qlora, capsys, changes, message):
    assert message in refusal(capsys, "check", qlora(**changes))


def test_a_4_bit_checkpoint_has_the_limits_of_quantize(configure, stored, capsys):
    assert "FSDP would shard it" in refusal(capsys, "check", configure(model=stored, lora={}, engine="fsdp"))
    assert "'pissa' cannot be" in refusal(capsys, "check", configure(model=stored, lora={"init_lora_weights": "pissa"}))


def test_4_bit_weights_need_lora(configure, dense, stored, capsys):
    assert "needs `lora`" in refusal(capsys, "check", configure(model=dense, quantize="NF4"))
    assert "stored as nf4, in which weights cannot train" in refusal(capsys, "check", configure(model=stored))


def test_a_checkpoint_that_is_quantised_in_another_way_is_named(qlora, stored, tmp_path, capsys):
    assert run_check(qlora(model=stored), capsys)[0] == 0
    file = shutil.copytree(stored, tmp_path / "fp4") / "config.json"
    file.write_text(file.read_text().replace('"nf4"', '"fp4"'))
    assert "the model is stored as fp4" in refusal(capsys, "check", qlora(model=file.parent))


def test_experts_that_stay_as_they_are_are_reported(qlora, tokenizer, tmp_path, capsys):
    shape = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    architecture = Qwen3MoeConfig(**shape, vocab_size=512, num_hidden_layers=1, num_attention_heads=4)
    moe = save_random_model(tmp_path / "moe", architecture, tokenizer)
    in_four_bits(moe).save_pretrained(moe)  # bitsandbytes' own loading leaves the experts out.
    findings = run_check(qlora(model=moe, lora={"target_modules": ["q_proj"]}), capsys)[1]
    assert ["experts" in each["message"] for each in findings if each["code"] == "not-quantized"] == [True]
    assert "not-quantized" not in [each["code"] for each in run_check(qlora(), capsys)[1]]


def test_a_merge_in_fp32_does_not_round_a_bf16_base_as_it_decodes_it(qlora, tokenizer, tmp_path, capsys):
    architecture = tiny_llama(hidden_size=64, initializer_range=0.1, dtype="bfloat16")
    succeed(qlora(model=save_random_model(tmp_path / "narrow", architecture, tokenizer)), capsys)
    command(capsys, "merge", tmp_path / "out", tmp_path / "merged", "--dtype", "float32")
    merged, adapter = (logits(Saved(Loading(str(tmp_path / name))).load()) for name in ("merged", "out"))
    torch.testing.assert_close(merged, adapter, rtol=0, atol=1e-4)
