"""Calls that launch every kernel of the layers, for `offline` to compile."""

import torch

import logitless
from logitless.kernels.layers.experts_types import Gate
from logitless.kernels.layers.types import Blocks, Rotation
from logitless.kernels.tiles import HIGHEST_DROPOUT_RANK, HIGHEST_FP8_RANK, WIDEST_FP8_GLU, WIDEST_NORM
from logitless.ops.backend import force_route
from logitless.ops.layers import fp8
from logitless.ops.layers.dropout import draw
from logitless.ops.layers.experts.mixture import mix
from logitless.ops.layers.experts.stacks import Stack
from logitless.ops.layers.four_bit import FourBit
from logitless.ops.layers.fp8 import in_fp8
from logitless.ops.layers.gated_norm import WIDEST_GROUP, GatedNorm, gated_norm
from logitless.ops.layers.linear import linear, linears
from logitless.ops.layers.lora import add_lora
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.projection import Lora, Projection
from logitless.ops.layers.rms_norm import Norm, normalise
from logitless.ops.layers.rope import rotate
from logitless.ops.layers.weights import Dense


def call_layers(half):
    """At a 7B model's sizes, and with the options that need the most registers."""

    def leaves(*shapes, dtype=half):
        return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    widest, weight = leaves((2, WIDEST_NORM), WIDEST_NORM, dtype=torch.float32)
    with force_route("general"):
        results = [
            logitless.rms_norm(*leaves((2, 3584), 3584)),
            logitless.rms_norm(*leaves((2, 128), 128)),
            logitless.rms_norm(*leaves((2, 896), 896)),
            *logitless.rms_norm(widest, weight, residual=widest),
            logitless.swiglu(*leaves((2, 32))),
            logitless.geglu(*leaves((2, 32))),
            *logitless.rope(*leaves((1, 28, 2, 128), (1, 4, 2, 128)), *torch.zeros(2, 1, 2, 128)),
            *logitless.rope(*leaves((1, 8, 2, 80), (1, 8, 2, 80)), *torch.zeros(2, 1, 2, 32), interleaved=True),
        ]
        for dtype in (half, torch.float32):
            results.append(add_lora(lambda: leaves((2, 32))[0], *leaves((2, 16), (16, 32), dtype=dtype)))
            x, weight, bias, a, b = leaves((2, 32), (32, 32), 32, (16, 32), (32, 16), dtype=dtype)
            for lora in (Lora(a, b, 2.0), None):
                results.append(mlp(x, [Projection(Dense(weight), bias, lora)] * 3, "silu"))
        for dtype, rank in ((half, 16), (half, HIGHEST_DROPOUT_RANK), (torch.float32, 16)):
            x, weight, a, b = leaves((64, 256), (256, 256), (rank, 256), (256, rank), dtype=dtype)
            projection = Projection(Dense(weight), None, Lora(a, b, 2.0, draw(0.05, x.device)))
            results.append(mlp(x, [projection] * 3, "silu") if (dtype, rank) == (half, 16) else linear(x, projection))
        codes, scales = torch.zeros(32, dtype=torch.uint8), torch.zeros(256)
        for blocks in (Blocks(codes, scales, scales, 64), Blocks(codes, scales, codes, 64, (*[scales] * 3, 256))):
            FourBit(blocks, torch.Size((8, 8)), None, half).decode(half)
        for width, norm in (
            (128, GatedNorm(1e-6, 0.0, False, True, 128, half)),
            (8192, GatedNorm(1e-6, 0.0, True, True, WIDEST_GROUP, half)),
        ):
            results.append(gated_norm(*leaves((2, width), (2, width), width), norm))
        regrouping = Rotation(True, True, (half, half), True, regroups=True, per_pair=True)
        results.append(rotate(*leaves((1, 8, 2, 64)), None, *torch.zeros(2, 1, 2, 32), regrouping)[0])
        for dtype, gate, rank in (
            (half, Gate(), 16),
            (half, Gate("silu", True, 7.0, 1.702, 1.0), 0),
            (torch.float32, Gate(), 0),
        ):
            x, weights = leaves((2, 256), (2, 8), dtype=dtype)
            stacks = [
                Stack(
                    *leaves((2, out, 256), *([(2, out), (2, rank, 256), (2, out, rank)] if rank else []), dtype=dtype)
                )
                for out in (512, 256)
            ]
            results.append(mix(x, torch.zeros(2, 8, dtype=torch.long), weights, *stacks, gate, dtype))
        sum(each.sum() for each in results).backward()


def call_fp8_layers():
    """With a 7B model's widths where a kernel is compiled for one."""

    def zeros(*shape, trained=True):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=trained)

    def projection(outputs, inputs, rank):
        lora = Lora(zeros(rank, inputs), zeros(outputs, rank), 2.0) if rank else None
        return in_fp8(Projection(Dense(zeros(outputs, inputs, trained=not rank)), None, lora))

    fp8.scaled_mm = lambda *operands, **options: None
    with force_route("hopper"):
        for rank, hidden, inner in (
            (0, 16, 18944),
            (0, 16, WIDEST_FP8_GLU),
            (0, 3584, 32),
            (16, 256, 256),
            (HIGHEST_FP8_RANK, 256, 256),
        ):
            projections = [projection(inner, hidden, rank)] * 2 + [projection(hidden, inner, rank)]
            mlp(zeros(512, hidden), projections, "silu").sum().backward()
        sum(each.sum() for each in linears(zeros(512, 256), [projection(512, 256, 0)] * 2)).backward()
        normalise(zeros(2, 3584), zeros(3584), Norm(1e-6, 0.0, torch.bfloat16), rounded=[])
        codes, scales = torch.zeros(128, dtype=torch.uint8), torch.zeros(256)
        for blocks in (Blocks(codes, scales, scales, 64), Blocks(codes, scales, codes, 64, (*[scales] * 3, 256))):
            weight = FourBit(blocks, torch.Size((16, 16)), None, torch.bfloat16)
            linear(zeros(2, 16), in_fp8(Projection(weight))).sum().backward()
