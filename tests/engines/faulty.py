"""Two habits of other fused losses, kept to show that the regression tests can tell them from the patch."""

import types

import torch
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutputWithPast

import logitless
from tests.hf import tiny


class LossFromWeight(torch.autograd.Function):
    """Right for a plain weight that has the hidden states' dtype."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        logits = hidden @ weight.T
        kept = labels != -100
        slope = logits.float().softmax(-1) - F.one_hot(labels.clamp(min=0), logits.shape[-1])
        ctx.save_for_backward(hidden, weight, (slope * kept[:, None] / kept.sum()).to(logits.dtype))
        return F.cross_entropy(logits.float(), labels)

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight, slope = ctx.saved_tensors
        return upstream * (slope @ weight), upstream * (slope.T @ hidden), None


def read_weight_from_outside(model):
    """Replace the forward with one that takes `lm_head.weight` in training, and does not call the head."""

    def forward(self, input_ids, labels, position_ids=None, num_items_in_batch=None, **kwargs):
        if not self.training:
            return type(self).forward(self, input_ids, labels=labels, num_items_in_batch=num_items_in_batch)
        hidden = self.model(input_ids, position_ids=position_ids).last_hidden_state
        labels = tiny.shifted(labels).flatten()
        loss = LossFromWeight.apply(hidden.flatten(0, 1), self.lm_head.weight, labels)
        if num_items_in_batch is not None:
            loss = loss * (labels != -100).sum() / num_items_in_batch
        return CausalLMOutputWithPast(loss=loss)

    model.forward = types.MethodType(forward, model)


def ignore_shift_labels(model):
    """Patch the model, but let an evaluation look at `labels` alone."""
    logitless.patch(model)
    patched = model.forward

    def forward(self, shift_labels=None, **kwargs):
        return patched(shift_labels=shift_labels if self.training else None, **kwargs)

    model.forward = types.MethodType(forward, model)
