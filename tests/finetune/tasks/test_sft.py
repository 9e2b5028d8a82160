from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Lfm2Config, MambaConfig, MixtralConfig

from logitless.finetune.tasks.sft import IsolationProbe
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

SHAPE = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
FAINT_LEAK = Lfm2Config(
    **SHAPE, **HEADS, layer_types=["conv", "full_attention"], initializer_range=0.02, pad_token_id=None
)
RECURRENT = MambaConfig(vocab_size=512, hidden_size=16, num_hidden_layers=1, state_size=4, initializer_range=0.5)


def test_packed_samples_train_as_separate_ones(configure, tmp_path, capsys, monkeypatch):
    reports = record_reports(monkeypatch)
    write_rows(tmp_path / "rows.jsonl", infill_rows(12))
    for name, packing in (("apart", False), ("packed", True)):
        training = {"output_dir": name, "per_device_train_batch_size": 12}
        printed = succeed(
            configure(training, data="rows.jsonl", eval_fraction=0, max_length=100, packing=packing), capsys
        )
    assert "12 samples packed into 3 rows" in printed and reports[1].fused_calls == 4
    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "packed", key) == pytest.approx(curve(tmp_path / "apart", key), abs=1e-4)


@pytest.mark.parametrize("architecture", [RECURRENT, FAINT_LEAK], ids=["mamba", "lfm2"])
def test_packing_is_refused_for_a_model_that_would_leak(configure, tmp_path, tokenizer, capsys, architecture):
    config = configure(
        model=save_random_model(tmp_path / "m", architecture, tokenizer),
        packing=True,
        lora={"target_modules": ["in_proj"]},
    )
    status, printed = run_train(config, capsys)
    assert status == 1 and "lets a sample see the one before it" in printed
    assert "packing-may-leak" in [each["code"] for each in run_check(config, capsys)[1]]


@pytest.mark.parametrize(
    ("architecture", "leaks"),
    [(tiny_llama(), False), (MixtralConfig(**SHAPE, **HEADS, num_local_experts=4), False), (FAINT_LEAK, True)],
    ids=["llama", "experts", "lfm2"],
)
def test_both_probes_agree_and_leave_no_gradient(architecture, leaks):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(architecture).eval()
    probe, samples = IsolationProbe(SimpleNamespace(model=model, model_wrapped=model), []), torch.arange(24).view(3, 8)
    assert probe.passes_gradient(*samples[1:]) == probe.changes_logits(*samples) == leaks
    assert all(each.grad is None for each in model.parameters())
