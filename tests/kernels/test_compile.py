"""Every launcher compiles for every target, within its registers and shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.launched import launched_kernels

pytest.importorskip("triton")

THIN_MATMULS = "_dropout_matmul", "_grouped", "_cast_and_multiply"  # Thin ones are bound by memory either way.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}


@pytest.mark.parametrize("target", SHARED_KIB)
def test_within_limits(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    program = [sys.executable, "-m", "tests.kernels.offline", target]
    done = subprocess.run(program, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout)
    unused = {"_dropout_matmul", "_dropout_matmul_backward", "_add_up"} if target == "sm_75" else set()
    assert {kernel["name"] for kernel in kernels} == launched_kernels(hopper=target == "sm_90") - unused
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[target] * 1024, kernel
        assert kernel["registers"] * kernel["threads"] <= (131072 if target == "gfx942" else 65536), kernel
        # Well under the limit, ptxas may itself park a value or two on the stack to fit one more block on a core.
        assert kernel["spilled"] <= (8 if kernel["registers"] < 128 and target != "gfx942" else 0), kernel
        if not kernel["name"].startswith(THIN_MATMULS):
            assert kernel["wgmma"] == (target == "sm_90" and kernel["name"] == "_exp_matmul"), kernel
