"""A route with a dtype, on the GPU if there is one and under Triton's interpreter if not."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import logitless
from logitless.kernels import hardware
from logitless.ops.backend import force_route
from logitless.ops.head import chunks
from tests import interpreter
from tests.ops import reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Setup:
    route: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.route}-{str(self.dtype).removeprefix('torch.')}"

    @contextlib.contextmanager
    def active(self):
        if self.route != "torch":
            pytest.importorskip("triton")
            if DEVICE.type == "cpu":
                interpreter.correct_rounding()
            elif self.route == "hopper" and not hardware.is_hopper(DEVICE):
                pytest.skip("needs a Hopper GPU")
        with force_route(self.route):
            yield self

    def inputs(self, tokens=12, hidden_size=32, vocab=150, *, bias=False, ignored=0.25, spread=3.0, seed=0):
        """`hidden, weight, target, bias`, with logits of deviation `spread`."""
        random = torch.Generator().manual_seed(seed)
        shape = (tokens,) if isinstance(tokens, int) else tokens
        hidden = torch.randn(*shape, hidden_size, generator=random)
        weight = torch.randn(vocab, hidden_size, generator=random) * spread / hidden_size**0.5
        target = torch.randint(vocab, shape, generator=random)
        target.view(-1)[torch.randperm(target.numel(), generator=random)[: int(ignored * target.numel())]] = -100
        bias = self.leaf(torch.randn(vocab, generator=random)) if bias else None
        return [self.leaf(hidden), self.leaf(weight), target.to(DEVICE), bias]

    def leaf(self, tensor):
        return tensor.detach().to(DEVICE, self.dtype).requires_grad_()

    def check(self, tensors, upstream=None, **options):
        """Asserts that `linear_cross_entropy` gives the reference's loss and gradients, and returns its own."""
        got = reference.evaluate(logitless.linear_cross_entropy, tensors, upstream, **options)
        exact = [reference.exact(tensor) for tensor in tensors]
        want = reference.evaluate(reference.linear_cross_entropy, exact, upstream, **options)
        reference.assert_matches(got, want, self.dtype)
        return got


HOPPER = Setup("hopper", torch.bfloat16)
GENERAL = [Setup("general", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
TORCH = [Setup("torch", dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)]
ALL = [HOPPER, *GENERAL, *TORCH]
ONE_EACH = [HOPPER, GENERAL[0], TORCH[1]]


@contextlib.contextmanager
def watched_plans(replace=None):
    """Records the sweeps that run. `replace` maps a planned schedule to the one to run instead. No cache."""
    ran, plan = [], chunks.plan

    def watch(size, *args, **kwargs):
        schedule = plan.__wrapped__(size, *args, **kwargs)
        schedule = schedule if replace is None else replace(size, schedule)
        ran.extend((size, step) for step in schedule)
        return schedule

    chunks.plan = watch
    try:
        yield ran
    finally:
        chunks.plan = plan
