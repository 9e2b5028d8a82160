"""`token_scores` under each engine: a loss over the scores trains as the same loss over the stock model's logits."""

import pytest
import torch

from logitless.hf import token_scores
from tests.engines import launch, loops, tensor_parallel, zero
from tests.engines.cases import BIAS, LORA_ON_HEAD, SOFT_CAP, TIED, TOKENS, UNTIED

TEMPERATURE = 0.8


class Scored:
    """Weights each token differently, so that the backward pass needs the head's weight again."""

    def loss(self, model, batch):
        if hasattr(loops.language_model(model), "_logitless"):
            scores = token_scores(model, **batch, outputs=["entropy"], temperature=TEMPERATURE)
            log_probs, entropy = scores.log_probs, scores.entropy
        else:
            labels = batch["labels"][:, 1:]
            every = (model(input_ids=batch["input_ids"]).logits[:, :-1] / TEMPERATURE).log_softmax(-1)
            log_probs = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)
            entropy = -(every.exp() * every).sum(-1) * (labels != -100)
        weights = torch.linspace(0.1, 1, log_probs.shape[1])
        return (weights.flip(0) * entropy - weights * log_probs).mean()


class DDP(Scored, loops.DDP):
    pass


class FSDP1(Scored, loops.FSDP1):
    pass


class FSDP2(Scored, loops.FSDP2):
    pass


class TensorParallel(Scored, tensor_parallel.TensorParallel):
    pass


class ZeRO(Scored, zero.ZeRO):
    pass


MATRIX = [
    (DDP("Scores, DDP"), [UNTIED]),
    (FSDP1("Scores, FSDP1, head alone", head_alone=True), [UNTIED, SOFT_CAP]),
    (FSDP2("Scores, FSDP2, head alone", head="alone"), [UNTIED, BIAS, LORA_ON_HEAD]),
    (TensorParallel("Scores, tensor parallel head"), [BIAS, LORA_ON_HEAD]),
    (ZeRO("Scores, ZeRO-3"), [UNTIED, TIED, LORA_ON_HEAD, TOKENS]),
]


@pytest.mark.parametrize(
    ("loop", "case"),
    [pytest.param(loop, case, id=f"{loop.name}: {case.name}") for loop, some in MATRIX for case in some],
)
def test_trains_as_stock(request, loop, case):
    launch.check_in_one_launch(request, loop, case)
