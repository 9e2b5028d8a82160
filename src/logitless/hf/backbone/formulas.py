"""Finding out what each attention module computes, by watching a stock forward of a synthetic model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from logitless.hf.backbone.attention import Formula
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import origin
from logitless.ops.layers.attention.sequences import Sequences

_KINDS = {"transformers.integrations.sdpa_attention": "sdpa", "transformers.integrations.flash_attention": "flash"}
_TENSOR_KEYWORDS = ("position_ids", "cache_position", "labels", "s_aux")
_FAR = 2**20 + 12_345
"""A query at which a mask shows any window or chunk that a model has."""
_LENGTH = 5
_LOCK = threading.RLock()


class Observer:
    """The value of `ATTEND` in a stock forward whose first sequence has at least five tokens and no padding."""

    def __init__(self, known: dict[nn.Module, Formula] | None = None) -> None:
        """`known` is for a packed batch, whose masks cannot be evaluated beyond its width."""
        self.formulas, self._learns = dict(known or {}), known is None
        self._masks: list[tuple[Any, Callable[..., Tensor]]] = []
        self._window_of = functools.cache(_window_of)
        self._checked: set[Any] = set()
        self.has_dropout = False

    @contextlib.contextmanager
    def watching_masks(self, implementation: str) -> Iterator[None]:
        """Have this thread's masks built in full, and note their functions. Other threads' masks are left alone."""
        thread = threading.get_ident()

        def build(*args: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return stock(*args, **keywords)
            mask = stock(*args, **{**keywords, "allow_is_causal_skip": False})
            self._masks.append((mask, keywords["mask_function"]))
            return mask

        with _LOCK:
            if implementation not in ALL_MASK_ATTENTION_FUNCTIONS or implementation == "flex_attention":
                raise Unsupported(f"its attention is {implementation}")
            stock = ALL_MASK_ATTENTION_FUNCTIONS[implementation]
            if not origin(stock).startswith("transformers."):
                raise Unsupported(f"its attention masks come from {origin(stock)}")
            ALL_MASK_ATTENTION_FUNCTIONS[implementation] = build
            try:
                yield
            finally:
                del ALL_MASK_ATTENTION_FUNCTIONS[implementation]
                if ALL_MASK_ATTENTION_FUNCTIONS.get(implementation) is not stock:
                    ALL_MASK_ATTENTION_FUNCTIONS[implementation] = stock

    def __call__(
        self, stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        for name, each in keywords.items():
            if torch.is_tensor(each) and name not in _TENSOR_KEYWORDS:
                raise Unsupported(f"its attention depends on a tensor `{name}`")
        functions = [function for mask, function in self._masks if mask is attention_mask]
        if not functions:
            raise Unsupported("its attention gets a mask that the model has built or changed itself")
        if (kind := _kind_of(stock, module)) == "flash":
            formula = Formula(kind, _flash_window(module, keywords))
        else:
            formula = Formula(kind, self._window_of(functions[0]) if self._learns else None)
        if self._learns and self.formulas.setdefault(module, formula) != formula:
            raise Unsupported("one attention module is called with different masks")
        self.has_dropout |= bool(keywords.get("dropout")) and module.training
        if kind == "flash":
            return _as_flash_would(query, key, value, attention_mask, formula.window, keywords), None
        if kind == "sdpa":
            keywords["dropout"] = 0.0
        numbers = [each for each in keywords.items() if isinstance(each[1], float | None)]
        settings = stock, formula, kind == "eager" and module, *numbers  # An eager function may read the module.
        if self._learns and settings not in self._checked:
            _require_same_formula(formula, stock, module, [query, key, value], attention_mask, keywords)
            self._checked.add(settings)
        return stock(module, query, key, value, attention_mask, **keywords)


def _kind_of(stock: Any, module: Any) -> str:
    """Sequence parallelism replaces an attention function, or a function that it calls."""
    kind = _KINDS.get(origin(stock))
    if kind is None:
        if not any(origin(stock) == cls.__module__ for cls in type(module).__mro__):
            raise Unsupported(f"its attention function is from {origin(stock)}")
        return "eager"
    for called in map(stock.__globals__.get, stock.__code__.co_names):
        if callable(called) and not origin(called).startswith(("transformers.", "functools", "builtins")):
            raise Unsupported(f"its attention function calls code from {origin(called)}")
    return kind


def _window_of(mask_function: Callable[..., Tensor]) -> int | None:
    """Return how many keys a query sees at most, or None for all. Any other pattern than that is refused."""
    zero, counts = torch.zeros((), dtype=torch.int64), []
    for query in (_FAR, _FAR + 1):
        keys = torch.arange(query + 3)
        try:
            seen = mask_function(zero, zero, zero + query, keys).expand_as(keys)
        except IndexError as error:
            raise Unsupported("its attention mask depends on the tokens") from error
        count = int(seen.count_nonzero())
        if not count or count > query + 1 or not seen[query + 1 - count : query + 1].all():
            raise Unsupported("its attention mask is not causal")
        counts.append(None if count > query else count)
    if counts[0] != counts[1]:
        raise Unsupported("its attention is in chunks")
    return counts[0]


def _flash_window(module: Any, keywords: dict[str, Any]) -> int | None:
    """Flash attention has no mask, and goes by its keywords."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if not (module.is_causal if causal is None else causal) or not isinstance(window, int | None):
        raise Unsupported("its attention is not causal")
    return window


def _as_flash_would(
    query: Tensor, key: Tensor, value: Tensor, real: Tensor | None, window: int | None, keywords: dict[str, Any]
) -> Tensor:
    """Stand in for the kernel, which needs a GPU. It is given the same soft-cap and sinks in a flat call."""
    length, positions = query.shape[2], keywords.get("position_ids")
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    if real is not None:
        visible = visible & (real[:, None, None] | torch.eye(length, dtype=torch.bool))
    elif positions is not None and len(query) == 1:
        sample = (positions == positions.min()).flatten().cumsum(0)
        visible = visible & (sample[:, None] == sample)
    scale = keywords.get("scaling")
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True).transpose(1, 2)


def _require_same_formula(
    formula: Formula, stock: Any, module: Any, like: list[Tensor], mask: Tensor, keywords: dict[str, Any]
) -> None:
    """Compare on queries of very different sizes: the small ones show sinks, and the large ones a soft-cap."""
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor([0.1, 30.0, 1.0, 8.0, 100.0])[:, None]
    tensors = [torch.randn(1, each.shape[1], _LENGTH, each.shape[3], generator=generator) for each in like]
    tensors = [each.requires_grad_() for each in (tensors[0] * sizes, *tensors[1:])]
    with torch.enable_grad():
        want = stock(module, *tensors, mask[:1, :, :_LENGTH, :_LENGTH], **keywords)[0]
        got = formula.attend(module, tensors, Sequences([_LENGTH], [_LENGTH], None, torch.device("cpu")), keywords)
        upstream = torch.randn(want.shape, generator=generator)
        results = [[each, *torch.autograd.grad(each, tensors, upstream)] for each in (got, want)]
    if not all((one - other).norm() <= 1e-3 * other.norm() for one, other in zip(*results, strict=True)):
        raise Unsupported("its attention function computes more than a softmax with a soft-cap and sinks")
