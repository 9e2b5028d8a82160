"""Where the sequences of a flat row lie, for the flash kernel and as padded batches for plain torch."""

import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Block(NamedTuple):
    """Sequences of similar length as one batch. Each is padded on the right with its own last token."""

    queries: Tensor  # [sequences, most queries]: indices of tokens
    keys: Tensor  # [sequences, most keys]: indices of gathered keys
    prefixes: Tensor | None  # [sequences]: how many keys precede the first query; None if none does
    bounds: tuple[Tensor, Tensor] | None = None  # [queries] each: the first and last key, if the block is a whole row


class Sequences:
    """Where the sequences of a flat row lie.

    `keys` is [sum(key_lengths)], the tokens that each sequence attends to in turn, or None if each has only its own.
    The flash kernel uses only the tensors and `longest_query` and `longest_key`, which may be upper bounds.
    Not a dataclass, since sharding engines take those apart and rebuild them.
    """

    flash_failure: str | None = None
    """Set if attention ran in plain torch because the flash kernel failed its check."""

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], keys: Tensor | None, device: torch.device
    ) -> None:
        self.query_lengths, self.key_lengths = query_lengths, key_lengths
        self.longest_query, self.longest_key = max(query_lengths), max(key_lengths)
        self.keys = None if keys is None else upload(keys, device)
        edges = [[0, *itertools.accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        self.query_edges, self.key_edges = upload(torch.tensor(edges, dtype=torch.int32, device="cpu"), device)
        self._copies: dict[torch.device, Sequences] = {}

    def on(self, device: torch.device) -> "Sequences":
        """Return these sequences for a layer on `device`, as a model that is spread over several cards needs."""
        if device == self.query_edges.device:
            return self
        if device not in self._copies:
            self._copies[device] = Sequences(self.query_lengths, self.key_lengths, self.keys, device)
        return self._copies[device]

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sequence's keys and values in turn, from [tokens, heads, size] each."""
        if self.keys is None:
            return key, value
        both = take_rows(torch.cat([key, value], -1), self.keys)
        return both.split([key.shape[-1], value.shape[-1]], -1)

    @functools.cached_property
    def blocks(self) -> tuple[list[Block], Tensor]:
        """Group the sequences, and return the groups with each token's index among all their padded queries."""
        groups = defaultdict(list)
        for index, lengths in enumerate(zip(self.query_lengths, self.key_lengths, strict=True)):
            groups[tuple((length - 1).bit_length() for length in lengths)].append(index)
        device = self.query_edges.device
        queries, keys = (torch.tensor(each, device="cpu") for each in (self.query_lengths, self.key_lengths))
        blocks, shifts, count = [], torch.empty_like(queries), 0
        for members in groups.values():
            padded, prefixes = _padded_ranges(queries, members), (keys - queries)[members]
            shifts[members] = count + torch.arange(0, padded.numel(), padded.shape[1], device="cpu") - padded[:, 0]
            count += padded.numel()
            blocks.append(
                Block(
                    upload(padded, device),
                    upload(_padded_ranges(keys, members), device),
                    upload(prefixes, device) if prefixes.any() else None,
                )
            )
        order = shifts.repeat_interleave(queries) + torch.arange(sum(self.query_lengths), device="cpu")
        return blocks, upload(order, device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting for a GPU. From pageable memory that is safe, since the driver stages the bytes."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _padded_ranges(lengths: Tensor, members: list[int]) -> Tensor:
    ends = lengths.cumsum(0)[members, None]
    return torch.minimum(ends - lengths[members, None] + torch.arange(max(lengths[members]), device="cpu"), ends - 1)


def take_rows(rows: Tensor, index: Tensor, padding: int | None = None) -> Tensor:
    """Return `rows[index]`. Unlike those of `index_select`, its gradients add up in a fixed order on a GPU."""
    taken = F.embedding(index, rows.reshape(len(rows), -1), padding_idx=padding)
    return taken.view(*index.shape, *rows.shape[1:])
