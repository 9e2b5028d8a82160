import pytest

from logitless.bench.step.jobs import JOBS, choose_jobs


def test_patterns_and_short_names_choose_each_job_once_in_order():
    assert list(choose_jobs(["moe-*", "1b", "moe-full"])) == ["moe-full", "moe-lora", "moe-qlora", "llama1b-full"]


def test_a_pattern_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match=r"'70b\*'"):
        choose_jobs(["70b*"])


def test_tokens_leave_out_the_padding():
    padded = JOBS["qwen7b-lora-padded"]
    assert round(1 - padded.tokens / (8 * padded.length), 2) == 0.6


@pytest.mark.parametrize("name", JOBS)
def test_a_shrunken_job_keeps_its_padding_its_prompt_and_its_targets(name):
    job, small = JOBS[name], JOBS[name].shrunken()
    assert (small.padded, bool(small.prompt)) == (job.padded, bool(job.prompt))
    assert small.prompt < min(map(min, small.batches)) and small.length < 128
