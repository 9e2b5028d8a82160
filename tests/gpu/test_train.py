"""`logitless train` on a GPU, with a model of Qwen2.5-0.5B's shape, against the same run unpatched."""

import gc
import shutil

import pytest
import torch
from transformers import Qwen2Config

from tests.finetune.tiny import (
    LIBRARY,
    MID,
    PRE,
    SUF,
    curve,
    infill_rows,
    record_reports,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    train_tokenizer,
    with_rows_changed,
    write_config,
    write_rows,
)

pytestmark = pytest.mark.gpu

SHAPE = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}
STEPS = 30
TRAINING = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-4,
    "warmup_steps": 10,
    "logging_steps": 1,
    "save_strategy": "no",
}
# The stock model rounds its logits to bf16, whose spacing at a loss between 8 and 16 is 0.06.
TOLERANCE = 0.05


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    architecture = Qwen2Config(**SHAPE, tie_word_embeddings=True, eos_token_id=0, dtype=torch.bfloat16)
    with torch.device("cuda"):
        save_random_model(folder, architecture, train_tokenizer(LIBRARY / "asyncio", vocab_size=8000))
    yield folder
    shutil.rmtree(folder)


def test_bf16_training_takes_the_tuned_route_and_tracks_stock(model_folder, tmp_path, capsys, monkeypatch):
    reports, printed, peak = record_reports(monkeypatch), {}, {}
    for name in ("patched", "stock"):
        settings = {"model": model_folder, "data": LIBRARY / "asyncio", "max_length": 1024, "patch": name == "patched"}
        settings |= {"fim": {"rate": 0}, "cache_dir": "cache", "completions": 0}
        config = write_config(tmp_path, **settings, training=TRAINING | {"output_dir": name})
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        status, printed[name] = run_train(config, capsys)
        assert status == 0, printed[name]
        peak[name] = (torch.cuda.max_memory_allocated() - held) / 2**30
        (tmp_path / name / "model.safetensors").unlink()
    fused, stock = (curve(tmp_path / name) + curve(tmp_path / name, "eval_loss") for name in printed)
    with capsys.disabled():
        print(f"\n{printed['patched']}\n  step  patched    stock")
        for step, ours, theirs in zip([*range(1, STEPS + 1), "before", "after"], fused, stock, strict=True):
            print(f"{step:>6}{ours:>9.4f}{theirs:>9.4f}")
        print(f"Peak memory: {peak['patched']:.1f} GiB patched, {peak['stock']:.1f} GiB stock")

    (report,) = reports
    assert report.fused_calls > STEPS and str(report) in printed["patched"]
    assert "bf16 autocast, on cuda" in printed["patched"]
    if torch.cuda.get_device_capability()[0] == 9 and not torch.version.hip:
        assert report.route == "hopper" and "hopper" in str(report)
    assert fused[-1] < fused[-2] - 1
    assert fused == pytest.approx(stock, abs=TOLERANCE)


def small_model(folder, markers=(), **changes):
    """One shape for the tests below, so that they share their compiled kernels. Its last rows are spare."""
    tokenizer = train_tokenizer(LIBRARY / "asyncio", vocab_size=2000)
    tokenizer.add_tokens(list(markers))
    shape = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "tie_word_embeddings": True}
    return save_random_model(folder, tiny_llama(**shape, **changes), tokenizer)


@pytest.mark.parametrize(
    ("settings", "precision"), [({"packing": True, "lora": {"r": 8}}, "bf16"), ({}, "fp16")], ids=["lora", "fp16"]
)
def test_infill_trains_with_new_markers_under_the_guard(tmp_path, capsys, monkeypatch, settings, precision):
    reports = record_reports(monkeypatch)
    data = {"data": LIBRARY / "asyncio", "fim": {"rate": 1}, "max_length": 256, "cache_dir": "cache", "completions": 1}
    training = TRAINING | {"learning_rate": 3e-3, precision: True}
    config = write_config(tmp_path, model=small_model(tmp_path / "m"), **data, **settings, training=training)
    printed = succeed(config, capsys)
    before, after = curve(tmp_path / "out", "eval_loss")
    assert "added to the tokenizer" in printed and f"{precision} autocast, on cuda" in printed
    assert reports[0].fused_calls > STEPS and after < before - 0.05 and "Completion for" in printed


def test_the_guard_stops_an_explosion(tmp_path, capsys):
    healthy = small_model(tmp_path / "healthy", [PRE, SUF, MID], rms_norm_eps=1e-20)
    model = with_rows_changed(healthy, tmp_path / "m", lambda weight: weight[2000].mul_(1e-8))
    write_rows(tmp_path / "rows.jsonl", infill_rows(16))
    config = write_config(
        tmp_path, model=model, data="rows.jsonl", cache_dir="cache", training=TRAINING | {"learning_rate": 0}
    )
    status, printed = run_train(config, capsys, "--skip-check")
    assert status == 1 and "stopped training at step 3" in printed and f"position 0, the token {PRE!r}" in printed
