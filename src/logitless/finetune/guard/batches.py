"""Remember a step's batches, with their losses and the sizes of each token's embedding and of its gradient."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from logitless.finetune.model.new_tokens import NEAR_ZERO
from logitless.hf.backbone.watching import Layout, watch_embedding

# Samples whose largest gradient is below this share of the step's largest are bystanders.
BLAME_SHARE = 0.1


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    embedding: torch.Tensor  # Each token's norm.
    pad_id: int | None  # Its row is zero by design.
    loss: torch.Tensor | None = None
    gradient: torch.Tensor | None = None  # For each token. There is none if the embedding is frozen.
    slots: torch.Tensor | None = None  # If the batch was unpadded, each position's index in the sizes above.


@dataclasses.dataclass(frozen=True)
class Suspect:
    ids: list[int]
    size: float  # How strongly it points to this sample.
    position: int | None
    has_zero_row: bool  # At `position`.


class Recorder:
    def __init__(self, model: Any) -> None:
        self.batches: list[Batch] = []
        self.losses: list[torch.Tensor] = []
        self.hooks = [model.register_forward_hook(self.after_model)]
        if hasattr(model, "get_input_embeddings"):
            self.hooks.append(watch_embedding(model.get_input_embeddings(), self.after_embedding))

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def clear(self) -> None:
        self.batches, self.losses = [], []

    @torch.compiler.disable
    def after_embedding(self, module: Any, ids: torch.Tensor, output: Any, layout: Layout | None) -> None:
        if not (torch.is_grad_enabled() and ids.dim() == 2):
            return
        norms = torch.linalg.vector_norm(output.detach(), dim=-1)
        batch = Batch(ids, norms, getattr(module, "padding_idx", None))
        if layout is not None:
            batch.ids, batch.slots = layout
        self.batches.append(batch)

        def keep_size(gradient: torch.Tensor) -> None:
            batch.gradient = torch.linalg.vector_norm(gradient.detach(), torch.inf, dim=-1)

        if output.requires_grad:
            output.register_hook(keep_size)

    @torch.compiler.disable
    def after_model(self, module: Any, inputs: Any, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if torch.is_grad_enabled() and isinstance(loss, torch.Tensor):
            self.losses.append(loss.detach())
            if self.batches:
                self.batches[-1].loss = self.losses[-1]

    def suspects(self) -> list[Suspect]:
        return [suspect(batch, row) for batch in map(in_rows, self.batches) for row in range(len(batch.ids))]


def in_rows(batch: Batch) -> Batch:
    """Give an unpadded batch's sizes the shape of its ids."""
    if batch.slots is None:
        return batch
    slots, count = batch.slots.to(batch.embedding.device), batch.embedding.shape[1]
    embedding = F.pad(batch.embedding[0], (0, 1), value=torch.nan)[slots]  # Padding is no zero row.
    if batch.gradient is None:
        return dataclasses.replace(batch, embedding=embedding)
    sizes = F.pad(batch.gradient[0].float(), (0, 1))[slots].nan_to_num(torch.inf, torch.inf)
    is_padding = slots == count
    sizes = sizes.masked_fill(is_padding & (sizes.isinf() | is_padding).all(1, keepdim=True), torch.inf)
    # A shared prompt has the gradient of all its rows. Where a row's own tokens explain that, the others are cleared.
    own = sizes.masked_fill(slots.flatten().bincount()[slots] > 1, 0.0).masked_fill(is_padding, 0.0)
    largest = own.amax(1, keepdim=True)
    is_explained = largest.max() >= BLAME_SHARE * sizes.masked_fill(is_padding, 0.0).max()
    is_cleared = is_explained & (largest < BLAME_SHARE * largest.max())
    return dataclasses.replace(batch, embedding=embedding, gradient=torch.where(is_cleared, own, sizes))


def suspect(batch: Batch, row: int) -> Suspect:
    size, position = strongest_gradient(batch, row)
    zero_rows = zero_row_positions(batch, row)
    if position is None and zero_rows:
        size, position = torch.inf, zero_rows[0]
    return Suspect(batch.ids[row].tolist(), size, position, position in zero_rows)


def strongest_gradient(batch: Batch, row: int) -> tuple[float, int | None]:
    """There is no position if the embedding is frozen, or if attention has carried a NaN to every token."""
    if batch.gradient is None:
        return 0.0 if batch.loss is None or batch.loss.isfinite().all() else torch.inf, None
    sizes = batch.gradient[row].float()
    spoilt = (~sizes.isfinite()).nonzero().flatten()
    if not len(spoilt):
        return float(sizes.max()), int(sizes.argmax())
    # A gradient flows only to earlier tokens, so a NaN began at the last one that has it.
    return torch.inf, int(spoilt[-1]) if len(spoilt) < len(sizes) else None


def zero_row_positions(batch: Batch, row: int) -> list[int]:
    norms = batch.embedding.float()
    is_zero = norms[row] < NEAR_ZERO * norms[norms > 0].median()
    if batch.pad_id is not None:
        is_zero &= batch.ids[row] != batch.pad_id
    # What no ordinary token follows is padding, which takes no gradient.
    is_followed = (~is_zero).flip(0).cumsum(0).flip(0) > 0
    return (is_zero & is_followed).nonzero().flatten().tolist()


def most_suspect(suspects: list[Suspect]) -> list[Suspect]:
    largest = max((each.size for each in suspects), default=0.0)
    return sorted((each for each in suspects if each.size >= BLAME_SHARE * largest), key=lambda each: -each.size)
