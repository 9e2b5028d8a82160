"""Made-up log-probs, and the comparison of two losses over them."""

from types import SimpleNamespace

import torch

ROWS, TOKENS = 8, 9


def batch(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(*shape, generator=generator, dtype=dtype)

    positions = torch.arange(TOKENS)
    mask = (positions >= torch.arange(ROWS)[:, None] % 3) & (positions < TOKENS - torch.arange(ROWS)[:, None] % 5)
    log_probs = -noise(ROWS, TOKENS).abs() - 0.1
    return SimpleNamespace(
        log_probs=log_probs.requires_grad_(),
        # Far enough from the policy that ratios are clipped on both sides, and hinges both open and shut.
        ref=log_probs.detach() + noise(ROWS, TOKENS),
        old=log_probs.detach() + 0.5 * noise(ROWS, TOKENS),
        mask=mask,
        advantages=noise(ROWS),
        desirable=torch.arange(ROWS) % 3 == 0,
    )


def assert_same_loss(got, want, log_probs, tolerance=1e-9):
    torch.testing.assert_close(got, want.reshape(()).to(got.dtype), rtol=tolerance, atol=0)
    got_gradient, want_gradient = (torch.autograd.grad(loss, log_probs)[0] for loss in (got, want))
    assert want_gradient.abs().max() > 1e-4
    torch.testing.assert_close(got_gradient, want_gradient, rtol=tolerance, atol=tolerance * 1e-2)
