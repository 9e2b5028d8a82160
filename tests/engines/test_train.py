"""`logitless train` on two CPU ranks under each engine, against one unpatched process."""

import contextlib
import copy
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from logitless.cli import main
from logitless.finetune.errors import InputError
from logitless.finetune.parallel import ulysses
from logitless.finetune.yaml_files import parse_yaml
from tests.engines import test_train_ranks
from tests.engines.launch import HANG_SECONDS, ROOT, environment, is_before, skip_deepspeed_with_lora_where_broken
from tests.finetune.after.commands import random_adapter
from tests.finetune.tiny import LIBRARY, curve, save_random_model, tiny_llama, train_tokenizer, write_config, write_rows

# By default ZeRO-3 keeps weights this small gathered.
SHARDED = {
    "deepspeed": {
        "zero_optimization": {
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 20_000,
            "stage3_prefetch_bucket_size": 0,
        }
    }
}
SMALL_BUCKETS = {"deepspeed": {"zero_optimization": {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}}}
# The flag, further training settings, and the engine that must be found at work.
ENGINES = {
    "ddp": ("auto", {}, "ddp x2"),
    "fsdp": ("fsdp", {}, "fsdp2 x2"),
    "zero2": ("zero2", SMALL_BUCKETS, "zero2 x2"),
    "zero3": ("zero3", SHARDED, "zero3 x2"),
    "ulysses": ("ulysses", SHARDED, "zero3 x2 sp2"),
}
TRAINING = {
    "max_steps": 8,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "save_steps": 2,
    "save_total_limit": 1,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "per_device_eval_batch_size": 2,
}


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The markers have to be added, and the embedding resized for them. An epoch ends within the run.

    The held-out rows differ in length, and do not fill the ranks' last batches.
    """
    folder = tmp_path_factory.mktemp("infill")
    model = save_random_model(folder / "model", tiny_llama(vocab_size=500), train_tokenizer(LIBRARY / "json", 500))
    text = (LIBRARY / "json" / "decoder.py").read_text()
    rows = [
        {"prefix": text[at : at + 30], "middle": text[at + 30 : at + 35 + at % 37], "suffix": text[at + 80 : at + 99]}
        for at in range(0, 2800, 100)
    ]
    data = {
        "data": write_rows(folder / "train.jsonl", rows[:24]),
        "eval_data": write_rows(folder / "eval.jsonl", rows[23:]),
    }
    return {
        "model": model,
        **data,
        "max_length": 128,
        "dtype": "float32",
        "cache_dir": folder / "cache",
        "completions": 1,
    }


def alone(folder, settings, **training):
    folder.mkdir()
    config = write_config(folder, **settings, patch=False, training=TRAINING | {"use_cpu": True} | training)
    with (folder / "log").open("w") as log, contextlib.redirect_stdout(log):
        assert main(["train", str(config)]) == 0
    return folder / "out"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def on_two_ranks(folder, settings, engine, *flags, mishap=None, **training):
    """What each rank saw, and what the first printed."""
    flag, its_training, engaged = ENGINES[engine]
    if engine == "ulysses" and is_before(ulysses.FIRST_SOUND_TRAINER):
        pytest.skip("refused on this transformers")
    if engine == "fsdp" and is_before("5"):
        pytest.skip("this Trainer starts FSDP1, and syncs its weights in a way that needs a GPU")
    if "lora" in settings:
        skip_deepspeed_with_lora_where_broken(engine)
    folder.mkdir(exist_ok=True)
    config = write_config(folder, **settings, training=TRAINING | its_training | training)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.engines.preload", test_train_ranks.__name__, "matplotlib.figure", "datasets"]
    )
    job = (free_port(), ["train", str(config), "--engine", flag, *flags], mishap)
    ranks = [context.Process(target=test_train_ranks.run, args=(folder, rank, *job)) for rank in range(2)]
    with mock.patch.dict(os.environ, environment("cpu")):
        for each in ranks:
            each.start()
    multiprocessing.connection.wait([each.sentinel for each in ranks], HANG_SECONDS)
    for each in ranks:
        each.join(2 if any(other.exitcode for other in ranks) else 60)
        each.kill()
        each.join()
    logs = [(folder / f"log-{rank}").read_text() for rank in range(2)]
    if mishap == "kill":
        assert ranks[1].exitcode == -9, logs
        return None, logs[0]
    assert [each.exitcode for each in ranks] == [0, 0], "\n".join(log[-3000:] for log in logs)
    seen = [json.loads((folder / f"seen-{rank}").read_text()) for rank in range(2)]
    outcomes = [(each.get("engine"), each["status"]) for each in seen]
    assert outcomes == [(engaged, int(mishap == "nan"))] * 2, logs[0][-3000:]
    return seen, logs[0]


def weights(output, loader=AutoModelForCausalLM):
    return loader.from_pretrained(str(output)).state_dict()


def completions(printed):
    return re.findall(r"^  model: .*", printed, re.MULTILINE)


def assert_same_run(
    got,
    want,
    printed,
    loader=AutoModelForCausalLM,
):
    assert int(re.search(r"(\d+) fused, 0 fell back", printed)[1]) >= 8
    for key in ("loss", "grad_norm", "eval_loss"):
        assert curve(got, key) == pytest.approx(curve(want, key), abs=1e-3), key
        differences = [abs(one - other) for one, other in zip(curve(got, key), curve(want, key), strict=True)]
        print(f"{key}: off by at most {max(differences, default=0):.1e}")
    torch.testing.assert_close(weights(got, loader), weights(want, loader), atol=1e-3, rtol=0)
    assert completions(printed) == completions((want.parent / "log").read_text()) != []


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_trains_as_one_process_and_resumes_after_a_kill(tmp_path, settings, engine):
    # Under Ulysses the two ranks share a batch.
    size = {"per_device_train_batch_size": 2 if engine == "ulysses" else 1, "gradient_accumulation_steps": 2}
    want = alone(tmp_path / "alone", settings, per_device_train_batch_size=4)
    seen, printed = on_two_ranks(tmp_path / "whole", settings, engine, **size)
    assert_same_run(tmp_path / "whole" / "out", want, printed)
    assert seen[0]["guard_norms"] == seen[1]["guard_norms"] == pytest.approx(curve(want, "grad_norm"), abs=1e-3)

    on_two_ranks(tmp_path / "killed", settings, engine, mishap="kill", **size)
    _, printed = on_two_ranks(tmp_path / "killed", settings, engine, "--resume", **size)
    assert re.search(r"Resuming from .*checkpoint-4", printed)
    torch.testing.assert_close(*(weights(tmp_path / name / "out") for name in ("killed", "whole")), atol=0, rtol=0)


@pytest.mark.parametrize(("engine", "lora"), [("ddp", True), ("fsdp", False), ("zero2", False), ("zero3", True)])
def test_dpo_trains_as_one_process_and_resumes_against_the_same_reference(tmp_path, settings, engine, lora):
    """The first run is short, so the second has rows to score before it loads the checkpoint."""
    pytest.importorskip("trl")
    rows = [{"prompt": f"import j{n} as", "chosen": " json", "rejected": " no" * (n % 5 + 1)} for n in range(29)]
    data = {
        "data": write_rows(tmp_path / "a.jsonl", rows[:24]),
        "eval_data": write_rows(tmp_path / "b.jsonl", rows[24:]),
    }
    settings = settings | data | {"task": "dpo"}
    if lora:
        random_adapter(AutoModelForCausalLM.from_pretrained(settings["model"]), tmp_path / "earlier")
        skip_deepspeed_with_lora_where_broken(engine)
        settings["model"] = tmp_path / "earlier"
    training = {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant"}
    want = alone(tmp_path / "alone", settings, gradient_accumulation_steps=2, **training)
    on_two_ranks(tmp_path / "two", settings, engine, max_steps=4, **training)
    _, printed = on_two_ranks(tmp_path / "two", settings, engine, "--resume", **training)
    got = tmp_path / "two" / "out"
    assert_same_run(got, want, printed, AutoPeftModelForCausalLM if lora else AutoModelForCausalLM)
    assert curve(got, "eval_rewards/margins") == pytest.approx(curve(want, "eval_rewards/margins"), abs=1e-3)
    assert curve(got)[0] == pytest.approx(math.log(2), abs=1e-5)


def test_the_settings_of_the_example_for_qwen(tmp_path, settings):
    example = parse_yaml(ROOT / "examples" / "qwen2.5-coder.yaml")
    settings = settings | {key: example[key] for key in ("fim", "packing")}
    settings |= {"data": LIBRARY / "json", "eval_data": None, "eval_fraction": 0.02}
    training = {key: example["training"][key] for key in ("gradient_checkpointing", "lr_scheduler_type")}
    training |= {"eval_strategy": "no", "per_device_eval_batch_size": 1, "dataloader_drop_last": True}
    want = alone(tmp_path / "alone", settings, per_device_train_batch_size=2, **training)
    _, printed = on_two_ranks(tmp_path / "two", settings, example["engine"], per_device_train_batch_size=1, **training)
    assert "<|repo_name|>" in printed and "packed into" in printed
    assert_same_run(tmp_path / "two" / "out", want, printed)


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "offload"])
def test_the_guard_reads_deepspeeds_gradients(tmp_path, settings, engine, precision):
    """fp16 starts at a loss scale that overflows, and the guard must let it find a lower one."""
    deepspeed = copy.deepcopy(ENGINES[engine][1]["deepspeed"])
    if precision == "offload":
        deepspeed["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        deepspeed["zero_force_ds_cpu_optimizer"] = False  # DeepSpeed's own has to be compiled.
    if precision == "fp16":
        deepspeed["fp16"] = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}
    training = {"deepspeed": deepspeed, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
    training |= {"bf16": precision == "bf16", "fp16": precision == "fp16", "save_strategy": "no"}
    seen, _ = on_two_ranks(tmp_path, settings, engine, **training)
    norms, logged = seen[0]["guard_norms"], curve(tmp_path / "out", "grad_norm")
    assert len(norms) == 8 and math.isfinite(norms[0]) == (precision != "fp16")
    assert norms[-2:] == pytest.approx(logged[-2:], rel=1e-2)


@pytest.mark.parametrize("engine", ["fsdp", "zero2"])
def test_packed_lora_with_new_markers(tmp_path, settings, engine):
    settings = settings | {"lora": {"r": 4}, "packing": True, "eval_data": None, "eval_fraction": 0}
    plain = {"eval_strategy": "no", "dataloader_drop_last": True}
    want = alone(tmp_path / "alone", settings, per_device_train_batch_size=2, **plain)
    _, printed = on_two_ranks(tmp_path / "two", settings, engine, per_device_train_batch_size=1, **plain)
    assert "packed into" in printed
    assert_same_run(tmp_path / "two" / "out", want, printed, AutoPeftModelForCausalLM)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3", "ulysses"])
def test_a_nan_on_one_rank_stops_both(tmp_path, settings, engine):
    seen, printed = on_two_ranks(tmp_path, settings, engine, mishap="nan", per_device_train_batch_size=2)
    assert [each["step"] for each in seen] == [2, 2] and "stopped training at step 3" in printed
    assert "Parameters at fault:\n  model.embed_tokens.weight: its gradient is not finite\nThe last good" in printed
    assert engine == "ulysses" or ("2 of the step's 4" in printed and "train.jsonl, line" in printed)
    assert sorted(os.listdir(tmp_path / "out")) == ["checkpoint-2"]


def test_ulysses_is_refused_where_trainer_gets_it_wrong(monkeypatch):
    monkeypatch.setattr(ulysses, "transformers", mock.Mock(__version__="5.17.0"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"needs transformers 5\.27 or later, not 5\.17\.0"):
        ulysses.parallelism(mock.Mock(engine="ulysses", sequence_parallel=None))


def test_torchrun_starts_an_engine(tmp_path, settings):
    config = write_config(tmp_path, **settings, engine="zero2", training=TRAINING | SMALL_BUCKETS | {"max_steps": 2})
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    command = [sys.executable, *launch, "-m", "logitless", "train", str(config)]
    done = subprocess.run(command, env=os.environ | environment("cpu"), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved to") == 1 and "never ran" not in done.stdout
    assert len(list((tmp_path / "out" / "checkpoint-2" / "global_step2").glob("*optim_states.pt"))) == 2


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_qlora_on_weighted_sources(tmp_path, settings, engine):
    pytest.importorskip("bitsandbytes")
    other = write_rows(tmp_path / "other.jsonl", [{"text": f"import json as j{n}"} for n in range(4)])
    data = [{"path": settings["data"], "weight": 0.5}, {"path": other, "weight": 3}]
    settings = settings | {"lora": {"r": 4}, "quantize": "nf4", "data": data}
    # The order of the rows depends on the size of one rank's batch.
    want = alone(tmp_path / "alone", settings, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    _, printed = on_two_ranks(tmp_path / "two", settings, engine, per_device_train_batch_size=2)
    assert "4-bit and float32" in printed and "4 rows, 12 in an epoch" in printed
    assert_same_run(tmp_path / "two" / "out", want, printed, AutoPeftModelForCausalLM)
