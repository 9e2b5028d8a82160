"""Measure the gradients as each engine holds them between the backward pass and the update."""

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist

from logitless.compat.deepspeed import gradient_part, is_gathered, is_partitioned


@dataclasses.dataclass(frozen=True)
class Gradients:
    """The same on every rank."""

    names: list[str]
    squares: torch.Tensor  # Each parameter's squared norm, with fp16's loss scale taken out.
    loss_is_finite: bool

    @property
    def norm(self) -> float:
        return float(self.squares.sum().sqrt())


class Meter:
    def __init__(self, model: Any, optimizer: Any, device: torch.device) -> None:
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer, self.device = optimizer, device
        inner = getattr(optimizer, "optimizer", None)
        # DeepSpeed's own optimizer, which its engine steps within the backward call.
        self.deepspeed = inner if type(optimizer).__name__ == "DeepSpeedOptimizerWrapper" else None
        self.is_fsdp1 = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())

    def loss_scale(self) -> float | None:
        """Return None unless the engine scales the loss, and skips the steps that overflow."""
        if scaler := getattr(self.optimizer, "scaler", None):
            return float(scaler.get_scale())
        if self.deepspeed is not None and next(iter(self.parameters.values())).dtype == torch.float16:
            return float(getattr(self.deepspeed, "loss_scale", None) or getattr(self.deepspeed, "cur_scale", 1.0))
        return None

    @torch.no_grad()
    def measure(self, losses: list[torch.Tensor]) -> Gradients:
        """Measure in one collective, whatever the data, so that the ranks reach the same verdict."""
        zero = torch.zeros((), device=self.device)
        parts = map(local_gradient, self.parameters.values())
        norms = [zero if part is None else norm_of(part).to(self.device) for part in parts]
        bad_losses = sum(((~loss.isfinite()).sum().to(self.device) for loss in losses), zero)
        values = torch.stack([*norms, bad_losses])
        values = (values if self.device.type == "mps" else values.double()).square()
        copies = [1] * len(norms)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(values)
            copies = copies if self.is_fsdp1 else list(map(copies_of, self.parameters.values()))
        values = values.cpu().double() / torch.tensor([*copies, 1])
        return Gradients(list(self.parameters), values[:-1] / (self.loss_scale() or 1.0) ** 2, not values[-1])


def copies_of(weight: Any) -> int:
    """Return how many ranks hold each value of the weight's gradient."""
    if is_gathered(weight) or is_partitioned(weight):
        return 1
    placements = enumerate(getattr(weight, "placements", ()))
    parts = math.prod(weight.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())
    return dist.get_world_size() // parts


def norm_of(part: torch.Tensor) -> torch.Tensor:
    part = part.coalesce().values() if part.is_sparse else part
    return torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32)).float()


def local_gradient(weight: Any) -> torch.Tensor | None:
    """Return this rank's part of the reduced gradient."""
    if is_gathered(weight):
        from deepspeed.utils import safe_get_local_grad

        return safe_get_local_grad(weight)
    if is_partitioned(weight):
        return gradient_part(weight)
    return weight.grad.to_local() if hasattr(weight.grad, "to_local") else weight.grad
