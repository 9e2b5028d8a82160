"""`logitless train` on a GPU, with a model of Qwen2.5-0.5B's shape, against the same run unpatched."""

import gc
import shutil

import pytest
import torch
from transformers import Qwen2Config

from tests.finetune.tiny import (
    LIBRARY,
    curve,
    record_reports,
    run_train,
    save_random_model,
    train_tokenizer,
    write_config,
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
