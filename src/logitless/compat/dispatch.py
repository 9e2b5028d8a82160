"""Working below autograd: dispatch modes, tensors without storage, and what an operator does to its arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


class WithoutStorage(Tensor):
    """A tensor whose subclass answers every operator in `__torch_dispatch__`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def shaped(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def operator_name(operator: Any) -> str:
    """Name an operator without its namespace or overload, such as "add_"."""
    return str(operator.overloadpacket.__name__)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operator changes in place."""
    parameters = operator._schema.arguments
    given = {**{each.name: value for each, value in zip(parameters, args, strict=False)}, **kwargs}
    return [given.get(each.name) for each in parameters if each.alias_info is not None and each.alias_info.is_write]


def is_cast(operator: Any) -> bool:
    return operator is torch.ops.aten._to_copy.default


def copies(operator: Any) -> bool:
    return is_cast(operator) or operator is torch.ops.aten.copy_.default
