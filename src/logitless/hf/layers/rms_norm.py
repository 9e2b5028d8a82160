"""RMSNorm modules: over the hidden size or each head, with `weight` or `1 + weight`."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.deepspeed import full_shape
from logitless.compat.modules import children, own_tensors, stored
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.layers.fp8 import normalise_for_fp8
from logitless.hf.layers.swap import Swap, is_plain, only_input
from logitless.hf.snapshot import Snapshot
from logitless.hf.stubs import call_stub, require_one_input, stub
from logitless.ops.checks import FP8_ALL
from logitless.ops.layers.rms_norm import Norm, formula, normalise

KINDS = ("rms_norm",)
_NOT_NORMS = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d


def is_candidate(module: nn.Module) -> bool:
    """A module that is only a weight of one dimension. Under an engine any weight looks so, hence the last test."""
    weight = stored(module, "weight")
    if children(module) or not torch.is_tensor(weight) or weight.dim() != 1:
        return False
    return not isinstance(module, _NOT_NORMS) and not hasattr(module, "nf")


def recognise(module: Any, snapshot: Snapshot) -> str:
    require_one_input(module)
    # A sharded weight has lost its size. The first call brings the real one, and is probed again.
    sizes = getattr(module, "normalized_shape", None) or full_shape(stored(module, "weight"))
    probing.probed(lambda: _fit(module, (2, 4, max(sizes[-1], 16))), snapshot, [module])
    return "rms_norm"


def run(swap: Swap, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    x, weight = only_input(args, kwargs), stored(module, "weight")
    if not is_plain(weight) or weight.shape != x.shape[-1:] or weight.device != x.device:
        raise Unsupported("its weight is sharded, parametrized or on another device")
    norm = swap.probe(x, (x.dim(), x.shape[-1], weight.dtype), _probe, x, weight)
    swap.count()
    return normalise_for_fp8(swap, x, weight, norm) if swap.report.precision == FP8_ALL else normalise(x, weight, norm)


def _call(module: nn.Module, x: Tensor, weight: Tensor) -> Any:
    return call_stub(stub(module, weight=weight), x)


def _fit(module: nn.Module, shape: tuple[int, ...]) -> Norm:
    if torch.is_tensor(stored(module, "bias")):
        raise Unsupported("it has a bias, and there is a kernel only for RMSNorm")
    if any(each is not None for name, each in own_tensors(module).items() if name != "weight"):
        raise Unsupported("it holds more than a weight")
    ones = torch.ones(shape, dtype=torch.float32)
    offset = float(round(_call(module, ones * 2.0**20, ones.flatten()[: shape[-1]] * 0).flatten()[0].item()))
    # Far below the square root of epsilon, a value is only divided by that root.
    gain = _call(module, ones * 2.0**-40, ones.flatten()[: shape[-1]] - offset).flatten()[0].item() * 2.0**40
    norm = Norm(float(f"{gain**-2:.6g}") if gain else 0.0, offset, torch.float32)
    x, weight = probing.synthetic(shape, 0, spread=14), probing.synthetic(shape[-1:], 1)
    if not probing.is_same_function(_call(module, x, weight), formula(x, weight, norm)[0], (x, weight)):
        raise Unsupported("it is not an RMSNorm over the last dimension")
    return norm


def _probe(module: nn.Module, snapshot: Snapshot, like: Tensor, like_weight: Tensor, **options: Any) -> Norm:
    """The call's own dtypes, device and autocast decide where it rounds, and can decide the epsilon."""
    if torch.float64 in (like.dtype, like_weight.dtype):
        raise Unsupported("it is given float64, which stock norms round")
    shape = (*[2] * (like.dim() - 2), 8, like.shape[-1])[-max(like.dim(), 2) :]

    def probe() -> Norm:
        norm = _fit(module, shape)
        x = probing.synthetic(shape, 0, like.dtype, spread=10).detach().to(like.device)
        weight = probing.synthetic(shape[-1:], 1, like_weight.dtype).detach().to(like.device)
        got = _call(module, x, weight)
        coarse = max(torch.finfo(each.dtype).eps for each in (x, weight, got))
        if not probing.is_close(got, formula(x, weight, norm)[0], max(4 * coarse, 2e-5)):
            raise Unsupported(f"it computes something else in {like.dtype}")
        forms = [norm._replace(dtype=got.dtype, stepwise=stepwise) for stepwise in (False, True)]
        return min(forms, key=lambda form: probing.count_differences(got, formula(x, weight, form)[0]))

    return probing.probed(probe, snapshot, [module], **options)
