"""Bad input gets an error that names the value, and the process stays usable."""

import re

import pytest
import torch

import logitless
from tests.ops.setups import DEVICE, TORCH


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


BAD = [
    ({"hidden": [[1.0]]}, TypeError, "hidden must be a tensor, got list"),
    ({"hidden": ones(2, 3, 8, dtype=torch.int64)}, TypeError, "got torch.int64"),
    (
        {"hidden": ones(2, 3, 8, dtype=torch.bfloat16)},
        TypeError,
        "hidden is torch.bfloat16 but weight is torch.float32",
    ),
    ({"hidden": ones()}, ValueError, "got shape []"),
    ({"weight": None}, TypeError, "weight must be a tensor, got None"),
    ({"weight": ones(8, 10)}, ValueError, "weight has shape [8, 10]"),
    ({"weight": ones(0)}, ValueError, "ZeRO-3"),
    ({"weight": ones(0, 8)}, ValueError, "weight has shape [0, 8]"),
    ({"weight": ones(10, 8, device="meta")}, TypeError, "on meta"),
    ({"target": ones(6, dtype=torch.int64)}, ValueError, "target has shape [6]"),
    ({"target": ones(2, 3)}, TypeError, "got torch.float32"),
    ({"target": ones(2, 3, dtype=torch.bool)}, TypeError, "got torch.bool"),
    ({"target": ones(2, 3, dtype=torch.int64, device="meta")}, ValueError, "target is on meta"),
    ({"target": [1]}, TypeError, "target must be a tensor, got list"),
    ({"bias": ones(9)}, ValueError, "bias must have shape [10], got [9]"),
    ({"class_weight": ones(11)}, ValueError, "class_weight must have shape [10], got [11]"),
    ({"token_weight": ones(6)}, ValueError, "token_weight must have shape [2, 3], got [6]"),
    ({"token_weight": ones(2, 3, requires_grad=True)}, ValueError, "token_weight requires a gradient"),
    ({"ignore_index": None}, TypeError, "ignore_index must be an int, got None"),
    ({"reduction": "avg"}, ValueError, "got 'avg'"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be in [0, 1], got 1.5"),
    ({"label_smoothing": "0.1"}, TypeError, "got '0.1'"),
    ({"z_loss": -1}, ValueError, "z_loss must not be negative, got -1"),
    ({"logit_scale": float("nan")}, ValueError, "logit_scale must be finite, got nan"),
    ({"softcap": 0}, ValueError, "softcap must be positive and finite, got 0"),
    ({"scratch_bytes": 1e9}, TypeError, "scratch_bytes must be an int, got 1000000000.0"),
    ({"scratch_bytes": -5}, ValueError, "got -5"),
    ({"smoothing": 0.1}, TypeError, "'smoothing'"),
]


@pytest.mark.parametrize("bad, kind, message", BAD, ids=[message for *_, message in BAD])
def test_bad_argument(bad, kind, message):
    good = {"hidden": ones(2, 3, 8), "weight": ones(10, 8), "target": ones(2, 3, dtype=torch.int64)}
    with pytest.raises(kind, match=re.escape(message)):
        logitless.linear_cross_entropy(**{**good, **bad})


@pytest.mark.parametrize("label", [150, -1, 2**40])
def test_a_label_out_of_range_is_named_with_its_position(route, label):
    hidden, weight, target, _ = route.inputs((3, 4))
    bad = target.clone()
    bad[2, 1] = label
    with pytest.raises(ValueError, match=re.escape(f"label {label} at position [2, 1] is out of range")):
        logitless.linear_cross_entropy(hidden, weight, bad)
    with pytest.raises(ValueError, match=re.escape(f"label {label} at position [2, 1]")):
        logitless.cross_entropy(hidden @ weight.T, bad)
    route.check([hidden, weight, target])


def test_minus_100_is_out_of_range_when_another_index_is_ignored():
    with pytest.raises(ValueError, match=r"label -100 .* ignore_index=-1"):
        logitless.linear_cross_entropy(*TORCH[1].inputs(), ignore_index=-1)
