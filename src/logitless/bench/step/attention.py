"""Causal attention within each sample of a flattened batch, with no mask: what the peers do best on padded jobs."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from logitless.bench.failures import Unavailable

NAME = "bench_varlen"
CAUSAL_WINDOW = (-1, 0)


def register_varlen_attention(device: torch.device) -> str:
    """Return the name to give as `attn_implementation`. transformers builds no mask for a name of ours."""
    kernel = _torch_kernel() if device.type == "cuda" else _sample_by_sample

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
        """Map `[1, heads, tokens, width]` to `[1, tokens, heads, width]`."""
        # Contiguous, since the compiler takes the kernel's results to have the strides of its inputs.
        q, k, v = (each.squeeze(0).transpose(0, 1).contiguous() for each in (q, k, v))
        bounds, longest = options["cu_seq_lens_q"], options["max_length_q"]
        return kernel(q, k, v, bounds, bounds, longest, longest, scale=options["scaling"])[None], None

    AttentionInterface.register(NAME, attention)
    return NAME


def _torch_kernel() -> Callable[..., Any]:
    if torch.__version__ < "2.11":
        raise Unavailable(f"torch {torch.__version__} lacks the variable-length attention of 2.11; try flatten=False")
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes grouped heads unasked.
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return partial(varlen_attn, window_size=CAUSAL_WINDOW, **grouped)


def _sample_by_sample(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, *_: Any, scale: float) -> Tensor:
    """Compute the same on a CPU, which has no such kernel. Tensors are `[tokens, heads, width]`."""
    attend: Callable[..., Tensor] = partial(
        F.scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True
    )
    samples = [[each[start:end].transpose(0, 1) for each in (q, k, v)] for start, end in pairwise(bounds.tolist())]
    return torch.cat([attend(*sample) for sample in samples], 1).transpose(0, 1)
