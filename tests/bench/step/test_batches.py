import torch

from logitless.bench.step.batches import make_batches
from logitless.bench.step.jobs import JOBS

CPU = torch.device("cpu")


def test_a_pair_shares_its_prompt_and_trains_on_the_rest():
    job = JOBS["qwen7b-lora-pairs"]
    (batch,) = make_batches(job, CPU, flatten=False)
    prompts = batch["input_ids"][:, :768]
    assert prompts[0].equal(prompts[1]) and prompts[6].equal(prompts[7]) and len(prompts.unique(dim=0)) == 4
    assert batch["attention_mask"].sum(1).tolist() == list(job.batches[0])
    assert (batch["labels"] != -100).sum(1).tolist() == [length - 768 for length in job.batches[0]]


def test_a_dense_batch_has_no_mask():
    assert make_batches(JOBS["tiny"], CPU, flatten=False)[0].keys() == {"input_ids", "labels"}


def test_a_flattened_batch_has_only_the_real_tokens():
    job = JOBS["qwen7b-qlora-ragged"]
    for lengths, batch in zip(job.batches, make_batches(job, CPU, flatten=True), strict=True):
        assert batch["input_ids"].shape == (1, sum(lengths)) and batch["max_length_q"] == max(lengths)
        assert batch["cu_seq_lens_q"].tolist() == [0, lengths[0], sum(lengths)]
        assert batch["cu_seq_lens_q"].dtype == torch.int32  # Flash attention takes no other.
