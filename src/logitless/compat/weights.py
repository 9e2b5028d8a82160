"""The shapes that weights have during a forward, and the modules inside wrappers, under any sharding engine."""

from torch import nn

from logitless.compat import modules
from logitless.compat.deepspeed import full_shape

Shapes = dict[str, tuple[int, ...]]
GROUPED_MATMULS = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")
"""The functions by which experts' weights are multiplied. A probe refuses any other on a large weight."""
_FLAT = "_flat_param"


def full_shapes(model: nn.Module) -> dict[nn.Module, Shapes]:
    """Return the shapes of each module's own parameters. One that FSDP1 hides elsewhere is left out or flat."""
    shapes: dict[nn.Module, Shapes] = {}
    flat_parameters = []
    for module in model.modules():
        parameters = vars(module)[modules.PARAMETERS].items()
        shapes[module] = {name: full_shape(each) for name, each in parameters if each is not None and name != _FLAT}
        flat_parameters += [each for name, each in parameters if name == _FLAT]
        flat_parameters.append(getattr(vars(module).get("_handle"), "flat_param", None))
    for flat in flat_parameters:
        for info, shape in zip(getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ()), strict=False):
            shapes.setdefault(info.module, {})[info.param_name] = tuple(shape)
        for info in getattr(flat, "_shared_param_infos", ()):
            shapes.setdefault(info.module, {})[info.param_name] = shapes[info.prim_module][info.prim_param_name]
    return shapes


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside a wrapper that changes where its weights are or what they hold, and nothing else.

    Those are FSDP1's and checkpointing's, and PEFT's DoRA and adapters of bare parameters, which build a whole weight.
    """
    children = modules.children(module)
    if type(module).__module__.startswith("peft.") and "base_layer" in children:
        builds_weight = hasattr(module, "parameter_name") or any(vars(module).get("use_dora", {}).values())
        return children["base_layer"] if builds_weight else module
    return children.get("_checkpoint_wrapped_module", modules.without_fsdp(module))
