"""What a machine lacks costs a fast path, with a reason. The GPU here is a stand-in."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from logitless.kernels import hardware
from logitless.ops.head.routes import choose_route

triton = pytest.importorskip("triton")
CUDA = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """An A100 whose Triton driver starts. Tests change its fields."""
    card = SimpleNamespace(major=8, error=None, starts=0)

    def start(_):
        card.starts += 1
        if card.error:
            raise card.error
        return SimpleNamespace(get_current_target=lambda: None)

    monkeypatch.setattr(triton.runtime, "driver", type("Driver", (), {"active": property(start)})())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(hardware, "_HAS_COMPILER", True)
    monkeypatch.setattr(hardware, "_try_fp32_output", lambda _, dtype: card.major >= 8 or dtype == torch.float16)
    hardware._driver_failure.cache_clear()
    yield card
    hardware._driver_failure.cache_clear()


def test_a_launcher_that_cannot_be_built_is_tried_once_and_reported(gpu):
    gpu.error = subprocess.CalledProcessError(1, ["gcc", "driver.c"])
    with pytest.warns(UserWarning, match="Python's headers.*driver.c") as caught:
        choices = [choose_route(CUDA, dtype, 64) for dtype in (torch.bfloat16, torch.float32)]
    assert all(choice.name == "torch" and "cannot build its launcher" in choice.reason for choice in choices)
    assert gpu.starts == len(caught) == 1


@pytest.mark.parametrize(("compiler", "found"), [(sys.executable, True), (os.devnull + "/cc", False)])
def test_cc_counts_only_if_it_names_a_program(compiler, found, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert runpy.run_path(hardware.__file__)["_HAS_COMPILER"] == found


def test_a_t4_upcasts_bf16_and_says_so(gpu):
    gpu.major = 7
    assert choose_route(CUDA, torch.float16, 64)[:2] == ("general", "the GPU is not a Hopper")
    name, reason, *_ = choose_route(CUDA, torch.bfloat16, 64)
    assert name == "torch" and "capability 8.0" in reason and "upcast in slabs" in reason


def test_the_driver_starts_outside_a_compiled_graph(gpu):
    def named(x):
        return x + len(choose_route(CUDA, torch.bfloat16, 64).name)

    torch.compiler.reset()
    assert torch.compile(named, fullgraph=True, backend="eager")(torch.zeros(())) == len("general")
    assert gpu.starts == 1
