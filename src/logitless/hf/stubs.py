"""Copies of modules that run the modules' own code, but none of their weights and none of their hooks."""

import inspect
from typing import Any

from torch import nn

from logitless.compat.modules import CHILDREN, children, has_weights, without_hooks
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.snapshot import Snapshot


def holds_weights(module: nn.Module) -> bool:
    return any(map(has_weights, module.modules()))


def stub(module: nn.Module, **attributes: Any) -> Any:
    """Copy `module` with these attributes replaced. Its children without weights are copied too."""
    copy = without_hooks(module)
    vars(copy)[CHILDREN] = {
        name: child if child is None or holds_weights(child) else stub(child)
        for name, child in children(module).items()
        if name not in attributes
    }
    vars(copy).update(attributes)
    return copy


def call_stub(copy: Any, *args: Any) -> Any:
    """Run the class's forward on a stub. Refuse if that stores anything, which a kernel in its place would not."""
    before = [(each, dict(vars(each))) for each in copy.modules()]
    output = type(copy).forward(copy, *args)
    for each, state in before:
        for name, value in vars(each).items():
            if name not in state or state[name] is not value:
                raise Unsupported(f"its forward stores `{name}`")
    return output


def unhooked_activations(module: nn.Module, snapshot: Snapshot) -> list[nn.Module]:
    """Return the modules without weights inside `module`, which a kernel would skip. Refuse if any is hooked."""
    snapshot.contents(children(module))
    found = [each for child in module.children() if not holds_weights(child) for each in child.modules()]
    for each in found:
        snapshot.contents(children(each))
        require_unhooked(each, "its activation", Trust.ENGINES, snapshot)
    return found


def require_one_input(module: nn.Module) -> None:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if sum(each.default is each.empty for each in named) != 1:
        raise Unsupported("it takes a second input, such as a gate")
