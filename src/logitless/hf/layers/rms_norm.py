"""RMSNorm modules: over the hidden size or each head, with `weight` or `1 + weight`."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf import probing as trial
from logitless.hf.layers.swap import NOT_ONE_TENSOR, at_work, is_plain, only_input
from logitless.hf.stubs import bare_copy
from logitless.ops.layers.rms_norm import Norm, formula, normalise


def is_candidate(module: nn.Module) -> bool:
    """A module that is only a weight of one dimension. Under an engine any weight looks so, hence the last test."""
    weight = getattr(module, "weight", None)
    if module._modules or not torch.is_tensor(weight) or weight.dim() != 1:
        return False
    return not isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd) and not hasattr(module, "nf")


def recognise(module: Any) -> str:
    # A sharded weight has lost its size. The first call brings the real one, and is probed again.
    sizes = getattr(module, "normalized_shape", None) or getattr(module.weight, "ds_shape", module.weight.shape)
    _fit(module, (2, 4, max(sizes[-1], 16)))
    return "rms_norm"


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if (swap := at_work(module)) is not None:
        x, weight = only_input(args, kwargs), module.weight
        if x is None:
            swap.decline(NOT_ONE_TENSOR)
        elif not is_plain(weight) or weight.shape != x.shape[-1:] or weight.device != x.device:
            swap.decline("its weight is not a plain tensor that fits the input")
        elif norm := swap.form(module, x, (x.dim(), x.shape[-1], weight.dtype), lambda: _probe(module, x, weight)):
            swap.count()
            return normalise(x, weight, norm)
    return binding.call_inner(module, *args, **kwargs)


def _run(module: nn.Module, x: Tensor, weight: Tensor) -> Any:
    stand_in = bare_copy(module)
    stand_in._parameters = {}
    vars(stand_in).update(dict.fromkeys(module._parameters), weight=weight)
    return type(module).forward(stand_in, x)


def _fit(module: nn.Module, shape: tuple[int, ...]) -> Norm:
    if torch.is_tensor(getattr(module, "bias", None)):
        raise trial.Unrecognised("it has a bias")
    if any(each is not None for name, each in {**module._parameters, **module._buffers}.items() if name != "weight"):
        raise trial.Unrecognised("it holds more than a weight")
    ones = torch.ones(shape, dtype=torch.float32)
    offset = float(round(_run(module, ones * 2.0**20, ones.flatten()[: shape[-1]] * 0).flatten()[0].item()))
    # Far below the square root of epsilon, a value is only divided by that root.
    gain = _run(module, ones * 2.0**-40, ones.flatten()[: shape[-1]] - offset).flatten()[0].item() * 2.0**40
    norm = Norm(float(f"{gain**-2:.6g}") if gain else 0.0, offset, torch.float32)
    x, weight = trial.made_up(shape, 0, spread=14), trial.made_up(shape[-1:], 1)
    if not trial.is_same_function(_run(module, x, weight), formula(x, weight, norm)[0], (x, weight)):
        raise trial.Unrecognised("it is not an RMSNorm over the last dimension")
    return norm


def _probe(module: nn.Module, like: Tensor, like_weight: Tensor) -> Norm:
    """The call's own dtypes, device and autocast decide where it rounds, and can decide the epsilon."""
    if torch.float64 in (like.dtype, like_weight.dtype):
        raise trial.Unrecognised("it is given float64, which stock norms round")
    shape = (*[2] * (like.dim() - 2), 8, like.shape[-1])[-max(like.dim(), 2) :]
    norm = _fit(module, shape)
    x = trial.made_up(shape, 0, like.dtype, spread=10).detach().to(like.device)
    weight = trial.made_up(shape[-1:], 1, like_weight.dtype).detach().to(like.device)
    got = _run(module, x, weight)
    coarse = max(torch.finfo(each.dtype).eps for each in (x, weight, got))
    if not trial.is_close(got, formula(x, weight, norm)[0], max(4 * coarse, 2e-5)):
        raise trial.Unrecognised(f"it computes something else in {like.dtype}")
    forms = [norm._replace(dtype=got.dtype, stepwise=stepwise) for stepwise in (False, True)]
    return min(forms, key=lambda form: trial.distance(got, formula(x, weight, form)[0]))
