"""What one rank runs. `python -m tests.engines.rank` is the same under a launcher, in a folder that holds a job."""

import datetime
import faulthandler
import gc
import os
import pickle
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import logitless
from logitless.hf import FallbackWarning
from tests.engines import faulty
from tests.engines.loops import language_model

PATCHES = {
    "stock": lambda model: None,
    "patched": logitless.patch,
    "outside": lambda model: faulty.read_weight_from_outside(language_model(model)),
    "no shift_labels": lambda model: faulty.ignore_shift_labels(language_model(model)),
}


def train(loop, case, variant):
    reports = []

    def reached(moment, model):
        if case.patch_at == moment:
            reports.append(PATCHES[variant](model))

    torch.manual_seed(0)
    model = loop.build(case)
    reached("built", model)
    model = case.adapt(model)
    loop.fill(model)
    reached("adapted", model)
    result = loop.train(model, case, lambda wrapped: reached("wrapped", wrapped))
    (report,) = reports
    if variant == "patched":
        result |= {"fused_calls": report.fused_calls, "route": report.route}
        result |= {"layers": set(report.fused_layers), "layer_calls": report.layer_calls}
        result |= {"tokens_computed": report.tokens_computed, "padded_calls": report.padded_calls}
        result |= {"layer_route": report.layer_route, "layer_fallbacks": report.layer_fallbacks}
        result |= {"memory": report.memory and vars(report.memory)}
    return result


def run_job(rank):
    """Train each variant in turn, and save its result or its error."""
    warnings.simplefilter("error", FallbackWarning)
    try:
        for number, (loop, case, variant) in enumerate(pickle.loads(Path("job").read_bytes())):
            torch.save(train(loop, case, variant), f"result-{number}-{rank}")
            dist.barrier()
            Path(f"done-{number}").touch()
    except Exception:
        Path(f"error-{rank}").write_text(f"in the {variant} run, on rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    dist.barrier()
    os._exit(0)  # Engines' destructors can hang or crash once another rank has gone.


def main(folder, rank, ranks, device):
    os.chdir(folder)
    log = os.open(f"log-{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    gc.freeze()  # DeepSpeed collects garbage often, which would copy every page of a forked process.
    local_rank = 0 if device == "cuda" else rank  # The ranks share one card.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    # Libraries want these set, but the ranks meet through a file.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getppid() % 30000 + 20000))
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("gloo", f"file://{folder}/meeting", datetime.timedelta(minutes=5), ranks, rank)
    run_job(rank)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_job(dist.get_rank())
