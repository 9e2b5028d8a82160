"""Where torch, accelerate, FSDP and transformers keep a module's hooks, children and tensors."""

from collections.abc import Callable
from typing import Any

from torch import nn

from logitless.compat.deepspeed import is_gathered

INPUT_HOOKS = ("_forward_pre_hooks",)
OUTPUT_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs")
"""The tables that decide which hooks a forward runs, and how they are called."""
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
CALL = ("__call__", "_call_impl")
"""The methods between a module's call and its forward."""
COMPILED_CALL = "_compiled_call_impl"
REPLICATE = "_replicate_for_data_parallel"
ACCELERATE_HOOK, ACCELERATE_FORWARD = "_hf_hook", "_old_forward"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
HAS_RECORDERS = "_output_capturing_hooks_installed"
LOSS_FUNCTION = "_loss_function"
"""Where a transformers model keeps a `loss_function` that was set on it."""
LOADERS = ("from_pretrained", "_from_config")
"""The class methods that make a transformers model and then still change it."""


def global_hooks(table: str) -> dict[int, Any]:
    """Return the hooks on all modules. A torch that keeps them elsewhere gets one unknown hook."""
    return getattr(nn.modules.module, f"_global{table}", {0: NotImplemented})


def keeps_hooks(name: str) -> bool:
    """Tell whether a module's attribute is one in which torch, accelerate or transformers keep hooks."""
    return name.startswith("_") and "_hook" in name


def children(module: nn.Module) -> dict[str, Any]:
    """Return the live table of children, in a fraction of the time of `named_children`."""
    return module.__dict__[CHILDREN]


def is_filled_in(module: nn.Module) -> bool:
    """Tell whether pickle has given this module and all below it their state."""
    return CHILDREN in vars(module) and all(each is None or is_filled_in(each) for each in children(module).values())


def own_tensors(module: nn.Module) -> dict[str, Any]:
    # Not by key: ZeRO-3's table would gather the parameter, perhaps on one rank alone.
    return dict([*module.__dict__[PARAMETERS].items(), *module.__dict__[BUFFERS].items()])


def stored(module: nn.Module, name: str) -> Any:
    """Return a parameter, or the plain attribute that FSDP1 makes of it, without running any parametrization."""
    state = module.__dict__
    return state[name] if name in state else state[PARAMETERS].get(name)


def has_weights(module: nn.Module) -> bool:
    return bool(module.__dict__[PARAMETERS]) or "weight" in module.__dict__


def without_fsdp(module: nn.Module) -> nn.Module:
    """Return the module inside an FSDP1 wrapper, or else the module itself."""
    return children(module).get("_fsdp_wrapped_module", module)


def without_wrappers(name: str) -> str:
    """Return a parameter's name without the parts that FSDP1, activation checkpointing and torch.compile add."""
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def is_container(module: nn.Module) -> bool:
    """Tell whether the module has no forward, and so is never called. A TorchScript class hides the one it has."""
    return getattr(type(module), "forward", None) is nn.Module.forward


def is_sharded(module: nn.Module) -> bool:
    """Tell whether FSDP or ZeRO-3 gathers this module's weights for each use."""
    return "_is_fsdp_managed_module" in vars(module) or any(map(is_gathered, module.parameters(recurse=False)))


def is_replica(module: nn.Module) -> bool:
    """Tell whether nn.DataParallel made this module for one call."""
    return bool(module.__dict__.get("_is_replica"))


def is_plain_shard(module: nn.Module) -> bool:
    """Tell whether transformers' tensor parallelism has left this module a part of its weight."""
    return bool(module.__dict__.get("_hf_tp_plan"))


def drop_hooks(state: dict[str, Any], is_dropped: Callable[[Any], bool]) -> None:
    """Remove forward hooks from a module's `__dict__`, with the flags that torch keeps for them in other tables."""
    for table in (INPUT_HOOKS[0], OUTPUT_HOOKS[0]):
        for key in [key for key, hook in state.get(table, {}).items() if is_dropped(hook)]:
            for name in (table, f"{table}_with_kwargs"):
                state.get(name, {}).pop(key, None)


def without_hooks(module: nn.Module, before_call: Callable[..., None] = lambda *_, **__: None) -> Any:
    """Copy a module shallowly. A call of the copy runs `before_call`, the class's forward, and no hook at all."""
    copy = object.__new__(type(module))

    def call(*args: Any, **kwargs: Any) -> Any:
        before_call(*args, **kwargs)
        return copy.forward(*args, **kwargs)

    for name, value in vars(module).items():
        if "hooks" in name and isinstance(value, dict):
            vars(copy)[name] = type(value)()
        elif name != "forward":
            vars(copy)[name] = value.copy() if type(value) is dict else value
    vars(copy)[COMPILED_CALL] = call  # torch calls this in place of the method that runs the hooks on all modules.
    return copy


def attention_implementation(config: Any) -> str:
    """Return the name under which a transformers model looks up its attention function and its masks."""
    return str(getattr(config, "_attn_implementation", "unknown"))


def registries(interface: Any) -> list[dict[str, Any]]:
    """Return the tables behind one of transformers' interfaces, such as that of attention functions."""
    return [getattr(interface, name, {}) for name in ("_local_mapping", "_global_mapping")]
