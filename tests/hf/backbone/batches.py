"""Batches written as strings, and the comparison of an unpadded step with the stock one."""

import pytest
import torch
import transformers

import logitless
from tests.hf import tiny

if not hasattr(transformers.AttentionInterface, "get_interface"):
    pytest.skip("this transformers is never unpadded", allow_module_level=True)

SHARED = ("abcdefghijklmn", "opqrstu.......", "abcdefghijkxy.", "..vwxyz.......", "abcdzyx.......")
"""Padding on both sides, and prompts at two depths in rows that are not neighbours."""
SHARED_COMPUTED = 14 + 7 + 2 + 5 + 3


def padded(*rows, device="cpu"):
    """Letters are tokens and dots are padding. Every token that follows a real one is a target."""
    ids = torch.tensor([[ord(letter) for letter in row] for row in rows or SHARED], device=device)
    real = ids != ord(".")
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real & real.roll(1, 1), -100)}


def packed(*rows, device="cpu"):
    """Spaces part the samples of a row."""
    ids = torch.tensor([[ord(letter) for letter in row.replace(" ", "")] for row in rows], device=device)
    positions = torch.tensor([[at for each in row.split() for at in range(len(each))] for row in rows], device=device)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def twins(change=lambda model: None, family="llama", **changes):
    """A stock model, a patched one and its report. `change` edits each in place or returns a wrapper."""
    stock, patched = (tiny.fill(change(each) or each) for each in (tiny.model(family, **changes) for _ in range(2)))
    return stock, patched, logitless.patch(patched)


def assert_unpadded(stock, patched, report, inputs=None, computed=None, **options):
    """One step equals the stock one, and the backbone ran on a flat row of `computed` tokens."""
    inputs, before = inputs or padded(), (report.unpadded_calls, report.tokens_computed)
    output, _ = tiny.assert_same_step(stock, patched, inputs, **options)
    assert report.unpadded_calls == before[0] + 1, report.padded_calls
    assert computed is None or report.tokens_computed - before[1] == computed
    return output


def assert_steps_aside(stock, patched, report, reason, inputs=None):
    """One step equals the stock one, computes every position, and the report says why."""
    report.padded_calls.clear()
    skipped = report.tokens_given - report.tokens_computed
    output, _ = tiny.assert_same_step(stock, patched, inputs or padded())
    assert len(report.padded_calls) == 1 and reason in next(iter(report.padded_calls)), report.padded_calls
    assert report.tokens_given - report.tokens_computed == skipped
    assert reason in str(report)
    return output
