"""Small runs of every kernel under compute-sanitizer. Each part is this file run as a program."""

import shutil
import subprocess
import sys

import pytest
import torch

from logitless.ops.head import routes
from tests.kernels.launched import launched_kernels
from tests.ops.head import divergences, fp8_calls, scores
from tests.ops.layers import (
    test_dropout,
    test_experts,
    test_four_bit,
    test_fp8,
    test_gated_norm,
    test_glu,
    test_lora,
    test_mlp,
    test_rms_norm,
    test_rope,
)
from tests.ops.setups import DEVICE, GENERAL, HOPPER

pytestmark = pytest.mark.gpu
BF16, FP16 = GENERAL[1:]


def mean_loss(setup):
    setup.check(setup.inputs(131, 72, 4099, bias=True), label_smoothing=0.1)


def token_losses(setup):
    setup.check(setup.inputs(5, 8, 129, spread=60.0 if setup is HOPPER else 3.0), reduction="none")


def token_scores(setup):
    ids = torch.tensor([[149, -1]] * 5, device=DEVICE)
    scores.check(setup, setup.inputs(5, 8, 150), score_ids=ids, outputs=("entropy", "predicted"))


def fp8(setup, *shape):
    routes.FP8_LEAST = 0, 0, 0
    fp8_calls.check(setup.inputs(*shape))


def fp8_layers(setup):
    for bias in (True, False):
        test_fp8.test_mlp(setup, (0, 0, 0), {"bias": bias})
    test_fp8.test_mlp(setup, (3, 16, 40), {"tokens": (2, 131), "inner": 80})
    test_fp8.test_four_bit(setup, "nf4", True, 64)
    test_fp8.test_the_norm_rounds_to_the_bits_of_a_pass_of_its_own(setup, torch.bfloat16)


def divergence(setup):
    divergences.check(setup, divergences.inputs(setup, 5, 4099)[0], kind="jsd")


PARTS = {
    **{
        f"{run.__name__}-{name}": (setup, run)
        for name, setup in {"hopper": HOPPER, "bf16": BF16, "fp16": FP16}.items()
        for run in (mean_loss, token_losses, token_scores)
    },
    "fp8": (HOPPER, lambda setup: fp8(setup, 37, 1040, 2100)),
    "fp8_layers": (HOPPER, fp8_layers),
    "large_fp8": (HOPPER, lambda setup: fp8(setup, 131, 1040, 4099)),
    "divergence": (BF16, divergence),
    "norm": (BF16, lambda setup: test_rms_norm.test_rms_norm(setup, (3, 50, 96), 0.0)),
    "norm_and_residual": (BF16, test_rms_norm.test_rms_norm_with_a_residual),
    "gated": (BF16, lambda setup: test_glu.test_gated(setup, "swiglu", packed=True)),
    "rope": (BF16, lambda setup: test_rope.test_rope(setup, {"turned": 10})),
    "low_rank": (BF16, lambda setup: test_lora.test_add_lora(setup, 40)),
    "mlp": (BF16, lambda setup: test_mlp.test_mlp(setup, (3, 16, 40))),
    "dropout": (BF16, lambda setup: [test_dropout.test_mlp(setup, each) for each in ((3, 16, 40), (70, 5))]),
    "experts": (
        BF16,
        lambda setup: test_experts.check_case(setup, ranks=(4, 0), bias=True, sizes=(150, 72, 136, 4, 2)),
    ),
    "gated_norm": (BF16, lambda setup: test_gated_norm.test_against_fp64(setup, (True, True, 24))),
    "four_bit": (BF16, lambda setup: test_four_bit.test_bits(setup, "nf4", True, 64, torch.uint8)),
}
# Racecheck has to follow cuBLAS's matmuls too, which is slow for large ones.
RUNS = [("memcheck", part) for part in PARTS] + [("racecheck", part) for part in PARTS if part != "large_fp8"]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("tool", "part"), RUNS)
def test_compute_sanitizer(tool, part, monkeypatch):
    # Torch's allocator would hide an access past a tensor's end inside its own large blocks.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    # Racecheck 2025.3 crashes in some of cuBLAS's Hopper kernels if the filter leaves them out, even in plain torch.
    watched = sorted(launched_kernels()) + ["nvjet"] * (tool == "racecheck")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--kernel-name", f"regex=^({'|'.join(watched)})"]
    with PARTS[part][0].active():  # It skips a route that this card lacks.
        done = subprocess.run([*command, sys.executable, "-m", __name__, part], capture_output=True, text=True)
    assert done.returncode == 0 and "checked" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


if __name__ == "__main__":
    setup, run = PARTS[sys.argv[1]]
    with setup.active():
        run(setup)
    print("checked")
