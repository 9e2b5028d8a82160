"""A frozen stack of weights that is stored in 4 bits, and is to all other code the tensor that it stands for.

It has that tensor's name, shape and dtype, so PEFT targets it and lays its adapter out as for the 16-bit model. Any
operator gets it decoded, so packed bytes never reach a stock matmul. Only our kernels take the codes themselves.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.subclasses import WithoutStorage, is_cast, operator_name, written_by

MOST_VALUES = 2**31 - 1
"""bitsandbytes counts a tensor's values in 32 bits."""


class FourBitStack(WithoutStorage):
    codes: Tensor
    state: Any
    """bitsandbytes' `QuantState`."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FourBitStack({self.state.quant_type}, {list(self.shape)}, {self.dtype}, {self.device})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """This is how `Module.to` moves a parameter."""
        if not isinstance(value, FourBitStack):
            raise _frozen_error("data =")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.codes, self.state = value.codes, value.state

    def decoded(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.codes, self.state).view(self.shape).to(self.dtype)

    def converted(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> "FourBitStack":
        """Keep the codes. Nothing changes them, so copies on one device share them."""
        codes, state = self.codes.to(device or self.device), self.state
        if codes is not self.codes:
            (state := copy.deepcopy(state)).to(codes.device)
        return _stack(codes, state, dtype or self.dtype)

    def require_equal(self, values: Tensor) -> None:
        """DDP writes each weight's own values back into it, and quantising those again would change them."""
        values = _decoded(values).to(self.device, self.dtype).expand(self.shape)
        if not torch.equal(values, self.decoded()):
            raise _frozen_error("copy_")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, first = operator_name(func), kwargs or {}, args[0]
        if isinstance(first, cls):
            if name in ("detach", "alias", "clone"):
                with torch.inference_mode(first.is_inference()):
                    return first.converted()
            if is_cast(func) and (kwargs.get("dtype") or first.dtype).is_floating_point:
                return first.converted(kwargs.get("dtype"), kwargs.get("device"))
            if name == "set_" and getattr(args[1], "codes", None) is first.codes:  # As a parametrization does.
                return first
            if name == "copy_":
                first.require_equal(args[1])
                return first
        for each in written_by(func, args, kwargs):
            if any(isinstance(one, cls) for one in (each if isinstance(each, list) else [each])):
                raise _frozen_error(name)
        # torch ties a view to its base, and both must be made in the same mode.
        with torch.inference_mode(first.is_inference() if func.is_view else torch.is_inference_mode_enabled()):
            result = func(*_decoded(args), **{key: _decoded(value) for key, value in kwargs.items()})
            # A loop over the experts would otherwise keep a whole decoded stack alive for each.
            return result.clone() if name == "select" else result


def quantized(weight: Tensor, quant_type: str = "nf4", nested: bool = True) -> nn.Parameter:
    """Return `weight` as a frozen parameter in 4 bits."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.detach().contiguous(), compress_statistics=nested, quant_type=quant_type)
    return nn.Parameter(_stack(codes, state, weight.dtype), requires_grad=False)


def _stack(codes: Tensor, state: Any, dtype: torch.dtype) -> FourBitStack:
    stack = FourBitStack.shaped(state.shape, dtype, codes.device)
    stack.codes, stack.state = codes, state
    return stack


def _decoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_decoded(each) for each in value]
    return value.decoded() if isinstance(value, FourBitStack) else value


def _frozen_error(operator: str) -> RuntimeError:
    return RuntimeError(
        f"logitless: 4-bit experts cannot be changed in place, as by `{operator}`. To merge an adapter, load it on "
        "the 16-bit model, or call `dequantize()` on the base first."
    )
