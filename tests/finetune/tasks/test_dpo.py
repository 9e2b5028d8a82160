import json
import math
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FalconConfig

from logitless.finetune.config import read_config
from logitless.finetune.data.samples import shared_length
from logitless.finetune.errors import InputError
from logitless.finetune.tasks.dpo_options import LOSSES, SMOOTHED
from tests.finetune.after.commands import command, logits, random_adapter, refusal
from tests.finetune.chats import assistant, user
from tests.finetune.tiny import (
    curve,
    record_reports,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    with_rows_changed,
    write_rows,
)

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.usefixtures("no_plot")

LN2 = pytest.approx(math.log(2), abs=1e-5)
PLAIN = [
    {"prompt": f"import n{n} as", "chosen": f" json{n % 3}", "rejected": " not this" * (n % 4 + 1)} for n in range(12)
]
CHATS = [{key: [(user if key == "prompt" else assistant)(text)] for key, text in row.items()} for row in PLAIN]
LORA = {"r": 4, "target_modules": "all-linear"}
IN_ORDER = {"train_sampling_strategy": "sequential"}


@pytest.fixture
def dpo(configure, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", mock.Mock())

    def write(training=(), rows=PLAIN, **changes):
        data = {"data": write_rows(tmp_path / "pairs.jsonl", rows), "eval_fraction": None}
        data["eval_data"] = write_rows(tmp_path / "held.jsonl", rows[:5])
        return configure(training, task="dpo", **data | changes)

    return write


def stock_run(folder, model, tokenizer, rows, **options):
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1} | IN_ORDER
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    args = trl.DPOConfig(str(folder / "stock"), per_device_eval_batch_size=5, **settings | plain | options)
    data = {"train_dataset": Dataset.from_list(rows), "eval_dataset": Dataset.from_list(rows[:5])}
    trainer = trl.DPOTrainer(model, args=args, processing_class=AutoTokenizer.from_pretrained(tokenizer), **data)
    trainer.train()
    trainer.evaluate()
    return trainer.state.log_history


def assert_as_stock(out, history, keys=("loss", "grad_norm", "rewards/margins")):
    for key in keys:
        assert curve(out, key) == pytest.approx([each[key] for each in history if key in each], abs=2e-4, rel=2e-4), key
    for key in ("eval_loss", "eval_rewards/accuracies", "eval_rewards/margins"):
        assert curve(out, key)[-1] == pytest.approx(history[-1][key], abs=2e-4, rel=2e-4), key


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PLAIN, {}),
        (CHATS, {"beta": 0.3, "ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"}),
        (CHATS, {"loss_type": ["robust", "ipo"], "loss_weights": [1, 0.01], "label_smoothing": 0.1}),
    ],
)
def test_the_losses_are_stock_trls(dpo, tmp_path, model_folder, capsys, monkeypatch, rows, options):
    reports = record_reports(monkeypatch)
    printed = succeed(dpo(IN_ORDER, rows, dpo=options, completions=2), capsys)
    assert reports[0].fused_calls and not reports[0].fallbacks and reports[0].tokens_computed < reports[0].tokens_given
    assert "chosen wins" in printed and "not this" not in printed and "12 pairs" in printed
    assert not trl.trainer.base_trainer.send_telemetry.called
    out = tmp_path / "out"
    assert AutoTokenizer.from_pretrained(out).pad_token is None and not (out / "README.md").exists()
    assert json.loads((out / "config.json").read_text()).get("pad_token_id") is None
    stock = AutoModelForCausalLM.from_pretrained(model_folder)
    assert_as_stock(out, stock_run(tmp_path, stock, model_folder, rows, **options))


def test_trl_has_each_loss_that_the_config_takes(dpo, capsys):
    options = {"loss_type": list(LOSSES), "label_smoothing": 0.1}
    assert set(SMOOTHED) < set(LOSSES) and "Saved" in succeed(dpo({"max_steps": 1}, dpo=options), capsys)


def test_an_earlier_adapter_is_the_reference(dpo, tmp_path, model_folder, capsys):
    earlier = tmp_path / "sft"
    random_adapter(AutoModelForCausalLM.from_pretrained(model_folder), earlier, target_modules="all-linear")
    succeed(dpo(IN_ORDER, model=earlier), capsys)
    assert curve(tmp_path / "out")[0] == LN2 and not list(tmp_path.glob("out/**/ref"))
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), earlier, is_trainable=True)
    assert_as_stock(tmp_path / "out", stock_run(tmp_path, stock, model_folder, PLAIN))


@pytest.mark.parametrize("lora", [None, LORA | {"lora_dropout": 0.1, "bias": "all", "trainable_token_indices": [0, 7]}])
def test_the_reference_is_the_start_whatever_trains_and_after_a_resume(dpo, tmp_path, tokenizer, capsys, lora):
    model = save_random_model(tmp_path / "model", tiny_llama(attention_dropout=0.1, attention_bias=True), tokenizer)
    training, out = (
        {"max_steps": 2, "per_device_train_batch_size": 2, "lr_scheduler_type": "constant"},
        tmp_path / "out",
    )
    config = dpo(training, model=model, **({"lora": lora} if lora else {}))
    succeed(config, capsys, "--set", "training.max_steps=8", "--set", "training.output_dir=whole")
    succeed(config, capsys)
    (scores,) = (
        each for key, each in load_file(out / "checkpoint-2/reference_scores.safetensors").items() if "train" in key
    )
    assert int(scores.isfinite().all(1).sum()) == 4  # The other rows are scored on resuming, by the starting weights.
    succeed(config, capsys, "--resume", "--set", "training.max_steps=8")
    assert curve(out)[0] == LN2 == curve(out, "eval_loss")[0] and curve(out)[-1] < 0.69
    assert curve(out) == pytest.approx(curve(tmp_path / "whole"), abs=1e-5)
    assert "dpo: beta (0.1, now 0.2)" in run_train(config, capsys, "--resume", "--set", "dpo.beta=0.2")[1]


def test_a_resumed_run_scores_nothing_again(dpo, tmp_path, capsys, monkeypatch):
    config = dpo({"save_steps": 2}, data=[{"path": "pairs.jsonl", "weight": 0.5}])
    succeed(config, capsys)
    weights = load_file(tmp_path / "out/model.safetensors")
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    monkeypatch.setattr("logitless.finetune.tasks.dpo.Reference.log_probs", None)
    assert "Resuming" in succeed(config, capsys, "--resume")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights, atol=0, rtol=0)


@pytest.mark.parametrize("drop_last", [False, True])
def test_every_row_that_a_weighted_run_comes_to_has_been_scored(dpo, tmp_path, capsys, drop_last):
    training = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    rows = [row | {"prompt": f"{n} {row['prompt']}"} for n in range(2) for row in PLAIN]
    config = dpo(training | {"dataloader_drop_last": drop_last}, rows, data=[{"path": "pairs.jsonl", "weight": 0.3}])
    succeed(config, capsys, "--set", "training.learning_rate=0")
    assert curve(tmp_path / "out") == [LN2] * 3


def test_dropout_that_is_read_from_the_config_is_off_and_is_saved_as_it_was(dpo, tmp_path, tokenizer, capsys):
    shape = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = save_random_model(tmp_path / "falcon", FalconConfig(**shape, hidden_dropout=0.5), tokenizer)
    succeed(dpo({"learning_rate": 0, "max_steps": 2}, model=model), capsys)
    assert curve(tmp_path / "out") == [LN2] * 2
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_dropout"] == 0.5


def test_what_the_model_rules_out_is_named_by_the_check(dpo, capsys):
    assert "has no routers" in refusal(capsys, "check", dpo(dpo={"router_aux_loss_coef": 0.1}))
    assert "ignores LoRA on the head" in refusal(
        capsys, "check", dpo(patch=False, lora={"target_modules": ["lm_head"]})
    )


def test_qlora_in_bf16_keeps_its_adapter_in_fp32(dpo, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    succeed(dpo({"bf16": True, "max_steps": 1}, lora=LORA, quantize="nf4"), capsys)
    assert {each.dtype for each in load_file(tmp_path / "out/adapter_model.safetensors").values()} == {torch.float32}
    assert curve(tmp_path / "out", "eval_loss")[0] == LN2


def test_the_guard_names_the_pair_and_its_side(dpo, tmp_path, model_folder, tokenizer, capsys):
    (odd,) = tokenizer.encode("~")
    model = with_rows_changed(model_folder, tmp_path / "model", lambda table: table[odd].fill_(torch.nan))
    rows = [*PLAIN[:6], {"prompt": "a", "chosen": "b", "rejected": "~ c"}, *PLAIN[6:]]
    status, printed = run_train(dpo(rows=rows, model=model), capsys, "--skip-check")
    assert status == 1 and "pairs.jsonl, line 7 (rejected)" in printed


def test_the_guard_lets_hard_pairs_follow_learnt_ones_also_after_a_resume(dpo, tmp_path, capsys):
    """Under the hinge a pair that is won has no gradient, so the median norm is 0."""
    rows = [PLAIN[0]] * 12 + [{"prompt": f"{n}", "chosen": f" not this {n}", "rejected": " json0"} for n in range(4)]
    training = IN_ORDER | {"per_device_train_batch_size": 1, "lr_scheduler_type": "constant", "max_steps": 8}
    config = dpo(training, rows, dpo={"loss_type": "hinge", "beta": 2})
    succeed(config, capsys)
    succeed(config, capsys, "--resume", "--set", "training.max_steps=16")
    norms = curve(tmp_path / "out", "grad_norm")
    assert not any(norms[8:12]) and min(norms[12:15]) > 10


def test_check_shows_a_pair_and_eval_ranks_them(dpo, tmp_path, capsys):
    config, out = dpo({"max_steps": 12}, CHATS, lora=LORA), tmp_path / "out"
    shown = command(capsys, "check", config, "--row", "pairs.jsonl:8").out
    assert re.search(r"(?s)line 8 \(chosen, for training\).* json1.*line 8 \(rejected, for training\)", shown)
    assert re.search(r"(?s)line 1 \(chat: chosen answer\).*\[\[ json0</turn>.*rejected answer.*\[\[ not this", shown)
    succeed(config, capsys)
    pairs = json.loads(command(capsys, "eval", out, tmp_path / "pairs.jsonl", "--json").out)
    tokenizer, model, losses = AutoTokenizer.from_pretrained(out), AutoPeftModelForCausalLM.from_pretrained(out), []
    for row, side in ((row, side) for row in CHATS for side in ("chosen", "rejected")):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(row["prompt"] + row[side], tokenize=False))])
        start = shared_length(np.array(tokenizer.encode(prompt)), ids[0].numpy())
        losses.append(
            torch.nn.functional.cross_entropy(logits(model, ids)[0, start - 1 : -1], ids[0, start:], reduction="none")
        )
    wins = sum(bool(one.mean() < other.mean()) for one, other in zip(losses[::2], losses[1::2], strict=True))
    assert (pairs["pairs"], pairs["chosen_wins"]) == (12, wins / 12)
    assert pairs["loss"] == pytest.approx(float(torch.cat(losses[::2]).mean()), abs=1e-4)
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "import json"}])
    assert json.loads(command(capsys, "eval", out, texts, "--json", "--set", "loss_on=last").out)["pairs"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dpo": {"loss_type": "sigmod"}}, "Did you mean 'sigmoid'"),
        ({"dpo": {"betta": 1}}, "Did you mean 'beta'"),
        ({"dpo": {"beta": 0}}, "beta must be above 0"),
        ({"dpo": {"label_smoothing": 0.1}}, "would be ignored"),
        ({"dpo": {"loss_type": "exo_pair"}}, "needs a label_smoothing"),
        ({"dpo": {"loss_weights": [1, 2]}}, "a weight for each"),
        ({"dpo": {"loss_type": "aot", "f_divergence_type": "forward_kl"}}, "is only for these"),
        ({"packing": True}, "cannot be combined with `packing`"),
        ({"engine": "ulysses"}, "cannot be combined with `engine: ulysses`"),
        ({"loss_on": "all"}, "cannot be combined with `loss_on: all`"),
        ({"precision": "fp8-all"}, "cannot be combined with `precision: fp8-all`"),
        ({"training": {"beta": 0.2}}, "It belongs under dpo"),
    ],
)
def test_a_wrong_option_is_named_as_the_config_is_read(dpo, changes, message):
    with pytest.raises(InputError, match=message):
        read_config(dpo(**changes))
