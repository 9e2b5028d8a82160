"""A frozen stack of weights that is stored in 4 bits, and is to all other code the tensor that it stands for.

It has that tensor's name, shape and dtype, so PEFT targets it and lays its adapter out as for the 16-bit model. Any
operator gets it decoded, so packed bytes never reach a stock matmul. Only our kernels take the codes themselves.
"""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.autograd import tensors_in
from logitless.compat.dispatch import WithoutStorage, is_cast, operator_name, written_arguments

MOST_VALUES = 2**31 - 1
"""bitsandbytes counts a tensor's values in 32 bits."""
_CANNOT_TRAIN = (
    "logitless: 4-bit experts cannot be trained. Put LoRA on them, or keep them in 16 bits with "
    "nf4_config(llm_int8_skip_modules=['lm_head', 'experts'])."
)


class FourBitStack(WithoutStorage):
    codes: Tensor
    quant_state: Any
    """bitsandbytes' `QuantState`."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FourBitStack({self.quant_state.quant_type}, {list(self.shape)}, {self.dtype}, {self.device})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """This is how `Module.to` moves a parameter."""
        if isinstance(value, FourBitStack):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.codes, self.quant_state = value.codes, value.quant_state
        else:
            self.detach().copy_(value)

    @property
    def compute_dtype(self) -> torch.dtype:
        """Of the kernels' matmuls without autocast. It outlasts a cast, such as PEFT's of every weight to fp32."""
        return vars(self.quant_state)["compute_dtype"]

    def storage(self) -> Any:
        """safetensors asks for this once it has found no address."""
        raise RuntimeError(
            "logitless: 4-bit experts have no storage. To save the model, call logitless.dequantize_experts first."
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        """A view is of decoded values, so the write would not reach the codes."""
        values = self.decoded()
        values[index] = value
        self.copy_(values)

    def decoded(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.codes, self.quant_state).view(self.shape).to(self.dtype)

    def copied(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> "FourBitStack":
        """Copy the codes, so that a cast or a move leaves the weight in 4 bits."""
        codes, state = self.codes.to(device or self.device, copy=True), copy.deepcopy(self.quant_state)
        state.to(codes.device)
        return _stack(codes, state, dtype or self.dtype)

    def change(self, operator: Any, *args: Any, **kwargs: Any) -> None:
        """Apply an in-place operator to the decoded values and quantise them again, as PEFT merges into 4 bits."""
        if self.requires_grad:
            raise RuntimeError(_CANNOT_TRAIN)
        values = operator(self.decoded(), *args, **kwargs)
        if torch.equal(values, self.decoded()):  # DDP writes a weight's own values back, and rounding would move them.
            return
        warnings.warn("logitless: 4-bit experts are quantised again, which rounds a small update away", stacklevel=1)
        new: Any = quantized(values.to(self.quant_state.dtype), self.quant_state.quant_type, self.quant_state.nested)
        for target, source in zip(_tensors(self), _tensors(new), strict=True):  # In place, for aliases and graphs.
            target.copy_(source)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, first = operator_name(func), kwargs or {}, args[0]
        if isinstance(first, cls):
            if name in ("detach", "alias"):
                with torch.inference_mode(first.is_inference()):
                    return _stack(first.codes, first.quant_state, first.dtype)
            if name == "clone" or (is_cast(func) and (kwargs.get("dtype") or first.dtype).is_floating_point):
                return first.copied(kwargs.get("dtype"), kwargs.get("device"))
            if name == "set_" and getattr(args[1], "codes", None) is first.codes:  # As a parametrization does.
                return first
        if written := [each for each in tensors_in(written_arguments(func, args, kwargs)) if isinstance(each, cls)]:
            if len(written) > 1 or written[0] is not first:  # As by an optimizer's step on many weights.
                raise RuntimeError(_CANNOT_TRAIN)
            first.change(func, *_decoded(args[1:]), **{key: _decoded(value) for key, value in kwargs.items()})
            return first
        # torch ties a view to its base, and both must be made in the same mode.
        with torch.inference_mode(first.is_inference() if func.is_view else torch.is_inference_mode_enabled()):
            result = func(*_decoded(args), **{key: _decoded(value) for key, value in kwargs.items()})
            # A loop over the experts would otherwise keep a whole decoded stack alive for each.
            return result.clone() if name == "select" else result


def quantized(
    weight: Tensor, quant_type: str = "nf4", nested: bool = True, compute_dtype: torch.dtype | None = None
) -> nn.Parameter:
    """Return `weight` as a frozen parameter in 4 bits, whose matmuls are to be in `compute_dtype` or its own."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.detach().contiguous(), compress_statistics=nested, quant_type=quant_type)
    vars(state)["compute_dtype"] = compute_dtype or weight.dtype  # There it follows every alias and copy.
    return nn.Parameter(_stack(codes, state, weight.dtype), requires_grad=False)


def _stack(codes: Tensor, state: Any, dtype: torch.dtype) -> FourBitStack:
    stack = FourBitStack.shaped(state.shape, dtype, codes.device)
    stack.codes, stack.quant_state = codes, state
    return stack


def _decoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_decoded(each) for each in value]
    return value.decoded() if isinstance(value, FourBitStack) else value


def _tensors(stack: FourBitStack) -> list[Tensor]:
    state = stack.quant_state
    return [stack.codes, state.absmax, *([state.offset, state.state2.absmax] if state.nested else [])]
