"""One contender's training steps on one job, and their time."""

import gc
import statistics
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import logitless
from logitless.bench.failures import Unavailable, failure_noted
from logitless.bench.memory import MIB, with_peak_bytes
from logitless.bench.results import OURS, Row
from logitless.bench.step.jobs import Job
from logitless.bench.timing import time_each

# The first step compiles, and the second is the first to hold the optimiser's state throughout.
WARM_UP_STEPS = 2
PRECISIONS = {OURS: "exact", f"{OURS}-fp8": "fp8"}


class Trainee:
    """A job's model as one contender prepares it, with its optimiser."""

    def __init__(self, job: Job, contender: str, device: torch.device) -> None:
        self.job, self.device, self.model = job, device, _build(job, contender, device)
        self.report = None
        if contender in PRECISIONS:
            self.report = logitless.patch(self.model, strict=True, precision=PRECISIONS[contender])
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimiser = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(self, rows: int, length: int) -> Callable[[], torch.Tensor]:
        random = torch.Generator().manual_seed(0)
        ids = torch.randint(self.job.config["vocab_size"], (rows, length), generator=random).to(self.device)

        def step() -> torch.Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.job.lora):
                loss = self.model(input_ids=ids, labels=ids).loss
            loss.backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
            return loss.detach()

        return step

    def peak_bytes(self, step: Callable[[], torch.Tensor]) -> int:
        """A CPU's figure leaves out the weights and the optimiser's state."""
        held = torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
        return held + with_peak_bytes(step, self.device)[1]

    def proven_route(self) -> str:
        if (report := self.report) is None:
            return ""
        if not report.fused_calls or set(report.layer_calls) != set(report.fused_layers) or report.layer_fallbacks:
            raise RuntimeError(f"the step was not fused throughout: {report}")
        if report.precision == "fp8" and not report.ran_in_fp8:
            raise Unavailable("; ".join(report.notes))
        return f"{report.route} route"


def measure(job: Job, contender: str, device: torch.device, steps: int) -> Row:
    row = Row(contender)
    with failure_noted(row):
        _time_steps(Trainee(job, contender, device), steps, row)
    # The process goes on to the next job, which must find neither this model nor graphs compiled for its shapes.
    torch.compiler.reset()
    free_memory()
    return row


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _time_steps(trainee: Trainee, steps: int, row: Row) -> None:
    step = trainee.step(trainee.job.rows, trainee.job.length)
    row.loss = step().item()
    for _ in range(WARM_UP_STEPS - 1):
        step()
    row.peak_mib = trainee.peak_bytes(step) / MIB
    row.samples_ms = time_each(step, steps, trainee.device)
    row.ms, row.setting = statistics.median(row.samples_ms), trainee.proven_route()


def _build(job: Job, contender: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.for_model(**job.config, use_cache=False)
    if contender == "liger":
        if device.type != "cuda":
            raise Unavailable("needs a GPU")
        from liger_kernel import transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{config.model_type}")()
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
        if job.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = model.model.layers
        if contender == "compile":  # Before PEFT, whose wrapper would keep the attribute to itself.
            model.loss_function = torch.compile(model.loss_function)
        if job.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if contender == "compile":
        for layer in layers:
            layer.compile()
    return model.train()
