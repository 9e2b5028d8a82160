"""Launching a kernel again without Triton's search for its compiled form.

That search takes the host longer than a small model's kernel takes the GPU. Triton specialises on constexprs, on
tensors' dtypes and 16-byte alignment, and on whether an integer is 1, a multiple of 16 or wider than 32 bits. A launch
that repeats all of those can take the last one's result.
"""

from typing import Any

from logitless.compat import cuda
from logitless.compat.triton import Launcher, launcher_of
from logitless.kernels import hardware

# Every launch says whether it allows fused multiply-adds, since Triton's default differs between its versions.
FUSED, UNFUSED = {"enable_fp_fusion": True}, {"enable_fp_fusion": False}
_CONSTANT = {bool, str, type(None)}
_is_constexpr: dict[int, list[bool]] = {}
_compiled: dict[tuple[Any, ...], Launcher] = {}


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, fuse: bool = True) -> None:
    """Launch `kernel` with all its arguments, by position and a tensor first. `fuse` allows fused multiply-adds."""
    index = arguments[0].get_device()
    if (constexprs := _is_constexpr.get(id(kernel))) is not None and index == cuda.current_device():
        launcher = _compiled.get((id(kernel), index, warps, fuse, *_specialisation(arguments, constexprs)))
        if launcher is not None:
            launcher(programs, cuda.raw_stream(index), arguments)
            return
    with hardware.launching_on(arguments[0].device):
        compiled = kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=fuse)
    # The interpreter compiles nothing, and on AMD's cards Triton also looks at the size of a tensor's storage.
    if hasattr(compiled, "packed_metadata") and index >= 0 and not hardware.is_amd():
        constexprs = _is_constexpr[id(kernel)] = [each.is_constexpr for each in kernel.params]
        _compiled[(id(kernel), index, warps, fuse, *_specialisation(arguments, constexprs))] = launcher_of(compiled)


def _specialisation(arguments: tuple[Any, ...], constexprs: list[bool]) -> list[Any]:
    """Reduce each argument to what Triton compiles for, so that a new number of tokens finds the same kernel."""
    return [
        each
        if is_constexpr or (kind := type(each)) in _CONSTANT
        else (each == 1, each % 16 == 0, -(2**31) <= each < 2**31)
        if kind is int
        else kind
        if kind is float
        else (each.dtype, each.data_ptr() % 16 == 0)
        for each, is_constexpr in zip(arguments, constexprs, strict=True)
    ]
