"""What one rank of test_train.py runs: the command itself, watched from the side."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from logitless.cli import main
from logitless.finetune import train
from logitless.finetune.guard.callback import Run


def engine_of(trainer):
    """Read from the model as it trained, not from what was asked for."""
    model = trainer.model_wrapped
    if hasattr(model, "zero_optimization_stage"):
        split = f" sp{model.sequence_parallel_size}" if model.sequence_parallel_size > 1 else ""
        return f"zero{int(model.zero_optimization_stage())} x{model.world_size}{split}"
    if meshes := [each.device_mesh for each in model.parameters() if isinstance(each, DTensor)]:
        return f"fsdp2 x{meshes[0].size()}"
    return f"ddp x{model.process_group.size()}" if hasattr(model, "process_group") else "none"


def watch(seen):
    fit, inspect = train.fit, Run.verdict

    def watched_fit(trainer, *arguments):
        try:
            fit(trainer, *arguments)
        finally:
            seen["engine"], seen["step"] = engine_of(trainer), trainer.state.global_step

    def watched_verdict(run, step, gradients):
        seen["guard_norms"].append(gradients.norm)
        return inspect(run, step, gradients)

    train.fit, Run.verdict = watched_fit, watched_verdict


def die_while_saving(checkpoint):
    save = torch.save

    def dying(value, file, *arguments, **options):
        if checkpoint in str(file) and "rng_state" in str(file):
            Path(file).write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        save(value, file, *arguments, **options)

    torch.save = dying


def spoil_one_gradient(rank):
    """At the third step, on the second rank only."""
    load = train.load_model

    def load_spoilt(*arguments):
        (model, stops), calls = load(*arguments), []

        def spoil(module, inputs):
            hidden = inputs[0].clone()
            if hidden.requires_grad:
                calls.append(1)
                if len(calls) == 3 and rank == 1:
                    hidden.register_hook(lambda gradient: gradient * torch.nan)
            return hidden, *inputs[1:]

        model.model.layers[0].register_forward_pre_hook(spoil)
        return model, stops

    train.load_model = load_spoilt


def run(folder, rank, port, arguments, mishap):
    os.chdir(folder)
    with open(f"log-{rank}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    gc.freeze()  # DeepSpeed collects garbage often, which would copy every page of a forked process.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    seen = {"guard_norms": []}
    watch(seen)
    if mishap == "kill" and rank == 1:
        die_while_saving("checkpoint-6")
    if mishap == "nan":
        spoil_one_gradient(rank)
    seen["status"] = main(arguments)
    Path(f"seen-{rank}").write_text(json.dumps(seen))
    sys.stdout.flush()
    os._exit(0)  # Engines' destructors can hang once another rank has gone.
