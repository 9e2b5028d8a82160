"""Time one contender's training steps on one job. It gets a process of its own, since Liger patches whole classes."""

import statistics
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import logitless
from logitless.bench.contenders import Unavailable
from logitless.bench.jobs import Job
from logitless.bench.measure import MIB, failure_noted
from logitless.bench.memory import with_peak_bytes
from logitless.bench.results import OURS, Row
from logitless.bench.timing import time_calls

# The first step compiles, and the second is the first to hold the optimiser's state throughout.
WARM_UP_STEPS = 2


def measure(job: Job, contender: str, device: torch.device, steps: int) -> Row:
    row = Row(contender)
    with failure_noted(row):
        model = _build(job, contender, device)
        report = logitless.patch(model, strict=True) if contender == OURS else None
        step = _step(model, job, device)
        row.loss = step().item()
        for _ in range(WARM_UP_STEPS - 1):
            step()
        held = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        row.peak_mib = (held + with_peak_bytes(step, device)[1]) / MIB
        row.samples_ms = [time_calls(step, 1, device) for _ in range(steps)]
        row.ms = statistics.median(row.samples_ms)
        if report is not None:
            if not report.fused_calls or set(report.layer_calls) != set(report.fused_layers) or report.layer_fallbacks:
                raise RuntimeError(f"the step was not fused throughout: {report}")
            row.setting = f"{report.route} route"
    return row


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
        if job.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if contender == "compile":
        for layer in layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    return model.train()


def _step(model: Any, job: Job, device: torch.device) -> Callable[[], torch.Tensor]:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(job.config["vocab_size"], (job.rows, job.length), generator=random).to(device)

    def step() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=job.lora):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step
