"""Measure a run as it goes: its real tokens a second, its peak of memory and the time that it has left."""

import datetime
import sys
import time
from typing import Any

import torch
from transformers import TrainerCallback

GIB = 2**30


def count_tokens(batch: dict[str, Any]) -> torch.Tensor:
    """Count all but the padding. In a packed row that has position 0, and each sample has a position 1."""
    if "position_ids" not in batch:
        return batch["attention_mask"].sum()
    return batch["position_ids"].gt(0).sum() + batch["position_ids"].eq(1).sum()


def peak_bytes(device: torch.device) -> int:
    """Return the most that torch has reserved on an accelerator, or on a CPU the process's peak. 0 if unknown."""
    if device.type != "cpu":
        return getattr(torch.get_device_module(device), "max_memory_reserved", lambda _: 0)(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class Speed(TrainerCallback):
    """Times the steps with the loading of their batches, and without evaluation and saving."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self.tokens, self.seconds, self.peak = 0, 0.0, 0  # Of all ranks, as of the last `measure`.
        self.new_tokens: Any = 0
        self.new_seconds = self.started = 0.0
        self.first: tuple[int, float] | None = None  # The first step, and when it ended.

    def start_step(self) -> None:
        self.started = time.perf_counter()

    def count(self, batches: list[dict[str, Any]]) -> None:
        self.new_tokens += sum(map(count_tokens, batches))  # It stays on the device, which so is not waited for.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        self.new_seconds += now - self.started
        self.first = self.first or (state.global_step, now)
        self.peak = max(self.peak, peak_bytes(args.device))  # Others may reset the device's own count.

    def measure(self) -> dict[str, float]:
        """Return what to log of the steps since the last call. Every rank must make it."""
        if not self.new_seconds:
            return {}
        own = torch.tensor([[int(self.new_tokens), self.peak]], device=self.accelerator.device)
        tokens, peaks = self.accelerator.gather(own).T.tolist()
        rate, self.peak = sum(tokens) / self.new_seconds, max(peaks)
        self.tokens, self.seconds = self.tokens + sum(tokens), self.seconds + self.new_seconds
        self.new_tokens, self.new_seconds = 0, 0.0
        return {"tokens_per_second": rate} | ({"peak_memory_gib": self.peak / GIB} if self.peak else {})

    def seconds_left(self, state: Any) -> float | None:
        """Go by the time since the first step, which is slow. That includes evaluation and saving."""
        if self.first is None or not self.first[0] < state.global_step < state.max_steps:
            return None
        step, ended = self.first
        return (time.perf_counter() - ended) / (state.global_step - step) * (state.max_steps - state.global_step)

    def lines(self) -> list[str]:
        if not self.seconds:
            return []
        peak = f", with a peak of {self.peak / GIB:.1f} GiB" if self.peak else ""
        rate = f"{self.tokens / self.seconds:,.0f} tokens/s"
        return [f"Speed: {self.tokens:,} tokens in {clock(self.seconds)} of steps, {rate}{peak}"]
