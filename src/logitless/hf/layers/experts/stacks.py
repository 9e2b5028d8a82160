"""Finding and reading the stacked weights of an experts module."""

import functools
from typing import Any

from torch import Tensor, nn

from logitless.compat.deepspeed import full_shape, is_gathered
from logitless.compat.modules import children, stored
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.layers.experts.four_bit import FourBitStack
from logitless.hf.layers.swap import is_plain
from logitless.hf.layers.weights import four_bit
from logitless.hf.snapshot import Memo
from logitless.ops.layers.experts.stacks import Stack

_NAMES = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
STATE = tuple({each for pair in _NAMES for name in pair for each in (name, f"{name}_bias")})
"""Every name under which an experts module may keep weights."""


def names_of(module: nn.Module) -> tuple[str, ...]:
    """Name the module's weights of the first projection and of the second, or nothing if it lacks them."""
    return next((pair for pair in _NAMES if all(isinstance(stored(module, name), Tensor) for name in pair)), ())


def shape_of(module: nn.Module, name: str) -> tuple[int, ...]:
    """Return a weight's whole shape, without gathering it."""
    return full_shape(stored(module, name))


def require_readable(module: nn.Module, memo: Memo) -> None:
    """Refuse unless the kernels can take the module's weights as they are now."""
    for name, steps in children(module).get("parametrizations", {}).items():
        raise Unsupported(f"its {name} is computed on each call, by {type(steps[-1]).__name__}")
    for name in STATE:
        if isinstance(tensor := stored(module, name), FourBitStack):
            _require_decodable(tensor, name, memo)
        elif tensor is not None and (not is_plain(tensor) or tensor.itemsize < 2):
            what = "offloaded" if tensor.is_meta else f"a {type(tensor).__name__} of {tensor.dtype}"
            raise Unsupported(f"its {name} is {what}, not a plain tensor of 16 bits or more")


def read(module: nn.Module, name: str, has_bias: bool, transposed: bool) -> Stack:
    """Look the tensors up as the stock forward does, which may have an engine gather them."""
    weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if has_bias else None
    if isinstance(weight, FourBitStack):
        codes = four_bit.read_codes(weight.codes, weight.quant_state)
        return Stack(None, _as_it_is_now(bias), transposed=transposed, codes=codes)
    return Stack(_as_it_is_now(weight), _as_it_is_now(bias), transposed=transposed)


def _as_it_is_now(tensor: Any) -> Any:
    """A view keeps this call's values if a hook then replaces `.data`. Only ZeRO-3 does that to free and refill it."""
    return tensor if tensor is None or is_gathered(tensor) else tensor.view_as(tensor)


def _require_decodable(stack: FourBitStack, name: str, memo: Memo) -> None:
    if stack.requires_grad:
        raise Unsupported(f"its 4-bit {name} requires a gradient", "freeze it")
    codes, state = stack.codes, stack.quant_state
    is_right = functools.partial(four_bit.decodes_alike, four_bit.read_codes(codes, state), state, state.dtype)
    if failure := memo.get((name, codes.device, state.dtype), lambda _: probing.kernel_failure("4-bit", is_right)):
        raise Unsupported(failure)
