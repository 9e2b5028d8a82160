"""A recipe's `code:` that trains the stock model with its own loss.

`model.type: huggingface` is no reference: its tiled loss leaves the head's gradient unscaled.
"""

from arctic_training.model.hf_factory import HFModelFactory
from arctic_training.model.liger_factory import LigerModelFactory


def give_labels(model, args, kwargs):
    """Without `labels` the forward computes no loss, and without a count it gives NaN on a rank with no targets."""
    aligned = kwargs["shift_labels"]
    return args, kwargs | {"labels": aligned, "num_items_in_batch": (aligned != -100).sum().clamp(min=1)}


def make(factory):
    model = HFModelFactory.__call__(factory)
    model.register_forward_pre_hook(give_labels, with_kwargs=True)
    return model


LigerModelFactory.create_model, LigerModelFactory.__call__ = HFModelFactory.create_model, make
