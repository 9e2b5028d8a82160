"""A repeated launch skips Triton's search, and still gets the kernel that was compiled for its arguments."""

import pytest
import torch

import logitless
from tests.ops.layers.cases import eager_norm

pytestmark = pytest.mark.gpu


@pytest.fixture
def searches(monkeypatch):
    from triton.runtime.jit import JITFunction

    from logitless.kernels import launch

    calls, run = [], JITFunction.run
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


def test_only_a_new_dtype_or_alignment_is_searched_for(searches):
    cases = [(torch.float32, 0, 16, 0.1), (torch.float16, 0, 16, 0.1), (torch.float32, 1, 16, 0.1)]
    cases += [(torch.float32, 0, 17, 0.1), (torch.float32, 0, 16, 0.5), (torch.float32, 0, 4099, 0.1)]
    for dtype, start, rows, eps in cases * 3:
        x = torch.randn(start + rows * 64, device="cuda", dtype=dtype)[start:].view(rows, 64)
        torch.testing.assert_close(logitless.rms_norm(x, eps=eps), eager_norm(x, eps=eps))
    assert len(searches) == 4  # The fourth is for a number of rows that 16 does not divide.


def test_a_repeated_launch_follows_the_current_stream(searches):
    x = torch.randn(16, 64, device="cuda")
    logitless.rms_norm(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = logitless.rms_norm(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, eager_norm(x))
    assert len(searches) == 1


def test_a_profiler_s_hook_sees_a_repeated_launch(searches):
    from triton import knobs

    x, seen = torch.randn(16, 64, device="cuda"), []
    logitless.rms_norm(x)
    knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        logitless.rms_norm(x)
    finally:
        knobs.runtime.launch_enter_hook.remove(seen.append)
    logitless.rms_norm(x)
    assert len(seen) == len(searches) == 1
