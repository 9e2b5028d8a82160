"""Makes Triton's interpreter treat bf16 and FP8 as a GPU does.

numpy has no bf16, so the interpreter keeps such values as 16-bit integers. It truncates on the way there, where
a GPU rounds to nearest, and it multiplies the integers. The kernels do all other arithmetic in fp32. Its
rounding to FP8 loses the carry into the exponent.
"""

import dataclasses
import functools

import numpy as np
import torch


@functools.cache
def correct_rounding():
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(handle):
        bits = np.ascontiguousarray(handle.data).view(np.uint32).astype(np.uint64)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return TensorHandle(np.where(np.isnan(handle.data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)

    def cast(builder, handle, to):
        kinds = handle.dtype.scalar, to.scalar
        if kinds == (tl.float32, tl.bfloat16):
            return narrow(handle)
        return widen(handle) if kinds == (tl.bfloat16, tl.float32) else stock_cast(builder, handle, to)

    stock_convert = InterpreterBuilder.create_fp_to_fp

    def convert(builder, handle, to, rounding):
        if (handle.dtype.scalar, to.scalar) != (tl.float32, tl.float8e4nv):
            return stock_convert(builder, handle, to, rounding)
        saturated = torch.tensor(handle.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(saturated.view(torch.uint8).numpy(), tl.float8e4nv)

    _skip_idle_work()
    InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: stock_dot(builder, widen(a), widen(b), *rest)


def _skip_idle_work():
    """Much of the interpreter's time goes on two things that change no result."""
    from triton.runtime import interpreter

    # It computes overflow checks that only its debug mode reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # And it patches all of `triton.language` at each device function's call, where once a launch will do.
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = function.__globals__.get("tl"), function.__globals__.get("core")
        if modules not in patched:
            patched.add(modules)
            return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
