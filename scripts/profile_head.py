"""How long the GPU sits idle at the head of a training step, stock and patched. Run it on an otherwise idle GPU.

Two marker kernels bracket the head: one after the backbone's forward, one before its backward.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import logitless

# Llama 3.2 1B's sizes. Granite adds a scale and Gemma 2 a soft-cap, whose check must not stall the step either.
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "use_cache": False,
}
FAMILIES = {
    "llama": {},
    "granite": {"logits_scaling": 8.0},
    "gemma2": {"final_logit_softcapping": 30.0, "attn_logit_softcapping": None},
}
MARKER = "spin_kernel"


def build(family: str) -> Any:
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")

    def mark(module: Any, inputs: Any, hidden: torch.Tensor) -> None:
        torch.cuda._sleep(1)
        hidden.register_hook(lambda _: torch.cuda._sleep(1))

    model.model.norm.register_forward_hook(mark)
    return model.train()


def run(model: Any, batch: dict[str, torch.Tensor], steps: int) -> None:
    for _ in range(steps):
        model(**batch).loss.backward()
        model.zero_grad()
    torch.cuda.synchronize()


def measure(model: Any, batch: dict[str, torch.Tensor], steps: int, verbose: bool = False) -> dict[str, float]:
    run(model, batch, 3)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run(model, batch, steps)
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    work = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
    return summarise(work, steps, verbose)


def idle(work: list[tuple[float, float, str]]) -> list[float]:
    return [max(after[0] - before[1], 0) for before, after in itertools.pairwise(work)]


def summarise(work: list[tuple[float, float, str]], steps: int, verbose: bool) -> dict[str, float]:
    """Take medians over the steps, from each kernel's or copy's start and end in microseconds."""
    marks = [index for index, (_, _, name) in enumerate(work) if MARKER in name]
    if len(marks) != 2 * steps:
        raise RuntimeError(f"the profile holds {len(marks)} markers, not {2 * steps}")
    heads = [work[first : last + 1] for first, last in zip(marks[::2], marks[1::2], strict=True)]
    gaps = [idle(head) for head in heads]
    if verbose:
        for (start, end, name), gap in zip(heads[-1][1:], gaps[-1], strict=True):
            print(f"    idle {gap:8.1f} us, then {end - start:8.1f} us {name[:70]}")
    return {
        "step_ms": (work[-1][1] - work[0][0]) / steps / 1000,
        # Idle time just before the head means that the host was not ahead of the GPU to begin with.
        "idle_before_us": statistics.median(sum(idle(work[first - 100 : first + 1])) for first in marks[::2]),
        "head_ms": statistics.median(head[-1][0] - head[0][1] for head in heads) / 1000,
        "head_launches": statistics.median(len(head) - 2 for head in heads),
        "head_idle_us": statistics.median(map(sum, gaps)),
        "longest_gap_us": statistics.median(map(max, gaps)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--verbose", action="store_true", help="list the launches of each patched head")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")
    ids = torch.randint(SIZES["vocab_size"], (options.rows, options.length), device="cuda")
    labels = ids.masked_fill(torch.arange(options.length, device="cuda") < options.length // 4, -100)
    batch = {"input_ids": ids, "labels": labels, "num_items_in_batch": (labels != -100).sum()}
    rows = []
    for family in FAMILIES:
        model = build(family)
        rows.append({"model": family, "route": "stock", **measure(model, batch, options.steps)})
        report = logitless.patch(model, strict=True)
        figures = measure(model, batch, options.steps, options.verbose)
        rows.append({"model": family, "route": report.route, **figures})
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.rows} x {options.length} tokens")
    for row in rows:
        print(*(f"{name} {value:{'.1f' if isinstance(value, float) else ''}}" for name, value in row.items()), sep="  ")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
