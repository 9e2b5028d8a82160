"""Imported once by the process that forks the CPU ranks, so that a rank starts in a moment."""

import importlib

from tests.engines.zero import load_deepspeed

load_deepspeed()
for name in (
    "deepspeed.runtime.sequence_parallel.ulysses_sp",
    "tests.engines.rank",
    "tests.engines.trainers",
    "torch._inductor.compile_fx",
    *(f"transformers.models.{family}.modeling_{family}" for family in ("gemma2", "llama", "phi", "qwen2")),
):
    importlib.import_module(name)
