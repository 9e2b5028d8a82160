"""Finding out what a model does after its head, by running its own forward on synthetic logits.

No table of models is needed, and no weight is read, so the probe also works on sharded and offloaded models.
"""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from logitless.compat.autograd import tensors_in, version
from logitless.compat.modules import LOSS_FUNCTION
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.head.outputs import LogitsSkippedError, Placeholder, as_plain, require_no_placeholder
from logitless.hf.head.stub_model import StubModel
from logitless.hf.head.transform import LogitTransform, has_other_inputs, same_values
from logitless.hf.hooks import Trust, require_unhooked
from logitless.hf.snapshot import Snapshot
from logitless.ops.checks import IGNORE_INDEX

_TOKENS = 4
# A soft-cap leaves the first as it is and turns the second into the cap. Powers of two divide out exactly.
_TINY, _HUGE = 2.0**-30, 2.0**80
_KEYWORDS = {"ignore_index": -7, "num_items_in_batch": 13}
_USE_SCORES = "logitless.token_scores gives log-probs, entropy and logsumexp without them"


class CallKind(NamedTuple):
    """What a forward's branches may depend on, besides the model."""

    training: bool = True
    grad_enabled: bool = True
    keywords: tuple[tuple[str, Any], ...] = ()
    """Each with a small value like the real one, or for a tensor its number of dimensions and its dtype."""


def call_kind(model: nn.Module, inputs: dict[str, Any]) -> CallKind:
    usual = ("input_ids", "attention_mask", "labels", *_KEYWORDS)
    keywords = [(name, _like(value)) for name, value in inputs.items() if value is not None and name not in usual]
    return CallKind(model.training, torch.is_grad_enabled(), tuple(keywords))


def _like(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dim(), value.dtype
    if isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return 0 if not value else 0.5 if isinstance(value, float) else 1
    return True


@dataclass
class _Run:
    """One run of the forward: what went in, and what reached the loss function."""

    logits: torch.Tensor
    labels: torch.Tensor
    loss: torch.Tensor
    output_class: type = torch.Tensor
    head_calls: int = 0
    head_node: Any = None
    loss_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    output: Any = None

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        self.head_calls += 1
        if hidden.shape[:-1].numel() != _TOKENS:
            raise Unsupported("the forward gives the head only some of the positions")
        logits = self.logits.view(*hidden.shape[:-1], -1).clone()
        self.head_node = logits.grad_fn
        return logits if self.output_class is torch.Tensor else logits.as_subclass(self.output_class)

    def loss_function(self, logits: Any, labels: Any, vocab_size: Any = None, *more: Any, **keywords: Any) -> Any:
        names = ("num_items_in_batch", "ignore_index", "shift_labels")
        given = {"logits": as_plain(logits), "labels": labels, **dict(zip(names, more, strict=False))}
        self.loss_calls.append(given | keywords)
        return self.loss.clone()


class ForwardProbe:
    def __init__(self, model: Any, head: nn.Module, snapshot: Snapshot) -> None:
        self.model, self.head, self.snapshot = model, head, snapshot
        self.called: dict[nn.Module, bool] = {}
        sized = (each for each in head.modules() if {"in_features", "out_features"} <= vars(each).keys())
        if (linear := next(sized, None)) is None:
            raise Unsupported(f"the head is a {type(head).__module__}.{type(head).__name__}", "use an nn.Linear")
        self.hidden_size, self.vocab = (snapshot.item(vars(linear), name) for name in ("in_features", "out_features"))

    def fit(self) -> tuple[LogitTransform, bool]:
        """Return what the forward does to the logits, and whether any of its code is not a library's own."""
        return self._traced(self._fit)

    def require_same(self, kind: CallKind, transform: LogitTransform) -> None:
        """Refuse this kind of call unless the forward does just what `fit` found, and reads no `Placeholder`."""
        keywords = {name: _example(like) for name, like in kind.keywords if takes(self.model, name)}

        def probe() -> None:
            # The examples may not suit this forward. The real call is still held to `transform` as it runs.
            with _unless_it_crashes(), torch.set_grad_enabled(kind.grad_enabled):
                require_no_placeholder(self._run(self._logits()[..., :1], kind.training, Placeholder, keywords).output)
            with _unless_it_crashes():
                if keywords and self._fit([kind.training], keywords)[:3] != transform[:3]:
                    raise Unsupported(f"the forward changes the logits when it is given {', '.join(keywords)}")

        self._traced(probe)

    def _traced(self, probe: Callable[[], Any]) -> tuple[Any, bool]:
        # `called` is read only after the probe has filled it.
        roots = itertools.chain([self.model, self.model.config.get_text_config()], self.called)
        result, trace = probing.traced(probe, self.snapshot, roots, ignored=("training", LOSS_FUNCTION))
        for module in (module for module, has_logits in self.called.items() if has_logits):
            require_unhooked(module, f"the logits in {type(module).__name__}", Trust.LIBRARIES, self.snapshot)
        return result, trace.foreign_source() is not None

    def _logits(self) -> torch.Tensor:
        logits = torch.empty(1, _TOKENS, self.vocab, dtype=torch.float32)
        logits.normal_(0, 20, generator=torch.Generator().manual_seed(0))
        logits[0, :2, 0] = torch.tensor([_TINY, _HUGE])
        return logits

    def _fit(self, modes: Sequence[bool] = (True, False), keywords: Any = ()) -> LogitTransform:
        logits = self._logits()
        runs = [self._run(logits, training, keywords=keywords) for training in modes]
        transforms = set(map(_fit_transform, runs))
        if len(transforms) > 1:
            raise Unsupported("the forward treats the logits differently in training and in evaluation")
        _require_same_outputs(runs[0], self._run(logits[..., :1], modes[0], keywords=keywords))
        return transforms.pop()

    def _run(self, logits: torch.Tensor, training: bool, cls: type = torch.Tensor, keywords: Any = ()) -> _Run:
        ids = torch.arange(1, _TOKENS + 1).unsqueeze(0)
        run = _Run(logits.clone().requires_grad_(), ids.clone(), torch.ones((), requires_grad=True), cls)
        stubs = StubModel(self.head, torch.zeros(1, _TOKENS, self.hidden_size, dtype=torch.float32), run.head, training)
        stubs.called, stub = self.called, stubs.copy(self.model)
        vars(stub)[LOSS_FUNCTION] = run.loss_function
        inputs = {**dict(keywords), **_extra_inputs(self.model), "input_ids": ids, "labels": run.labels}
        if "shift_labels" in inputs:
            inputs["shift_labels"] = run.labels
        run.output = type(self.model).forward(stub, **inputs)
        if not run.loss_calls:
            raise Unsupported("the forward computes its loss itself", "have it call `self.loss_function`")
        if len(run.loss_calls) > 1 or run.head_calls != 1:
            raise Unsupported(f"one forward calls the head {run.head_calls} times and the loss {len(run.loss_calls)}")
        return run


@contextlib.contextmanager
def _unless_it_crashes() -> Iterator[None]:
    try:
        yield
    except LogitsSkippedError:
        raise Unsupported("the model's own code reads the logits", _USE_SCORES) from None
    except Unsupported:
        raise
    except Exception:
        return


def _example(like: Any) -> Any:
    return torch.ones((1, _TOKENS, *[1] * like[0])[: like[0]], dtype=like[1]) if isinstance(like, tuple) else like


def takes(model: Any, keyword: str) -> bool:
    parameters = inspect.signature(type(model).forward).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _extra_inputs(model: Any) -> dict[str, Any]:
    # A masked position shows a forward that filters the labels by the mask.
    offered = {**_KEYWORDS, "attention_mask": torch.tensor([[1] * (_TOKENS - 1) + [0]]), "return_dict": True}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        offered["output_router_logits"] = False  # The stub has no routers, and their loss does not read logits.
    return {name: value for name, value in offered.items() if takes(model, name)}


def _fit_transform(run: _Run) -> LogitTransform:
    _require_single_reader(run)
    call = run.loss_calls[0]
    shifts = call.get("shift_labels") is None
    if not same_values(call["labels" if shifts else "shift_labels"], run.labels) or version(run.labels) != 0:
        raise Unsupported("the forward rewrites the labels", "rewrite them in the collator")
    for name, default in (("ignore_index", IGNORE_INDEX), ("num_items_in_batch", None)):
        if call.get(name, default) not in (default, _KEYWORDS[name]):
            raise Unsupported(f"the forward gives its loss {name}={call[name]!r}")
    if call["logits"].shape[:-1].numel() != _TOKENS:
        raise Unsupported("the forward gives its loss only some of the positions")
    if has_other_inputs(call["logits"], run.head_node):
        raise Unsupported("trainable weights act on the logits after the head")
    seen = call["logits"].detach().reshape(1, _TOKENS, -1).float()
    scale, top, width = seen[0, 0, 0].item() / _TINY, seen[0, 1, 0].item(), seen.shape[-1]
    transform = LogitTransform(
        # Dividing by a cap and multiplying by it again can leave a scale of 1 one rounding away.
        scale=1.0 if abs(scale - 1) < 3e-7 else scale,
        softcap=top if top < _HUGE**0.5 else None,
        width=width if width < run.logits.shape[-1] else None,
        shifts=shifts,
        passed_on=tuple(name for name, value in _KEYWORDS.items() if call.get(name) == value),
    )
    expected = transform.apply(run.logits.detach())
    if not scale > 0 or expected.shape != seen.shape or not torch.allclose(seen, expected, rtol=1e-5, atol=1e-6):
        raise Unsupported("the forward does more to the logits than scale, soft-cap and trim them")
    _require_same_gradient(run, transform)
    return transform


def _require_single_reader(run: _Run) -> None:
    if not isinstance(run.output, dict) or not dataclasses.is_dataclass(run.output) or "loss" not in run.output:
        raise Unsupported("the forward does not return a ModelOutput with a loss")
    for name, value in run.output.items():
        if name != "logits" and any(_gradient(leaf, run.logits) is not None for leaf in tensors_in(value)):
            raise _reads_logits(name)


def _require_same_outputs(whole: _Run, one_column: _Run) -> None:
    """The placeholder has one column, and must change nothing else. This finds the readers that take no gradient."""
    if one_column.loss_calls[0]["logits"].numel() != _TOKENS:
        raise Unsupported("the forward needs the whole vocabulary, where the fused head gives it one column")
    for name, value in whole.output.items():
        pairs = itertools.zip_longest(_real_tensors(value), _real_tensors(one_column.output.get(name)))
        if name != "logits" and not all(itertools.starmap(_equal, pairs)):
            raise _reads_logits(name)


def _real_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tensors_in(value) if not leaf.is_meta]


def _equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one.nan_to_num(), other.nan_to_num())


def _reads_logits(output: str) -> Unsupported:
    reader = "another term of the loss" if output == "loss" else f"the output `{output}`"
    return Unsupported(f"{reader} reads the logits", _USE_SCORES)


def _require_same_gradient(run: _Run, transform: LogitTransform) -> None:
    """Equal values do not rule out a detach or a scaled gradient on the way to the loss."""
    seen, want = (_gradient(each, run.logits) for each in (run.loss_calls[0]["logits"], transform.apply(run.logits)))
    if seen is None or want is None or not torch.allclose(seen, want, rtol=1e-4, atol=1e-5 * transform.scale):
        raise Unsupported("the forward changes the gradient of the logits")


def _gradient(value: torch.Tensor, logits: torch.Tensor) -> torch.Tensor | None:
    if not value.requires_grad:
        return None
    return torch.autograd.grad(value.sum(), logits, retain_graph=True, allow_unused=True)[0]
