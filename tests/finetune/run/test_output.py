import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from logitless.finetune import train
from logitless.finetune.config import read_config
from logitless.finetune.run.checkpoints import delete_checkpoint
from logitless.finetune.run.output import Output
from tests.finetune.data.files import write_files
from tests.finetune.tiny import infill_rows, run_train, succeed, write_rows

FIRST_RELEASE = Path(__file__).parents[2] / "releases" / "7027d85" / "runs"
pytestmark = pytest.mark.usefixtures("no_plot")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_model_is_replaced_only_on_request(configure, tmp_path, capsys):
    out = tmp_path / "out"
    succeed(configure(lora={}), capsys)
    for folder in (out, out / "checkpoint-4"):
        (folder / "notes.txt").write_text("mine")
    status, printed = run_train(configure(), capsys)
    assert status == 1 and "already holds a model" in printed and "--overwrite" in printed
    assert run_train(configure(data=write_rows(tmp_path / "bad.jsonl", [{}])), capsys, "--overwrite")[0] == 1
    assert run_train(configure({"optim": "galore_adamw"}), capsys, "--overwrite")[0] == 1
    assert (out / "adapter_model.safetensors").exists() and (out / "checkpoint-4").exists()
    succeed(configure({"max_steps": 2}), capsys, "--overwrite")
    assert not list(out.glob("adapter*")) and os.listdir(out / "checkpoint-4") == ["notes.txt"]
    assert (out / "model.safetensors").exists() and (out / "notes.txt").read_text() == "mine"


def test_the_starting_model_is_never_overwritten(configure, tmp_path, model_folder, capsys):
    shutil.copytree(model_folder, tmp_path / "out")
    status, printed = run_train(configure(model="out"), capsys, "--overwrite")
    assert status == 1 and "this run starts from" in printed
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_users_own_files_are_not_overwritten(configure, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    for name in ("README.md", "config.json"):
        (tmp_path / "out" / name).write_text("mine")
    for flags in ([], ["--resume"], ["--overwrite"]):
        status, printed = run_train(configure(lora={}), capsys, *flags)
        assert status == 1 and "config.json, which no run wrote" in printed
    (tmp_path / "out" / "config.json").unlink()
    succeed(configure({"max_steps": 1}, lora={}), capsys)
    assert (tmp_path / "out" / "README.md").read_text() == "mine"


def test_data_in_the_output_folder_outlives_an_overwrite(configure, tmp_path, capsys):
    out = shutil.copytree(FIRST_RELEASE / "full-finished", tmp_path / "out")
    rows = json.dumps([{"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(8)])
    (out / "completions.json").write_text(rows)
    succeed(configure({"max_steps": 1}, data="out/completions.json"), capsys, "--overwrite")
    assert (out / "completions.json").read_text() == rows and not (out / "training_args.bin").exists()
    write_rows(out / "checkpoint-1" / "rows.jsonl", infill_rows(4))
    status, printed = run_train(configure(data="out/checkpoint-1/rows.jsonl"), capsys, "--overwrite")
    assert status == 1 and "holds the data that this run starts from" in printed
    (out / "generation_config.json").write_text('{"temperature": 0.5}')
    status, printed = run_train(configure(), capsys, "--overwrite")
    assert status == 1 and "generation_config.json, which no run wrote or which was edited" in printed


def test_the_first_releases_quotations_go_with_its_model(configure, tmp_path):
    out = shutil.copytree(FIRST_RELEASE / "lora-finished", tmp_path / "out")
    (out / "completions.json").write_text(
        json.dumps([dict.fromkeys(("source", "prompt", "expected", "generated"), "")])
    )
    (out / "model.safetensors").write_text("merged by the user")
    names = {path.name for path in Output(read_config(configure()), overwrite=True).written()}
    assert names == set(os.listdir(out)) - {"README.md", "model.safetensors"}


@pytest.mark.parametrize("run", ["full", "lora"])
@pytest.mark.parametrize("mine", [[], ["model.gguf", "scores/results.json"]])
def test_a_checkpoint_with_no_list_of_its_files_loses_only_a_trainers(tmp_path, run, mine):
    checkpoint = shutil.copytree(FIRST_RELEASE / run / "checkpoint-2", tmp_path / "checkpoint-2")
    engines = ["global_step2/mp_rank_00_model_states.pt", "latest", "optimizer_0/.metadata", "rng_state_1.pth"]
    write_files(checkpoint, dict.fromkeys([*engines, *mine], ""))
    delete_checkpoint(checkpoint)
    assert sorted(contents(checkpoint)) == mine and checkpoint.exists() == bool(mine)


@pytest.mark.parametrize("guard", [True, False])
def test_the_old_model_stays_until_a_new_one_is_saved(configure, tmp_path, capsys, guard):
    succeed(configure({"max_steps": 1}), capsys)
    before = contents(tmp_path / "out")
    ruinous = {"learning_rate": 1e30, "weight_decay": 1.0, "save_strategy": "no"}
    status, printed = run_train(configure(ruinous, guard=guard), capsys, "--overwrite")
    assert status == 1 and "diverged" in printed and contents(tmp_path / "out") == before


def test_a_second_run_is_refused_while_the_first_has_the_folder(configure, tmp_path, capsys, monkeypatch):
    fit, refusals = train.fit, []

    def start_others(*arguments):
        monkeypatch.setattr(train, "fit", fit)
        refusals.extend(run_train(configure(lora={}), capsys, *flags) for flags in ([], ["--overwrite"], ["--resume"]))
        (tmp_path / "out" / "config.json").write_text("mine")
        fit(*arguments)

    monkeypatch.setattr(train, "fit", start_others)
    printed = succeed(configure({"max_steps": 1}), capsys)
    assert [(status, "another run is writing" in text) for status, text in refusals] == [(1, True)] * 3
    assert not list((tmp_path / "out").rglob("adapter*")) and "config.json appeared during the run" in printed
    assert [path.read_text() for path in (tmp_path / "out").glob("kept-*/config.json")] == ["mine"]


def test_a_run_that_finishes_during_anothers_check_is_not_replaced(configure, tmp_path, capsys, monkeypatch):
    check = train.run_check

    def finish_another(*arguments):
        shutil.copytree(FIRST_RELEASE / "full-finished", tmp_path / "out")
        return check(*arguments)

    monkeypatch.setattr(train, "run_check", finish_another)
    status, printed = run_train(configure(), capsys)
    assert status == 1 and "already holds a model" in printed
    assert contents(tmp_path / "out") == contents(FIRST_RELEASE / "full-finished")


@pytest.mark.parametrize("saving", ["steps", "no"])
def test_a_full_disk_is_one_line_and_loses_nothing(configure, tmp_path, capsys, saving):
    rows = write_rows(tmp_path / "rows.jsonl", infill_rows(4))
    succeed(configure({"max_steps": 1, "save_strategy": "no"}, data=rows), capsys)
    before, limits = contents(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        status, printed = run_train(
            configure({"max_steps": 1, "save_strategy": saving}, data=rows), capsys, "--overwrite"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and f"error: cannot write {tmp_path / 'out'}" in printed
    assert contents(tmp_path / "out").items() >= before.items()


def test_a_folder_that_cannot_be_made_is_one_line(configure, capsys):
    status, printed = run_train(configure({"output_dir": "/proc/nope/x"}), capsys)
    assert status == 1 and "cannot write to output_dir /proc/nope/x" in printed


@pytest.mark.parametrize("lora", [{}, {"lora": {}}], ids=["full", "lora"])
def test_the_folder_holds_no_text_of_the_data_and_no_needless_path(configure, tmp_path, capsys, lora):
    rows = [{"prompt": f"the secret is {n}", "completion": " swordfish"} for n in range(8)]
    best = {"max_steps": 1, "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    config = configure(best, data=write_rows(tmp_path / "rows.jsonl", rows), completions=1, **lora)
    assert "swordfish" in succeed(config, capsys)
    files = contents(tmp_path / "out")
    assert not [name for name, content in files.items() if b"swordfish" in content or b"secret" in content]
    # An adapter has to find its base, and a resumed run its best checkpoint.
    needed = {"adapter_config.json", "checkpoint-1/adapter_config.json", "checkpoint-1/trainer_state.json"}
    assert {name for name, content in files.items() if bytes(tmp_path.parent) in content} <= needed
