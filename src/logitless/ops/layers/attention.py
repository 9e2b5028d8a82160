"""Causal attention over sequences of different lengths that lie end to end in one row, and may share prefixes.

A sequence's queries are the last tokens of its keys. So a sequence that shares a prefix has queries only for the rest,
and its keys are gathered from wherever they lie. Flash attention aligns its causal mask at the last key, and computes
just that. Where it cannot run, sequences of similar length are padded into a few batches for plain torch.

Nothing here reads from the device, but for one check of the flash kernel against plain torch at its first use.
"""

import functools
import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.compat.attention import flash_varlen

_FLASH_TOLERANCE = 0.03
"""Of a norm. Rounding to bf16 stays far below it, and one key too many in a short window is far above it."""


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


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None
    """Multiplies the scores. By default, one over the root of the head size."""
    window: int | None = None
    """How many keys a query sees, its own included."""
    softcap: float | None = None
    dropout: float = 0.0
    eager: bool = False
    """Whether to build the scores with plain matmuls, as a soft-cap and sinks do in any case."""


def take_rows(rows: Tensor, index: Tensor, padding: int | None = None) -> Tensor:
    """Return `rows[index]`. Unlike those of `index_select`, its gradients add up in a fixed order on a GPU."""
    taken = F.embedding(index, rows.reshape(len(rows), -1), padding_idx=padding)
    return taken.view(*index.shape, *rows.shape[1:])


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend causally within each sequence, and return [tokens, heads, value size].

    `query` is [tokens, heads, size]. `key` and `value` may have fewer heads, each shared by consecutive query heads.
    `sinks` is [heads]: one more score in each softmax, which has no value.
    """
    device = query.device
    if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    explicit = options.eager or options.softcap is not None or sinks is not None
    if not explicit and _suits_flash(query, value, options):
        group = query.shape[1] // key.shape[1]
        failure = _flash_failure(device, query.dtype, query.shape[-1], value.shape[-1], group)
        if failure is None:
            return _flash(query, key, value, sequences.on(device), options)
        sequences.flash_failure = failure
    return _plain(query, key, value, sequences.on(device), options, sinks, explicit)


def _plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    options: AttentionOptions,
    sinks: Tensor | None = None,
    explicit: bool = True,
) -> Tensor:
    key, value = sequences.gather(key, value)
    blocks, order = sequences.blocks
    outputs = [_attend_block(query, key, value, block, options, sinks, explicit) for block in blocks]
    return torch.cat(outputs).index_select(0, order)


def _suits_flash(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    size = query.shape[-1]
    if size % 8 or value.shape[-1] % 8 or value.shape[-1] > size or not torch.backends.cuda.flash_sdp_enabled():
        return False
    return _has_flash(query.device, query.dtype, size, options.dropout)


@functools.cache
def _has_flash(device: torch.device, dtype: torch.dtype, size: int, dropout: float) -> bool:
    """Ask torch, whose limits depend on the card. ROCm's kernel is another one, and has not been tried."""
    if device.type != "cuda" or flash_varlen is None or torch.version.hip:
        return False
    sample = torch.empty(1, 1, 8, size, device=device, dtype=dtype, requires_grad=True)
    with torch.cuda.device(device), torch.enable_grad():
        params = torch.backends.cuda.SDPAParams(sample, sample, sample, None, dropout, True, False)
        return torch.backends.cuda.can_use_flash_attention(params)


@functools.cache
def _flash_failure(device: torch.device, dtype: torch.dtype, size: int, value_size: int, group: int) -> str | None:
    """Say what is wrong with the kernel on this device, if anything. It is private to torch, and so may change."""
    outcomes: list[float | Exception] = []

    def check() -> None:
        try:
            with torch.autograd.set_multithreading_enabled(False):  # The device's own thread may be the caller.
                outcomes.append(_flash_error(device, dtype, [(2 * group, size), (2, size), (2, value_size)]))
        except Exception as raised:
            outcomes.append(raised)

    # A new thread has none of the caller's modes. Checkpointing above all must not see these tensors.
    thread = threading.Thread(target=check)
    thread.start()
    thread.join()
    outcome, failure = outcomes[0], "unpadded attention runs in plain torch, as torch's flash kernel"
    if isinstance(outcome, torch.OutOfMemoryError):
        raise outcome  # That is no verdict on the kernel.
    if isinstance(outcome, Exception):
        return f"{failure} raised {type(outcome).__name__}: {outcome}"
    return None if outcome < _FLASH_TOLERANCE else f"{failure} differs from plain torch by {outcome:.2g}"


def _flash_error(device: torch.device, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> float:
    """Return the largest relative error of the output and the gradients, with and without prefixes and a window."""
    generator, lengths, errors = torch.Generator().manual_seed(0), [140, 1, 9], []
    keys = torch.cat(
        [torch.arange(140), torch.arange(131), torch.tensor([140]), torch.arange(3), torch.arange(141, 150)]
    )
    *tensors, upstream = (
        torch.randn(sum(lengths), *shape, generator=generator).to(device, dtype)
        for shape in [*shapes, (shapes[0][0], shapes[2][1])]
    )
    layouts = Sequences(lengths, lengths, None, device), Sequences(lengths, [140, 132, 12], keys, device)
    for sequences, window in itertools.product(layouts, (None, 4)):
        results, options = [], AttentionOptions(0.7 / shapes[0][1] ** 0.5, window)
        for attend, precision in ((_flash, dtype), (_plain, torch.float32)):
            inputs = [each.detach().to(precision).requires_grad_() for each in tensors]
            output = attend(inputs[0], inputs[1], inputs[2], sequences, options)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream.to(precision))])
        errors += [(got - want).norm() / want.norm() for got, want in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def _flash(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    assert flash_varlen is not None
    key, value = sequences.gather(key, value)
    missing = query.shape[-1] - value.shape[-1]  # Latent attention has narrower values, and the kernel has one size.
    value = F.pad(value, (0, missing)) if missing else value
    windowed = options.window is not None and options.window < sequences.longest_key
    output = flash_varlen(
        *(each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value)),
        sequences.query_edges,
        sequences.key_edges,
        max(sequences.longest_query, 2),  # At 1 the kernel takes a path for decoding, which rearranges the heads.
        max(sequences.longest_key, 2),
        dropout_p=options.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=options.scale,
        window_size_left=options.window - 1 if options.window and windowed else None,
        window_size_right=0 if windowed else None,
    )[0]
    return output[..., :-missing] if missing else output


def _attend_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block: Block,
    options: AttentionOptions,
    sinks: Tensor | None,
    explicit: bool,
) -> Tensor:
    """Return [sequences * most queries, heads, value size]. Causality hides the padded keys from the real queries."""
    query = _as_batch(query, block.queries)
    key, value = (_as_batch(each, block.keys) for each in (key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value))
    window = options.window if options.window is not None and options.window < key.shape[2] else None
    if explicit:
        output = _explicit(query, key, value, _visible(block, window), options, sinks)
    else:
        visible = (
            None if block.prefixes is None and block.bounds is None and window is None else _visible(block, window)
        )
        output = F.scaled_dot_product_attention(
            query, key, value, visible, options.dropout, is_causal=visible is None, scale=options.scale
        )
    return output.transpose(1, 2).flatten(0, 1)


def _as_batch(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _visible(block: Block, window: int | None) -> Tensor:
    """Return [sequences or 1, 1, queries, keys], True where a query sees a key. Padded queries see one too."""
    keys, own = (torch.arange(each.shape[1], device=each.device) for each in (block.keys, block.queries))
    first, own = block.bounds or (None, own)
    own = own[None] if block.prefixes is None else (own + block.prefixes[:, None]).clamp(max=len(keys) - 1)
    own = own[:, None, :, None]
    visible = keys <= own if window is None else (keys <= own) & (keys > own - window)
    return visible if first is None else visible & (keys >= first[:, None])


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions, sinks: Tensor | None
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    return F.dropout(weights.to(value.dtype), options.dropout) @ value
