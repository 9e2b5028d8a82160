"""Launching a kernel again without Triton's search for its compiled form.

That search takes the host longer than a small model's kernel takes the GPU. Triton specialises on its arguments'
values, dtypes and 16-byte alignment, so a launch that repeats all of those can take the last one's result.
"""

from typing import Any

from logitless.compat import cuda
from logitless.kernels import hardware

# Every launch says whether it allows fused multiply-adds, since Triton's default differs between its versions.
FUSED, UNFUSED = {"enable_fp_fusion": True}, {"enable_fp_fusion": False}
# Each sequence length adds a few entries.
MOST_KEPT = 4096
_VALUES = {int, float, bool, str, type(None)}
_runners: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, fuse: bool = True) -> None:
    """Launch `kernel` with all its arguments, by position and a tensor first. `fuse` allows fused multiply-adds.

    1 and 1.0 count as the same value, so a number must always come as the same type.
    """
    index = arguments[0].get_device()
    forms = [each if type(each) in _VALUES else (each.dtype, each.data_ptr() % 16) for each in arguments]
    key = id(kernel), index, programs, warps, fuse, *forms
    if (runner := _runners.get(key)) is not None and index == cuda.current_device():
        runner(*arguments, stream=cuda.raw_stream(index))
        return
    with hardware.launching_on(arguments[0].device):
        compiled = kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=fuse)
        # The interpreter compiles nothing, and on AMD's cards Triton also looks at the size of a tensor's storage.
        if hasattr(compiled, "packed_metadata") and index >= 0 and not hardware.is_amd():
            if len(_runners) >= MOST_KEPT:
                _runners.clear()
            _runners[key] = compiled[(programs, 1, 1)]
