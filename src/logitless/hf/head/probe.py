"""Finding out what a model does after its head, by running its own forward on made-up logits.

No table of models is needed, and no weight is read, so the probe also works on sharded and offloaded models.
"""

import dataclasses
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from logitless.hf.head.transform import Tail, has_other_inputs
from logitless.hf.report import UnsupportedModelError
from logitless.hf.stubs import shell

_TOKENS = 4
# A soft-cap leaves the first as it is and turns the second into the cap. Powers of two divide out exactly.
_TINY, _HUGE = 2.0**-30, 2.0**80
_KEYWORDS = {"ignore_index": -7, "num_items_in_batch": 13}


@dataclass
class _Trial:
    """One run of the forward: what went in, and what reached the loss function."""

    logits: torch.Tensor
    labels: torch.Tensor
    loss: torch.Tensor
    head_calls: int = 0
    head_node: Any = None
    loss_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    output: Any = None

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        self.head_calls += 1
        if hidden.shape[:-1].numel() != _TOKENS:
            raise UnsupportedModelError("the forward gives the head only some of the positions")
        logits = self.logits.view(*hidden.shape[:-1], -1).clone()
        self.head_node = logits.grad_fn
        return logits

    def loss_function(self, logits: Any, labels: Any, vocab_size: Any = None, *more: Any, **keywords: Any) -> Any:
        names = ("num_items_in_batch", "ignore_index", "shift_labels")
        self.loss_calls.append({"logits": logits, "labels": labels, **dict(zip(names, more, strict=False)), **keywords})
        return self.loss.clone()


def probe(model: Any, head: nn.Module, linear: nn.Linear) -> Tail:
    """The model's tail, or UnsupportedModelError with the reason why the fused op cannot stand in for it."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        logits = torch.empty(1, _TOKENS, linear.out_features, dtype=torch.float32)
        logits.normal_(0, 20, generator=torch.Generator().manual_seed(0))
        logits[0, :2, 0] = torch.tensor([_TINY, _HUGE])
        trials = [_run(model, head, linear, logits, training) for training in (True, False)]
        tails = set(map(_fit, trials))
        if len(tails) > 1:
            raise UnsupportedModelError("the forward treats the logits differently in training and in evaluation")
        _require_blind_to_link(trials[0], _run(model, head, linear, logits[..., :1], training=True))
    return tails.pop()


def _run(model: Any, head: nn.Module, linear: nn.Linear, logits: torch.Tensor, training: bool) -> _Trial:
    ids = torch.arange(1, _TOKENS + 1).unsqueeze(0)
    trial = _Trial(logits.clone().requires_grad_(), ids.clone(), torch.ones((), requires_grad=True))
    hidden = torch.zeros(1, _TOKENS, linear.in_features, dtype=torch.float32)
    stand_in = shell(model, head, hidden, trial.head, training)
    vars(stand_in)["_loss_function"] = trial.loss_function
    try:
        trial.output = type(model).forward(stand_in, input_ids=ids, labels=trial.labels, **_extra_inputs(model))
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"its forward cannot be probed ({type(error).__name__}: {error})") from error
    if not trial.loss_calls:
        raise UnsupportedModelError("the forward computes its loss itself, not through `loss_function`")
    if len(trial.loss_calls) > 1 or trial.head_calls != 1:
        raise UnsupportedModelError(
            f"one forward calls the head {trial.head_calls} times and the loss {len(trial.loss_calls)} times"
        )
    return trial


def _extra_inputs(model: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(model).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # A masked position shows a forward that filters the labels by the mask.
    offered = {**_KEYWORDS, "attention_mask": torch.tensor([[1] * (_TOKENS - 1) + [0]]), "return_dict": True}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        offered["output_router_logits"] = False  # The stand-in has no routers, and their loss does not read logits.
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def _fit(trial: _Trial) -> Tail:
    _require_single_reader(trial)
    call = trial.loss_calls[0]
    shifts = call.get("shift_labels") is None
    if not same_values(call["labels" if shifts else "shift_labels"], trial.labels) or trial.labels._version:
        raise UnsupportedModelError("the forward rewrites the labels")
    for name, default in (("ignore_index", -100), ("num_items_in_batch", None)):
        if call.get(name, default) not in (default, _KEYWORDS[name]):
            raise UnsupportedModelError(f"the forward gives its loss {name}={call[name]!r}")
    if call["logits"].shape[:-1].numel() != _TOKENS:
        raise UnsupportedModelError("the forward gives its loss only some of the positions")
    if has_other_inputs(call["logits"], trial.head_node):
        raise UnsupportedModelError("trainable weights act on the logits after the head")
    seen = call["logits"].detach().reshape(1, _TOKENS, -1).float()
    top, width = seen[0, 1, 0].item(), seen.shape[-1]
    tail = Tail(
        scale=seen[0, 0, 0].item() / _TINY,
        softcap=top if top < _HUGE**0.5 else None,
        width=width if width < trial.logits.shape[-1] else None,
        shifts=shifts,
        passed_on=tuple(name for name, value in _KEYWORDS.items() if call.get(name) == value),
    )
    # Dividing by a cap and multiplying by it again can leave a scale of 1 one rounding away.
    tail = dataclasses.replace(tail, scale=1.0) if abs(tail.scale - 1) < 3e-7 else tail
    expected = tail(trial.logits.detach())
    if not tail.scale > 0 or expected.shape != seen.shape or not torch.allclose(seen, expected, rtol=1e-5, atol=1e-6):
        raise UnsupportedModelError("the forward does more to the logits than scale, soft-cap and trim them")
    _require_same_gradient(trial, tail)
    return tail


def _require_single_reader(trial: _Trial) -> None:
    if not isinstance(trial.output, dict) or not dataclasses.is_dataclass(trial.output) or "loss" not in trial.output:
        raise UnsupportedModelError("the forward does not return a ModelOutput with a loss")
    for name, value in trial.output.items():
        if name != "logits" and any(_gradient(leaf, trial.logits) is not None for leaf in pytree.tree_leaves(value)):
            raise _reads_logits(name)


def _require_blind_to_link(whole: _Trial, linked: _Trial) -> None:
    """The link has one column, and must change nothing else. This finds the readers that take no gradient."""
    if linked.loss_calls[0]["logits"].numel() != _TOKENS:
        raise UnsupportedModelError("the forward needs the whole vocabulary, where the fused head gives it one column")
    for name, value in whole.output.items():
        pairs = itertools.zip_longest(_tensors(value), _tensors(linked.output.get(name)))
        if name != "logits" and not all(itertools.starmap(_equal, pairs)):
            raise _reads_logits(name)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf) and not leaf.is_meta]


def _equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one.nan_to_num(), other.nan_to_num())


def _reads_logits(output: str) -> UnsupportedModelError:
    reader = "another term of the loss" if output == "loss" else f"the output `{output}`"
    return UnsupportedModelError(f"{reader} reads the logits")


def _require_same_gradient(trial: _Trial, tail: Tail) -> None:
    """Equal values do not rule out a detach or a scaled gradient on the way to the loss."""
    seen, expected = _gradient(trial.loss_calls[0]["logits"], trial.logits), _gradient(tail(trial.logits), trial.logits)
    if seen is None or expected is None or not torch.allclose(seen, expected, rtol=1e-4, atol=1e-5 * tail.scale):
        raise UnsupportedModelError("the forward changes the gradient of the logits")


def _gradient(value: Any, logits: torch.Tensor) -> torch.Tensor | None:
    if not torch.is_tensor(value) or not value.requires_grad:
        return None
    return torch.autograd.grad(value.sum(), logits, retain_graph=True, allow_unused=True)[0]


def same_values(tensor: Any, original: torch.Tensor) -> bool:
    """Whether `tensor` is `original` or a plain view of all of it, found without reading a value."""
    if tensor is original:
        return True
    return (
        type(tensor) is type(original) is torch.Tensor
        and (tensor.device, tensor.dtype, tensor.numel()) == (original.device, original.dtype, original.numel())
        and tensor.data_ptr() == original.data_ptr()
        and tensor.is_contiguous()
        and original.is_contiguous()
    )


def tail_settings(model: Any) -> list[Any]:
    """The plain values that a tail can depend on. When one changes, the model is probed again."""
    # Of the model's own attributes only the floats: ZeRO-3 keeps counters there, which change with every call.
    holders = ((model, float), (model.config, int | float | str), (model.config.get_text_config(), int | float | str))
    return [item for holder, kinds in holders for item in vars(holder).items() if isinstance(item[1], kinds)]
