"""The state of one forward in progress, which the model's wrapper, the head and the loss function share."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from logitless.compat import autograd
from logitless.hf.context import local
from logitless.hf.head.transform import LogitTransform
from logitless.hf.report import Report
from logitless.ops.head.dispatch import Result, project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head


@dataclass(frozen=True)
class Request:
    """What to compute inside the head."""

    options: LossOptions
    divisor: torch.Tensor | float | None = None
    outputs: tuple[str, ...] = ()
    token_scaling: bool = field(default=False, kw_only=True)
    """Whether the loss weights each token by its probability. The head then gives each token's cross-entropy."""

    def answer(self, head: Head, targets: Targets, placeholder: torch.Tensor, fp8: bool) -> Result:
        divisor = self.divisor.to(placeholder.device).reshape(()) if torch.is_tensor(self.divisor) else self.divisor
        return project(
            head,
            targets,
            self.options,
            divisor=divisor,
            outputs=self.outputs,
            placeholder=placeholder,
            scratch_bytes=planned_scratch(),
            fp8=fp8,
            lean=not torch.compiler.is_compiling() and local.call is not None and local.call.was_replayed,
        )


@dataclass
class Call:
    report: Report
    transform: LogitTransform
    request: Request
    labels: torch.Tensor
    """As the model's forward gets them."""
    aligned: torch.Tensor
    """One label for each position of the logits."""
    preshifted: bool
    """Whether the caller gave them, as `shift_labels`."""
    ignore_index: int
    count: Any
    """The `num_items_in_batch` that the forward will give its loss."""
    modules: list[nn.Module] = field(default_factory=list)
    """The head's modules that are to fuse. Empty when this call builds logits."""
    gives_shift_labels: bool = False
    """Whether the forward gets them too."""
    watched_head: nn.Module | None = None
    """The module whose output is to be a `Placeholder`."""
    targets: Targets | None = None
    lora: tuple[torch.Tensor, torch.Tensor] | None = None
    """`xa` and `lora_b`, handed from a LoRA layer to the linear inside it."""
    sent: torch.Tensor | None = None
    """The placeholder's values."""
    sent_version: int | None = None
    """The placeholder's version counter as it left the head."""
    sent_node: Any = None
    """The placeholder's autograd node as it left the head."""
    result: Result | None = None
    loss: torch.Tensor | None = None
    """The head's loss, without any term that the model adds to it."""
    loss_node: Any = None
    layout: Any = None
    """The `Layout` of a call whose ids are unpadded."""
    casts: Any = None
    """The call's `JointCast`."""
    was_replayed: bool = False
    """Whether CUDA graphs ran the decoder, in a pool of memory that the head cannot use."""

    def __post_init__(self) -> None:
        self.versions = version(self.labels), version(self.aligned)

    def decline(self, reason: str) -> None:
        """Build the logits after all."""
        self.modules = []
        self.report.fall_back(reason)


def planned_scratch() -> int | None:
    """Return the most working memory that the running call's memory plan leaves the head, if it sets a limit."""
    return None if torch.compiler.is_compiling() or local.memory is None else local.memory.step.head_scratch


def next_tokens(labels: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """Return for each position the label that its logits predict. The last has none."""
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


def version(tensor: torch.Tensor) -> int | None:
    """Return how often the tensor has been changed in place, or None where that is not known."""
    return None if torch.compiler.is_compiling() else autograd.version(tensor)
