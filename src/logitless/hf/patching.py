"""`patch` and `unpatch`, and what a patch changes for the whole process."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from logitless.compat.modules import is_filled_in
from logitless.compat.wrapping import wrap_once
from logitless.hf.apply import apply, find_model, remove
from logitless.hf.backbone.memory.budget import parse_budget
from logitless.hf.layers.kinds import keeping_swaps
from logitless.hf.options import PatchOptions, chosen_kinds
from logitless.hf.report import Report
from logitless.hf.state import STATE, state_of
from logitless.hf.trainers import trainer
from logitless.ops.checks import FP8_ALL


def patch(
    model: nn.Module,
    *,
    head: bool = True,
    layers: bool | Collection[str] = True,
    strict: bool = False,
    precision: str = "exact",
    unpad: bool | None = None,
    graphs: bool = False,
    memory: int | str | None = None,
) -> Report:
    """Make this one model compute its loss without logits and run faster layers, in place, and report what was fused.

    `model` is a transformers model with an LM head, or a PEFT, DDP, FSDP, DeepSpeed or compiled wrapper of one. A head
    that cannot be fused stays stock, with one warning; with `strict` it raises UnsupportedModelError, now or on the
    call. Patching again brings the same report up to date.

    `layers` may list some of "rms_norm", "rope", "swiglu", "geglu", "experts" and "lora".
    `precision="fp8"` runs most of the head's backward matmuls in FP8, on calls that gain from it, and `"fp8-all"` also
    the decoder's large matmuls, which changes the loss.
    `unpad` has fused calls skip padding and compute a shared prompt once. None means on with `layers` or `graphs`.
    `graphs` replays the decoder of such calls as CUDA graphs, where the host is the bottleneck.
    `memory` is "auto", bytes or a size such as "22GiB": each call recomputes, tiles and offloads only as much as it
    takes to stay within that, whatever checkpointing the model has. None leaves checkpointing as it is.
    """
    if unpad is True and head is False:
        raise ValueError("unpad=True is for calls with a fused head, and head=False leaves that stock")
    if precision == FP8_ALL and not layers:
        raise ValueError(f"precision={FP8_ALL!r} is for the swapped layers, and layers={layers!r} leaves them stock")
    if graphs is True and (head is False or unpad is False):
        raise ValueError("graphs=True replays fused calls on one flat row, so it needs both head and unpad")
    if memory is not None and head is False:
        raise ValueError(f"memory={memory!r} is for a model with a fused head, and head=False leaves that stock")
    given: dict[str, Any] = {"head": head, "layers": chosen_kinds(layers), "strict": strict, "precision": precision}
    given |= {"unpad": unpad, "graphs": graphs, "memory": parse_budget(memory), "logits_in_eval": False}
    report = patch_with(model, dataclasses.replace(options_of(model), **given))
    report.ran_in_fp8 = None
    return report


def unpatch(model: nn.Module) -> None:
    """Return the model to stock. Does nothing to one that is not patched."""
    remove(find_model(model))


def options_of(model: nn.Module) -> PatchOptions:
    """Return the options that are in force on the model, which for a stock one ask for nothing."""
    if STATE not in vars(target := find_model(model)):
        return PatchOptions(head=False, layers=frozenset())
    return state_of(target).options


def patch_with(model: nn.Module, options: PatchOptions, report: Report | None = None) -> Report:
    report = apply(model, options, restore_model, report)
    if hasattr(PreTrainedModel, "set_use_kernels"):
        wrap_once(PreTrainedModel, "set_use_kernels", keeping_swaps)
    if report.fused:
        trainer.install()
    return report


def restore_model(cls: Any, options: dict[str, Any], report: Report) -> nn.Module:
    """Make an empty model that patches itself once pickle has filled it in. Stored models name this function."""
    model = cls.__new__(cls)

    def set_state(state: dict[str, Any]) -> None:
        del vars(model)["__setstate__"]
        model.__setstate__(state)
        if is_filled_in(model):
            patch_with(model, PatchOptions(**options), report)
        else:
            warnings.warn(
                f"logitless: this {cls.__name__} was copied through one of its parts, and is stock", stacklevel=2
            )

    # The model must exist before its state does, since hooks and wrappers in that state may refer to it.
    vars(model)["__setstate__"] = set_state
    return model
