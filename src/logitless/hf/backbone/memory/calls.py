"""Deciding for each call with gradients whether its memory is planned, and reporting why if it is not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from logitless.compat import autograd, modules
from logitless.compat.compiler import compiler_callback, runs_while_tracing
from logitless.hf.backbone.batch import require_no_cache, tokens_of
from logitless.hf.backbone.memory.budget import AUTO
from logitless.hf.backbone.memory.examine import Examined
from logitless.hf.backbone.memory.layers import Takeover
from logitless.hf.backbone.memory.memory import Given, Memory
from logitless.hf.backbone.memory.settings import SWITCH
from logitless.hf.backbone.memory.step import Step
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.head.call import Call
from logitless.hf.hooks import require_no_replica
from logitless.hf.state import State, state_by_key


def within_budget(
    model: Any, state: State, call: Call | None, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return `run(model, *args, **kwargs)`, which is the model's forward, under a plan if there can be one."""
    report = state.report.memory
    if report is None or not torch.is_grad_enabled():
        return run(model, *args, **kwargs)
    if torch.compiler.is_compiling() or compiler_callback() is not None:
        _count_compiled(state.key)
        return run(model, *args, **kwargs)
    named = state.name_arguments(args)
    try:
        memory = _memory_of(model, state)
        kwargs = _without_cache(memory, call is not None, named, kwargs)
    except Unsupported as error:
        state.report.count(report.unplanned_calls, str(error))
        memory = None
    if memory is None:
        return run(model, *args, **kwargs)
    with memory.lock:
        memory.prepare(given := _given(call, named | kwargs))
        return _run_planned(Step(memory, given, state.graphs), call, functools.partial(run, model, *args, **kwargs))


@runs_while_tracing
def _count_compiled(key: str) -> None:
    report = state_by_key(key).report
    assert report.memory is not None
    report.count(report.memory.unplanned_calls, "the call is compiled")


def _memory_of(model: Any, state: State) -> Memory:
    require_no_replica(model)
    key = "memory", state.adapters, modules.attention_implementation(model.config)
    stack = state.memo.get(key, functools.partial(Examined, model))
    if not stack.layers[0].training:
        raise Unsupported("the model is in evaluation mode, in which transformers recomputes nothing")
    if not autograd.may_hook_saving() or autograd.is_in_backward() or autograd.functorch_is_active():
        raise Unsupported("saved-tensor hooks, an outer checkpoint or torch.func already decide what is saved")
    if stack.is_sharded and state.options.memory == AUTO and not _is_checkpointed(stack):
        raise Unsupported("under FSDP all ranks recompute every layer or none, and checkpointing is off")
    if state.memory is None or state.memory.card.device != stack.device:
        state.memory = Memory(stack, state.report)
    state.memory.follow(stack)
    return state.memory


def _is_checkpointed(stack: Examined) -> bool:
    return any(vars(each).get(SWITCH) for each in stack.layers)


def _without_cache(memory: Memory, has_labels: bool, named: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A recomputation would append to a cache again. So, as under checkpointing, the config's default makes none."""
    inputs = named | kwargs
    require_no_cache(inputs)
    if inputs.get("use_cache") is not None or not getattr(memory.stack.config, "use_cache", False):
        return kwargs
    # A call without labels may be made for its cache. And with one, transformers lets packed samples see each other.
    may_be_packed = inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
    if "use_cache" in named or ((may_be_packed or not has_labels) and not _is_checkpointed(memory.stack)):
        raise Unsupported("the result may depend on the config's use_cache", "pass use_cache=False")
    return kwargs | {"use_cache": False}


def _given(call: Call | None, inputs: dict[str, Any]) -> Given:
    if call is not None and call.modules:
        return Given(call.aligned.numel(), call.aligned.shape[-1], 0, call.report.precision != "exact")
    if not torch.is_tensor(batch := tokens_of(inputs)) or batch.dim() < 2:
        return Given()
    (rows, width), kept = batch.shape[:2], inputs.get("logits_to_keep")
    columns = kept.numel() if torch.is_tensor(kept) else min(kept or width, width)
    return Given(rows * width, width, rows * columns)


def _run_planned(step: Step, call: Call | None, forward: Callable[[], Any]) -> Any:
    memory = step.memory
    takeover = Takeover(memory.stack.layers, step.run_layer)
    outer, local.memory = local.memory, Running(step, takeover)
    try:
        with takeover:
            output = forward()
    finally:
        local.memory = outer
    step.count()
    nodes = [call.sent_node] if call and call.modules else (each.grad_fn for each in autograd.tensors_in(output))
    if (node := next(filter(None, nodes), None)) is not None:
        memory.wait_for_backward(node)
    return output


@dataclasses.dataclass
class Running:
    """The thread's planned call, as `local.memory`."""

    step: Step
    takeover: Takeover
