"""Setting a fused call's backbone up to do less: LoRA's casts in one launch, and a replay or else an unpadded pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from logitless.compat import modules
from logitless.hf.backbone.batch import Batch, read_batch
from logitless.hf.backbone.graphs.replay import Graphs
from logitless.hf.backbone.unpad import send_to_backbone, unpad
from logitless.hf.errors import Unsupported
from logitless.hf.head.call import Call
from logitless.hf.layers.casts import JointCast
from logitless.hf.state import State


def plan_backbone(model: Any, state: State, call: Call, inputs: dict[str, Any]) -> None:
    """Add to a fused call's `inputs` what has its backbone replayed, or else unpadded, where that is exact."""
    read: Callable[[], Batch] = functools.partial(read_batch, inputs, call.aligned, call.ignore_index)
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and not modules.is_replica(model):
        call.casts = JointCast(model, state.memo)
    if state.options.graphs and call.modules and not is_compiling:
        graphs = state.graphs = state.graphs or Graphs(state.report)
        read = functools.cache(read)  # A call that steps aside must not wait for the device again.
        try:
            with graphs.lock:
                send_to_backbone(graphs.plan(model, state.memo, call, inputs, read), call, inputs)
            return
        except Unsupported as error:
            graphs.step_aside(str(error), call.aligned.numel())
    unpad(model, state, call, inputs, read)
