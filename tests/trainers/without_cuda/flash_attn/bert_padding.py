import torch.nn.functional as F
from einops import rearrange  # noqa: F401


def index_first_axis(values, indices):
    return values[indices]


def unpad_input(values, attention_mask):
    indices, lengths = attention_mask.flatten().nonzero()[:, 0], attention_mask.sum(1)
    return values.flatten(0, 1)[indices], indices, F.pad(lengths.cumsum(0), (1, 0)), int(lengths.max()), lengths


def pad_input(values, indices, rows, length):
    return (
        values.new_zeros(rows * length, *values.shape[1:]).index_copy(0, indices, values).unflatten(0, (rows, length))
    )
