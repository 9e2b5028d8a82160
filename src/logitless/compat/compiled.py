"""Telling whether torch.compile is around a call that it does not trace. A torch that hides this says no."""

from typing import Any

import torch

_frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
compiler_callback = getattr(_frames, "get_eval_frame_callback", lambda: None)
"""Returns None unless the functions that this thread calls are compiled, as they are after a graph break."""


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
