"""Attention with torch's variable-length flash kernel, which is checked against plain torch at its first use."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.compat.attention import flash_varlen
from logitless.ops.backend import in_new_thread
from logitless.ops.layers.attention import plain
from logitless.ops.layers.attention.plain import AttentionOptions
from logitless.ops.layers.attention.sequences import Sequences

_FLASH_TOLERANCE = 0.03
"""Of a norm. Rounding to bf16 stays far below it, and one key too many in a short window is far above it."""


def suits(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    size = query.shape[-1]
    if size % 8 or value.shape[-1] % 8 or value.shape[-1] > size or not torch.backends.cuda.flash_sdp_enabled():
        return False
    return _has_flash(query.device, query.dtype, size, options.dropout)


@functools.cache
def _has_flash(device: torch.device, dtype: torch.dtype, size: int, dropout: float) -> bool:
    """Ask torch, whose limits depend on the card. ROCm's kernel is another one, and has not been tried."""
    if device.type != "cuda" or flash_varlen is None or torch.version.hip:
        return False
    sample = torch.empty(1, 1, 8, size, device=device, dtype=dtype, requires_grad=True)
    with torch.cuda.device(device), torch.enable_grad():
        params = torch.backends.cuda.SDPAParams(sample, sample, sample, None, dropout, True, False)
        return torch.backends.cuda.can_use_flash_attention(params)


@functools.cache
def failure(device: torch.device, dtype: torch.dtype, size: int, value_size: int, group: int) -> str | None:
    """Say what is wrong with the kernel on this device, if anything. It is private to torch, and so may change."""

    def check() -> float:
        with torch.autograd.set_multithreading_enabled(False):  # The device's own thread may be the caller.
            return _flash_error(device, dtype, [(2 * group, size), (2, size), (2, value_size)])

    outcome = "unpadded attention runs in plain torch, as torch's flash kernel"
    try:
        error = in_new_thread(check)
    except torch.OutOfMemoryError:  # That is no verdict on the kernel.
        raise
    except Exception as raised:
        return f"{outcome} raised {type(raised).__name__}: {raised}"
    return None if error < _FLASH_TOLERANCE else f"{outcome} differs from plain torch by {error:.2g}"


def _flash_error(device: torch.device, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> float:
    """Return the largest relative error of the output and the gradients, with and without prefixes and a window."""
    generator, lengths, errors = torch.Generator().manual_seed(0), [140, 1, 9], []
    keys = torch.cat(
        [torch.arange(140), torch.arange(131), torch.tensor([140]), torch.arange(3), torch.arange(141, 150)]
    )
    *tensors, upstream = (
        torch.randn(sum(lengths), *shape, generator=generator).to(device, dtype)
        for shape in [*shapes, (shapes[0][0], shapes[2][1])]
    )
    layouts = Sequences(lengths, lengths, None, device), Sequences(lengths, [140, 132, 12], keys, device)
    for sequences, window in itertools.product(layouts, (None, 4)):
        results, options = [], AttentionOptions(0.7 / shapes[0][1] ** 0.5, window)
        for function, precision in ((attend, dtype), (plain.attend, torch.float32)):
            inputs = [each.detach().to(precision).requires_grad_() for each in tensors]
            output = function(inputs[0], inputs[1], inputs[2], sequences, options)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream.to(precision))])
        errors += [(got - want).norm() / want.norm() for got, want in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    assert flash_varlen is not None
    key, value = sequences.gather(key, value)
    missing = query.shape[-1] - value.shape[-1]  # Latent attention has narrower values, and the kernel has one size.
    value = F.pad(value, (0, missing)) if missing else value
    windowed = options.window is not None and options.window < sequences.longest_key
    output = flash_varlen(
        *(each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value)),
        sequences.query_edges,
        sequences.key_edges,
        max(sequences.longest_query, 2),  # At 1 the kernel takes a path for decoding, which rearranges the heads.
        max(sequences.longest_key, 2),
        dropout_p=options.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=options.scale,
        window_size_left=options.window - 1 if options.window and windowed else None,
        window_size_right=0 if windowed else None,
    )[0]
    return output[..., :-missing] if missing else output
