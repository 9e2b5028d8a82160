"""Twins of which one has graphs, and the comparison of their steps. With a GPU the graphs are real ones."""

import peft
import torch

import logitless
from tests.hf import tiny
from tests.hf.backbone import batches  # noqa: F401  It skips the tests where nothing is unpadded.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rows(*lengths, seed=0):
    """A batch of random rows, padded on the right."""
    ids = torch.randint(3, tiny.VOCAB, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}
    return {name: each.to(DEVICE) for name, each in inputs.items()}


def lora(model, **options):
    options = {"r": 8, "lora_alpha": 32, "target_modules": "all-linear", **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


class Twins:
    """`change` edits each model in place or returns a wrapper. A first call, which is always eager, has been made."""

    def __init__(self, change=lambda model: None, family="llama", layers=1, **changes):
        models = (tiny.model(family, num_hidden_layers=layers, **changes) for _ in range(2))
        self.stock, self.patched = self.both = [tiny.fill(change(each) or each).to(DEVICE).train() for each in models]
        self.report = logitless.patch(self.patched, graphs=True)
        tiny.step(self.patched, rows(5, 3))

    def assert_replays(self, inputs=None, **options):
        before, inputs = self.report.replayed_calls, inputs or rows(9, 4)
        output, _ = tiny.assert_same_step(self.stock, self.patched, inputs, **options)
        assert self.report.replayed_calls == before + 1, self.report.eager_calls
        return output

    def assert_eager(self, reason, inputs=None):
        self.report.eager_calls.clear()
        before = self.report.replayed_calls
        tiny.assert_same_step(self.stock, self.patched, inputs or rows(9, 4))
        assert self.report.replayed_calls == before and reason in str(self.report), self.report.eager_calls

    def assert_settles(self, reason=None):
        """After a change, steps are right while they wait, and then are replayed or refused for `reason`."""
        self.assert_eager("replaced, moved or switched")
        for _ in range(4):
            tiny.assert_same_step(self.stock, self.patched, rows(9, 4))
        self.assert_replays() if reason is None else self.assert_eager(reason)

    def assert_same_gradients(self, run, tolerance=2e-5):
        """`run(model)` makes any number of forward and backward passes."""
        found = []
        for model in self.both:
            model.zero_grad()
            run(model)
            found.append(gradients(model))
        error, name = tiny.largest_error(found[1], found[0])
        assert error < tolerance, f"the gradient of {name} is off by {error:.1e}"


def gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
