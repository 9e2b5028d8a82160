"""Calling the head with `precision="fp8"`, and watching its FP8 matmuls."""

import warnings

import pytest
import torch

import logitless
from tests.ops import reference

GRADIENT_ERROR = 6e-3


@pytest.fixture
def matmuls(monkeypatch):
    """The shapes of the FP8 matmuls that ran, each held to what the GPU's library asks of its operands."""
    shapes, multiply = [], torch._scaled_mm

    def watched(left, right, *args, **kwargs):
        assert left.dtype == right.dtype == torch.float8_e4m3fn and kwargs["out"].is_contiguous()
        assert left.is_contiguous() and right.T.is_contiguous() and not right.shape[0] % 16 + right.shape[1] % 16
        shapes.append((*left.shape, right.shape[1]))
        return multiply(left, right, *args, **kwargs)

    monkeypatch.setattr(torch, "_scaled_mm", watched)
    return shapes


def ask(*tensors, **options):
    return logitless.linear_cross_entropy(*tensors, **options, precision="fp8")


def in_fp8(*tensors, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "logitless: precision")
        return ask(*tensors, **options)


def check(tensors, upstream=None, **options):
    got = reference.evaluate(in_fp8, tensors, upstream, **options)
    want = reference.evaluate(reference.linear_cross_entropy, [*map(reference.exact, tensors)], upstream, **options)
    errors = [*map(reference.error, got[1:], want[1:])]
    assert errors and max(errors) <= GRADIENT_ERROR, errors
    assert torch.equal(got[0], logitless.linear_cross_entropy(*tensors, **options))
    return got
