"""The guard leaves a call unpadded, and still blames the right row."""

import pytest
import torch

from logitless.finetune.guard.batches import Recorder, most_suspect
from logitless.hf import token_scores
from tests.hf.backbone.batches import padded, twins


@pytest.fixture(scope="module")
def llama():
    return twins()


@pytest.mark.parametrize(("weight", "rows"), [(1e6, [2]), (torch.nan, [0, 2])])
def test_rows_that_share_a_prompt_with_the_culprit_are_not_blamed(llama, weight, rows):
    """Attention carries a NaN through its mask, to the rest of the row that computes the prompt."""
    _, model, report = llama
    recorder, inputs, before = Recorder(model), padded(), report.unpadded_calls
    weights = torch.ones(5, 13)
    weights[2, 11] = weight
    (token_scores(model, **inputs).log_probs * weights).sum().backward()
    recorder.remove()
    assert report.unpadded_calls == before + 1
    assert [each.ids for each in most_suspect(recorder.suspects())] == inputs["input_ids"][rows].tolist()


def test_a_zero_row_is_found_at_its_position_in_the_batch():
    _, model, report = twins()
    model.model.embed_tokens.requires_grad_(False).weight[ord("w")] = 0
    recorder = Recorder(model)
    model(**padded()).loss.backward()
    (found,) = most_suspect(recorder.suspects())
    assert (found.ids[2], found.position, found.has_zero_row, report.unpadded_calls) == (ord("v"), 3, True, 1)
