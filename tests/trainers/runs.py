"""Running a real trainer from its command line, with and without logitless, and comparing what it computed."""

import importlib.metadata
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.hf import tiny

HERE = Path(__file__).parent
ENVIRONMENT = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "PYTHONPATH": str(HERE / "site"),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ("red", "green", "blue", "one", "two", "three", "cat", "dog", "runs", "sleeps", "over", "under")
# Loss and gradient. In bf16 the stock head rounds its logits, and the fused one does not.
FP32, BF16 = (1e-5, 1e-4), (2e-3, 3e-2)
OPTIONS = {"unpad": True, "graphs": True, "memory": "1GiB", "precision": "fp8"}


def prepare(folder, family="llama"):
    """Save a tiny untied model, its tokenizer and 20 conversations."""
    words = random.Random(0)
    texts = [" ".join(words.choices(WORDS, k=length)) for row in range(20) for length in (3, 30 + row % 5)]
    roles = ("user", "assistant")
    rows = [[{"role": role, "content": texts[2 * row + at]} for at, role in enumerate(roles)] for row in range(20)]
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    bpe = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator([*texts, *roles, *roles], vocab_size=400, special_tokens=special, show_progress=False)
    tokens = {"pad_token": special[0], "bos_token": special[1], "eos_token": special[2]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, chat_template=CHATML, **tokens)
    tokenizer.save_pretrained(folder / "model")
    tiny.model(family, vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(folder / "model")
    return folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def two_ranks():
    return ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]


@dataclass
class Run:
    output: str
    ranks: list[dict]


def run(folder, name, command, config=None, **environment):
    """Run `command` in `folder`, where `config` has been saved as `config.yaml`."""
    (folder / name).mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    own = {"OBSERVED": str(folder / name), "HF_HOME": str(folder / "cache"), "MASTER_PORT": free_port()}
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET")
    }
    log = folder / f"{name}.log"
    with log.open("w") as file:
        variables = inherited | ENVIRONMENT | own | environment
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=file, stderr=file, start_new_session=True)
    try:
        status = process.wait(timeout=900)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
    assert status == 0, log.read_text()[-6000:]
    return Run(log.read_text(), [torch.load(path) for path in sorted((folder / name).glob("rank*.pt"))])


def assert_same_training(patched, stock, *, ranks=1, steps=3, evaluations=0, engines=(), tolerances=FP32):
    """On every rank the engines and the patch were engaged, and the losses and gradients are the stock run's."""
    assert len(patched.ranks) == len(stock.ranks) == ranks
    assert patched.output.count("  head     fused") == 1, "the report is logged once"
    assert "is not fused" not in patched.output and "logitless:" not in stock.output
    for rank, (got, want) in enumerate(zip(patched.ranks, stock.ranks, strict=True)):
        assert got["engines"] == want["engines"] == set(engines), f"{got['engines']} and {want['engines']}"
        ((fused_calls, fallbacks, layers, report),) = got["reports"]
        assert layers == {"rms_norm", "rope", "swiglu"} | ({"lora"} if "LoraModel" in engines else set()), report
        assert (fused_calls, fallbacks) == (steps + evaluations, {}) and not want["reports"], report
        assert (len(got["losses"]), len(got["eval_losses"])) == (steps, evaluations)
        for kind in ("losses", "eval_losses"):
            assert all(map(math.isfinite, got[kind]))
            assert got[kind] == pytest.approx(want[kind], rel=tolerances[0]), f"{got[kind]} and {want[kind]}"
        # In bf16 the weights part after the first step, as Adam turns rounding into full-sized updates.
        compared = list(zip(got["gradients"], want["gradients"], strict=True))[: 1 if tolerances is BF16 else None]
        error = max(tiny.largest_error(*pair)[0] for pair in compared)
        assert error < tolerances[1], f"a gradient is off by {error:.1e}"
        print(f"rank {rank}: {', '.join(sorted(engines)) or 'no engine'}; largest gradient error {error:.1e}")
        for label, seen in (("patched", got), ("stock", want)):
            print(f"  {label:8}loss {_figures(seen['losses'])}; evaluation {_figures(seen['eval_losses'])}")
    print(report)


def assert_has_options(patched):
    """The report has a line for each of `OPTIONS`, whether or not a CPU can honour it."""
    ((fused_calls, fallbacks, _, report),) = patched.ranks[0]["reports"]
    print(report)
    assert (fused_calls, fallbacks) == (3, {})
    assert {"unpad", "graphs", "memory", "backward"} <= {line.split()[0] for line in report.splitlines()}


def _figures(values):
    return " ".join(f"{value:.6f}" for value in values) or "none"


def print_versions(*packages):
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in (*packages, "transformers", "torch")))
