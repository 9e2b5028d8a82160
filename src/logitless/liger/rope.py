"""Liger's rotary embeddings. They differ in the layout of q and k and of the tables, and all end in `rope`."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from logitless.losses.checks import check_choice
from logitless.ops.layers.rope import rope


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rotary_dim` entries of each head, by default as many as `cos` is wide.

    `cos` and `sin` already belong to the positions, so `position_ids` is unused, as in Liger and transformers.
    """
    width = min(cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= min(q.shape[-1], 2 * cos.shape[-1]):
        raise ValueError(f"cannot rotate {width} entries of heads of {q.shape[-1]} with a cos of {cos.shape[-1]}")
    cos, sin = (_table(each, unsqueeze_dim, width, rotary_dim is not None) for each in (cos, sin))
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def _table(table: Tensor, heads_axis: int, width: int, halved: bool) -> Tensor:
    """Return [batch, length, width]. Beside a `rotary_dim` only the first half counts, as there may be no second."""
    table = table[None] if table.ndim == 2 else table.squeeze(heads_axis) if table.ndim == 4 else table
    return table[..., : width // 2].tile(2) if halved or table.shape[-1] != width else table


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate whole heads, with tables that are half as wide."""
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k [length, heads, width], with tables [length, width]."""
    q, k = liger_rotary_pos_emb(q[None], k[None], cos, sin, unsqueeze_dim=2)
    return q[0], k[0]


def liger_multimodal_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Rotate each section of a half head by its own axis of the tables [3, batch, length, width]."""
    if len(mrope_section) != len(cos) or 2 * sum(mrope_section) != cos.shape[-1]:
        raise ValueError(f"mrope_section={mrope_section} does not divide half of tables of shape {list(cos.shape)}")
    sections = list(enumerate(itertools.pairwise([0, *itertools.accumulate(mrope_section)])))
    cos, sin = (torch.cat([each[axis, ..., a:b] for axis, (a, b) in sections] * 2, -1) for each in (cos, sin))
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate neighbours in xq and xk [batch, length, heads, width] by complex [batch or 1, length, width / 2].

    The table may also be real, with the two parts as its last axis or side by side in it.
    """
    turns = torch.view_as_real(freqs_cis) if freqs_cis.is_complex() else freqs_cis
    turns = turns.reshape(-1, xq.shape[1], xq.shape[-1] // 2, 2)
    cos, sin = turns.repeat_interleave(2, -2).unbind(-1)
    return rope(xq, xk, cos, sin, unsqueeze_dim=2, interleaved=True)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate as for text. A table that has been cast to a real dtype has lost its imaginary part, and only scales."""
    turns = freqs_ci if freqs_ci.is_complex() else freqs_ci.to(torch.complex64)
    return liger_llama4_text_rotary_pos_emb(query, key, turns.to(query.device))


class LigerRopeFunction:
    apply = staticmethod(liger_rotary_pos_emb)


class LigerQwen2VLMRopeFunction:
    apply = staticmethod(liger_multimodal_rotary_pos_emb)


class LigerLlama4RopeFunction:
    @staticmethod
    def apply(q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None) -> tuple[Tensor, Tensor]:
        return liger_llama4_text_rotary_pos_emb(q, k, freqs_cis)


class LigerStridedRopeFunction:
    @staticmethod
    def apply(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, seq_dim: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Rotate q and k [length, batch, heads, width], or with `seq_dim=1` batch first, by tables [length, angles]."""
        check_choice("seq_dim", seq_dim, (0, 1))
        width = min(2 * cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
        q, k = liger_rotary_pos_emb(q.movedim(seq_dim, 1), k.movedim(seq_dim, 1), cos, sin, None, 2, width)
        return q.movedim(1, seq_dim), k.movedim(1, seq_dim)


liger_rope, liger_qwen2vl_mrope = liger_rotary_pos_emb, liger_multimodal_rotary_pos_emb
