"""The weight of bitsandbytes' 4-bit linear layer: NF4 or FP4, with or without nested statistics."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.modules import stored
from logitless.hf import probing
from logitless.hf.errors import Hooked, Unsupported
from logitless.hf.hooks import origin
from logitless.hf.snapshot import Snapshot
from logitless.kernels.layers.types import Blocks
from logitless.ops.backend import autocast_dtype, uses_triton
from logitless.ops.layers.four_bit import FourBit

KEEPS_DTYPE = True
# The layer's matmul may be in 16 bits, and at few tokens it has a kernel of its own that rounds elsewhere.
_TOLERANCE = 3e-2


def accepts(module: Any, snapshot: Snapshot, x: Tensor) -> bool:
    forward = snapshot.class_attribute(snapshot.field(module, "__class__"), "forward")
    if not (origin(forward).startswith("bitsandbytes.") and isinstance(module, nn.Linear)):
        return False
    if "compute_dtype" not in vars(module):
        return False
    _read_weight(module, None)  # It refuses what must not be called for a probe.
    # The real layer and no stub: its first call settles its compute dtype and casts its bias, and this is that call.
    call, autocast = functools.partial(_call, module, x), (x.device.type, autocast_dtype(x.device))
    results, trace = probing.traced(call, snapshot, [module], ignored=["quant_state"], autocast=autocast)
    if trace.replaced or trace.foreign_source():
        reason = trace.replaced[0] if trace.replaced else f"a 4-bit layer runs code from {trace.foreign_source()}"
        raise Hooked(reason, "undo that for the fast path")
    dtype = autocast[1] or vars(module)["compute_dtype"] or x.dtype
    if (failure := probing.kernel_failure("4-bit", functools.partial(_matches, module, dtype, *results))) is not None:
        raise Unsupported(failure)
    return True


def read(module: Any, cast: Callable[[Any], Any]) -> tuple[FourBit, Tensor | None]:
    weight, bias = _read_weight(module, module.compute_dtype), stored(module, "bias")
    if autocast_dtype(weight.blocks.codes.device) is None:
        return weight, bias
    return weight._replace(dtype=None), None if bias is None else cast(bias)


def _read_weight(module: Any, dtype: torch.dtype | None) -> FourBit:
    """Check on each call what the kernel relies on: merging, moving and loading all replace these tensors."""
    weight = stored(module, "weight")
    if (state := getattr(weight, "quant_state", None)) is None:
        # The layer's own call puts the state back, which may last until checkpointing repeats that call.
        raise Hooked("a 4-bit weight has lost its quantisation state", "that is how FSDP works")
    if state.shape != (module.out_features, module.in_features):
        raise Unsupported("a 4-bit weight is transposed or sharded")
    return read_codes(weight.data, state, dtype)


def read_codes(codes: Tensor, state: Any, dtype: torch.dtype | None = None) -> FourBit:
    """Take packed codes of any shape with bitsandbytes' quantisation state, or raise `Unsupported`."""
    nested, size = state.state2, state.shape.numel()
    if not uses_triton(codes.device, state.dtype):
        raise Unsupported("4-bit weights are decoded only by a Triton kernel")
    if vars(state).get("packing_format_for_cpu"):
        raise Unsupported("a 4-bit weight is packed for inference on the CPU")
    if 2 * codes.nbytes != size:
        raise Unsupported("a 4-bit weight is transposed or sharded")
    if size % 8 or codes.data_ptr() % 4 or not codes.is_contiguous():
        raise Unsupported("a 4-bit weight does not fill whole 32-bit words")
    if nested is None:
        blocks, scales = Blocks(codes, state.code, state.absmax, state.blocksize), [state.absmax]
    else:
        scales = [nested.code, nested.absmax, state.offset]
        blocks = Blocks(codes, state.code, state.absmax, state.blocksize, (*scales, nested.blocksize))
    for each in (state.code, *scales):
        if each.dtype is not torch.float32 or each.device != codes.device:
            raise Unsupported("a 4-bit weight's statistics are not fp32 tensors on its device")
    return FourBit(blocks, state.shape, dtype, state.dtype)


def _call(module: Any, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a synthetic x, the layer's output, a gradient for that, and x's."""
    x = probing.synthetic((1, 8, module.in_features), 0).to(like.device, like.dtype)
    y = type(module).forward(module, x)
    if y.dtype != x.dtype:
        raise Unsupported("a 4-bit layer changes its input's dtype")
    dy = probing.synthetic(y.shape, 1).detach().to(y.device, y.dtype)
    with torch.autograd.set_multithreading_enabled(False):  # The device's thread may be the one that waits for us.
        (dx,) = torch.autograd.grad(y, x, dy)
    return x.detach(), y.detach(), dy, dx


def _matches(module: Any, dtype: torch.dtype, x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> bool:
    """Compare our decoded weight with bitsandbytes' to the bit, and our results with the layer's."""
    weight, bias = _read_weight(module, None), stored(module, "bias")
    state = stored(module, "weight").quant_state
    # Not in x's dtype, which may be fp32 for a layer that multiplies in 16 bits, and would take twice the memory.
    return (
        all(decodes_alike(weight, state, each) for each in {state.dtype, dtype})
        and probing.is_close(weight.forward(x.to(state.dtype), bias), y, _TOLERANCE)
        and probing.is_close(weight.grad_input(dy.to(state.dtype)), dx, _TOLERANCE)
    )


def decodes_alike(weight: FourBit, state: Any, dtype: torch.dtype) -> bool:
    """Triton compiles a kernel for each dtype."""
    from bitsandbytes.functional import dequantize_4bit

    state = copy.copy(state)
    state.dtype = dtype
    return torch.equal(weight.decode(dtype), dequantize_4bit(weight.blocks.codes, state))
