"""A copy of a model that runs all of its code on the CPU, with synthetic weights, in little time and memory.

No real weight is read, so the copy can be made of a sharded, quantised or offloaded model. A large weight is a view
with overlapping rows of a short random vector, and a matmul with it costs no more than one with 16 input features.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from logitless.compat import modules
from logitless.compat.weights import GROUPED_MATMULS, full_shapes, unwrapped
from logitless.hf import binding
from logitless.hf.errors import Unsupported

_LARGE = 2**18
"""Elements of a weight from which it is an overlapping view."""
_MOST = 2**24
"""Elements of such a weight that any operation but a matmul may work on."""
_FOLD = 16
_MATMULS = {"matmul", "__matmul__", "mm", "bmm", "addmm", *GROUPED_MATMULS}
_FREE = {"__get__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "transpose", "t", "to", "float", "type"}
# Without the first two, transformers can hook the copy to collect its hidden states and router logits.
_LEFT_OUT = (modules.COMPILED_CALL, modules.HAS_RECORDERS, modules.ACCELERATE_FORWARD, modules.ACCELERATE_HOOK)
_DROPOUTS = (F.dropout, torch.dropout)


class SyntheticModel:
    """The copy of `model`, in which `head` has become `new_head`."""

    def __init__(self, model: nn.Module, head: nn.Module, new_head: nn.Module, seed: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._shapes, self._generator = full_shapes(model), torch.Generator().manual_seed(seed)
        self.copies: dict[nn.Module, Any] = {head: new_head}
        self.model = self._copy(model)

    def _copy(self, module: nn.Module) -> Any:
        if module in self.copies:
            return self.copies[module]
        inner = unwrapped(module)
        if inner is not module:
            return self._copy(inner)
        copy = self.copies[module] = self._linear(module) if _is_quantised(module) else self._with_new_tensors(module)
        return copy

    def _with_new_tensors(self, module: nn.Module) -> Any:
        copy = modules.without_hooks(module)
        state, shapes = vars(copy), self._shapes[module]
        for name in [*shapes, *_LEFT_OUT, *(name for name in state if name.startswith(binding.PREFIX))]:
            state.pop(name, None)
        state[modules.PARAMETERS] = dict.fromkeys(state[modules.PARAMETERS].keys()) | {
            name: self._weight(shape, name, isinstance(module, nn.Embedding)) for name, shape in shapes.items()
        }
        state[modules.BUFFERS] = {name: self._on_host(each) for name, each in state[modules.BUFFERS].items()}
        state[modules.CHILDREN] = {
            name: None if child is None else self._copy(child) for name, child in modules.children(module).items()
        }
        if "trainable_tokens_delta" in state[modules.CHILDREN]:
            # PEFT copies the whole table to put the trained rows in. One synthetic row is as good as another.
            state[modules.CHILDREN]["trainable_tokens_delta"] = nn.ParameterDict()
        state.update({name: self._on_host(each) for name, each in state.items() if torch.is_tensor(each)})
        if modules.CHECKPOINT_FUNCTION in state:
            state[modules.CHECKPOINT_FUNCTION] = lambda function, *args, **kwargs: function(*args, **kwargs)
        return copy

    def _linear(self, module: Any) -> nn.Linear:
        linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        vars(linear)[modules.PARAMETERS]["weight"] = self._weight(tuple(linear.weight.shape), "weight")
        return linear

    def _weight(self, shape: tuple[int, ...], name: str, is_table: bool = False) -> Tensor:
        """No gate or scale is left at zero, where it would hide what lies behind it."""
        if len(shape) < 2:
            return self._normal(shape, 0.1) + (0.0 if "bias" in name else 0.7)
        spread = 1.0 if is_table else max(*shape[-2:], 1) ** -0.5
        if math.prod(shape) < _LARGE:
            return self._normal(shape, spread)
        return self._normal((sum(shape),), spread).as_strided(shape, [1] * len(shape))

    def _normal(self, shape: tuple[int, ...], spread: float) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype) * spread

    def _on_host(self, tensor: Tensor | None) -> Tensor | None:
        """Buffers keep their values, since they hold frequencies and tables of indices."""
        if tensor is None:
            return None
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        if not tensor.is_meta:
            return tensor.detach().to("cpu", dtype, copy=True)
        return self._weight(tuple(tensor.shape), "").to(dtype)


def _is_quantised(module: nn.Module) -> bool:
    if not all(isinstance(vars(module).get(name), int) for name in ("in_features", "out_features")):
        return False
    # Looking a parameter up by its name would make ZeRO-3 gather it, on this rank alone.
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return any(not each.is_floating_point() or each.itemsize == 1 or hasattr(each, "quant_state") for each in tensors)


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and value.stride()[-2:] == (1, 1) and min(value.shape[-2:]) > 1


class SyntheticMath(TorchFunctionMode):
    """The mode in which a `SyntheticModel` runs. It also makes dropout a plain factor, so that runs can be compared."""

    has_dropout = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.compute(func, getattr(func, "__name__", ""), args, kwargs or {})

    def compute(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _FREE:
            return func(*args, **kwargs)
        if func in _DROPOUTS:
            scaled = _scaled(*args, **kwargs)
            self.has_dropout |= bool(args) and scaled is not args[0]
            return scaled
        if name == "rand" and args in (([],), ((),)):
            return torch.ones(())  # So LayerDrop skips no layer.
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise Unsupported("its layers communicate between ranks")
        large = next((index for index, each in enumerate(args) if _is_large(each)), None)
        return func(*args, **kwargs) if large is None else _with_large(func, name, args, kwargs, large)


def _scaled(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Tensor:
    return input * (1 - p / 2) if training and train and p else input


def _with_large(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], index: int) -> Any:
    weight = args[index]
    if name == "embedding":
        return weight[args[0]]
    if name == "linear" and index == 1:
        return func(_folded(args[0]), weight[:, :_FOLD].contiguous(), *args[2:], **kwargs)
    if name in _MATMULS and index > 0:
        operands = _folded(args[index - 1]), weight[..., :_FOLD, :].contiguous()
        return func(*args[: index - 1], *operands, *args[index + 1 :], **kwargs)
    is_view = name == "__getitem__" and not (torch.is_tensor(args[1]) and args[1].ndim)
    if weight.numel() > _MOST and not is_view:
        raise Unsupported(f"it applies `{name}` to a weight that is too large to probe")
    return func(*args, **kwargs)


def _folded(x: Tensor) -> Tensor:
    """Add up every 16th feature. Multiplying that by a weight's first rows is as if the weight repeated them."""
    if x.shape[-1] <= _FOLD:
        return x
    return F.pad(x, (0, -x.shape[-1] % _FOLD)).unflatten(-1, (-1, _FOLD)).sum(-2)
