"""What autograd and the dispatcher know but do not publish. Each default costs a fast path and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _private(path: str, default: Any) -> Callable[..., Any]:
    """Return torch's function at `path`, or one that always returns `default`."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if callable(found) else lambda *_: default


functorch_is_active = _private("_C._are_functorch_transforms_active", True)
has_storage = _private("_C._has_storage", False)
count_dispatch_modes = _private("_C._len_torch_dispatch_stack", 1)
retains_graph = _private("_C._autograd._get_current_graph_task_keep_graph", True)
_graph_task = _private("_C._current_graph_task_id", 0)
_has_forward_gradients = _private("_C._is_fwd_grad_enabled", False)
_saving_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", (None, None))
_allows_saving_hooks = _private("_C._autograd._saved_tensors_hooks_is_enabled", False)
_function_modes = _private("overrides._get_current_function_mode_stack", [NotImplemented])
_count_function_modes = _private("_C._len_torch_function_stack", 1)
_foreach_copy = _private("_foreach_copy_", NotImplemented)
_queue_callback = _private("autograd.Variable._execution_engine.queue_callback", NotImplemented)


def direct_apply(function: Any) -> Callable[..., Any]:
    """Return a Function's `apply` without its Python wrapper, which only torch.func needs."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def is_in_backward() -> bool:
    """Tell whether this thread runs a backward pass, and so perhaps checkpointing's recomputation."""
    return _graph_task() != -1


def may_be_recomputed() -> bool:
    """Tell whether checkpointing may repeat this call. The reentrant kind makes it inside a Function's forward."""
    return torch.is_grad_enabled() or not (_has_forward_gradients() or torch.is_inference_mode_enabled())


def has_saving_hooks() -> bool:
    return _saving_hooks(True) is not None


def saving_hooks() -> tuple[Any, Any]:
    """Return the innermost pack and unpack hooks, or two Nones."""
    return _saving_hooks(True) or (None, None)


def may_hook_saving() -> bool:
    """Tell whether saved-tensor hooks are allowed now, and would hide nobody else's."""
    return _allows_saving_hooks() and _saving_hooks(True) is None


def is_checkpointed() -> bool:
    """Tell whether a tensor that is saved now goes to the hooks of torch's non-reentrant checkpointing."""
    hooks = _saving_hooks(True)
    owners = "torch.utils.checkpoint", "logitless.hf.backbone.memory.measure"  # The second only counts for the first.
    return hooks is not None and getattr(hooks[0], "__module__", None) in owners


def saves_privately() -> bool:
    """Tell whether only autograd and checkpointing can keep a tensor that is made and saved now."""
    return (not has_saving_hooks() or is_checkpointed()) and not count_dispatch_modes()


def function_modes() -> list[Any]:
    """List the `TorchFunctionMode`s that are active, leaving out the one that only sets the default device."""
    if not _count_function_modes():
        return []
    return [mode for mode in _function_modes() if type(mode).__name__ != "DeviceContext"]


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, or else at once."""
    if _queue_callback(callback) is NotImplemented:
        callback()


def copy_each(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in a few launches for all of them where torch can."""
    if targets and _foreach_copy(targets, sources) is NotImplemented:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def without_subclass(tensor: Tensor) -> Tensor:
    """View a tensor as a plain one, in a way that torch.compile can trace too."""
    if not hasattr(torch._C, "DisableTorchFunctionSubclass"):
        return tensor.as_subclass(Tensor)
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.view_as(tensor)


def version(tensor: Tensor) -> int | None:
    """Return how often the tensor has been changed in place, or None where that is not counted."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def made_after(node: Any, other: Any) -> bool:
    """Tell whether the autograd node `node` may have been made after `other`."""
    return not hasattr(node, "_sequence_nr") or node._sequence_nr() > other._sequence_nr()


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in nested tuples, lists and dicts."""
    if isinstance(value, (dict, tuple, list)):  # torch 2.8 cannot trace a union of types.
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in tensors_in(each)]
    return [value] if torch.is_tensor(value) else []
