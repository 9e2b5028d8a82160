"""Trainer under the real `accelerate launch`, whose flags alone choose the engine."""

import json
import os
import pickle
import socket
import subprocess
import sys

import pytest

from tests.engines import cases, launch
from tests.engines.trainers import Trainer

FLAGS = {
    "fsdp2": "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
    "--fsdp_cpu_ram_efficient_loading false",
    "zero3": "--use_deepspeed --deepspeed_config_file zero.json --zero3_init_flag true",
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize(("engine", "name"), [("fsdp2", "FSDP2"), ("zero3", "ZeRO-3")])
def test_accelerate_launch(request, tmp_path, engine, name):
    loop, case = Trainer(f"accelerate launch, {name}", engine=engine, launched=True), cases.UNTIED
    launch.label(request, loop.name, case.name, "cpu")
    (tmp_path / "job").write_bytes(pickle.dumps([(loop, case, "stock"), (loop, case, "patched")]))
    if engine == "zero3":
        (tmp_path / "zero.json").write_text(json.dumps(loop.deepspeed_settings()))
    command = (
        f"-m accelerate.commands.launch --num_processes 2 --num_machines 1 --dynamo_backend no {FLAGS[engine]} "
        f"--main_process_ip 127.0.0.1 --main_process_port {free_port()} --module tests.engines.rank"
    )
    environment = {**os.environ, **launch.environment("cpu"), "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, launch.failure(tmp_path) or done.stderr[-4000:]
    want, got = launch.results(tmp_path, 2)
    launch.assert_same_training(got, want, "fp32")
    launch.assert_fused(got, "torch")
