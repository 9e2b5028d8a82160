import pytest
import torch
from transformers import AutoModelForCausalLM, MambaConfig

from tests.finetune.tiny import curve, save_random_model, succeed, tiny_llama, write_rows

ROWS = [{"input_ids": [*range(5 + n, 7 + n + 30 * (n > 3)), 0]} for n in range(7)]
pytestmark = pytest.mark.usefixtures("no_plot")


def mean_over_targets(model):
    rows = [torch.tensor([row["input_ids"]]) for row in ROWS]
    return sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in rows) / sum(
        ids.numel() - 1 for ids in rows
    )


@pytest.mark.parametrize(("batch", "drop_last"), [(1, False), (4, False), (4, True), (8, True)])
def test_every_held_out_target_counts_once(configure, tmp_path, capsys, batch, drop_last):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    short = write_rows(tmp_path / "short.jsonl", ROWS[:4])
    training = {"per_device_eval_batch_size": batch, "dataloader_drop_last": drop_last, "learning_rate": 3e-2}
    succeed(configure(training, data=short, eval_data=rows, eval_fraction=None), capsys)
    expected = mean_over_targets(AutoModelForCausalLM.from_pretrained(tmp_path / "out")).item()
    assert curve(tmp_path / "out", "eval_loss")[-1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("patch", [True, False])
@pytest.mark.parametrize(
    "architecture",
    [tiny_llama(), MambaConfig(vocab_size=512, hidden_size=16, num_hidden_layers=1, state_size=4)],
    ids=["llama", "a model that takes no count of targets"],
)
def test_a_step_is_the_mean_over_its_targets(configure, tmp_path, tokenizer, capsys, architecture, patch):
    folder = save_random_model(tmp_path / "m", architecture, tokenizer)
    training = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    succeed(configure(training, model=folder, data=data, eval_fraction=0, patch=patch), capsys)
    model = AutoModelForCausalLM.from_pretrained(folder)
    (loss := mean_over_targets(model)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert curve(tmp_path / "out") + curve(tmp_path / "out", "grad_norm") == pytest.approx(
        [loss.item(), norm.item()], rel=1e-4
    )
