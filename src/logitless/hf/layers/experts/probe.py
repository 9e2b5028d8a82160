"""Learning the experts' formula by running their own forward on small synthetic weights."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.compat.modules import own_tensors, stored
from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.layers.experts import stacks
from logitless.hf.snapshot import Snapshot
from logitless.hf.stubs import call_stub, holds_weights, stub, unhooked_activations
from logitless.kernels.layers.experts_types import Gate
from logitless.ops.layers.experts.formula import gated
from logitless.ops.layers.glu import ACTIVATIONS

# No two of hidden, inner and twice inner are equal, so only the right orientation of the weights runs.
_HIDDEN, _INNER, _TOP_K = 16, 24, 2


class Form(NamedTuple):
    names: tuple[str, ...]
    """Of the two weights. Their biases add "_bias"."""
    experts: int
    transposed: bool
    has_bias: bool
    gate: Gate = Gate()


class _Trial:
    """A copy of the module with synthetic weights, and inputs that reach every expert, the first far more often."""

    def __init__(self, module: nn.Module, form: Form, dtype: torch.dtype = torch.float32, widest: int = 12) -> None:
        parts, count, tokens = 2 if "gate" in form.names[0] else 1, form.experts, max(form.experts, 32)
        shapes: dict[str, tuple[int, ...]] = {}
        for name, sizes in zip(form.names, ((parts * _INNER, _HIDDEN), (_HIDDEN, _INNER)), strict=True):
            shapes[name] = (count, *(sizes[::-1] if form.transposed else sizes))
            shapes |= {f"{name}_bias": (count, sizes[0])} if form.has_bias else {}
        # Few bits and sizes that are powers of two: gate and up are exact, however large, and so any clamp shows.
        leaves = [_coarse(shape, seed).flatten() / 4 for seed, shape in enumerate(shapes.values())]
        x = _coarse((tokens, _HIDDEN), 8) * 2 ** torch.linspace(-2, widest, tokens).floor()[:, None]
        self.leaves = [each.to(dtype).requires_grad_() for each in (x, _coarse((tokens, _TOP_K), 9), *leaves)]
        self.tensors = {name: leaf.view(shapes[name]) for name, leaf in zip(shapes, self.leaves[2:], strict=True)}
        first = torch.arange(tokens) % count
        self.chosen = torch.stack([first, (first == 0).long() % count], 1)
        self.form, self.copy = form, stub(module, **self.tensors)

    def stock(self, chosen: Tensor | None = None) -> Any:
        return call_stub(self.copy, self.leaves[0], self.chosen if chosen is None else chosen, self.leaves[1])

    def ours(self, gate: Gate) -> Tensor:
        z = self._project(self.leaves[0][:, None], self.form.names[0])
        return (self._project(gated(z, gate), self.form.names[1]) * self.leaves[1][..., None]).sum(1)

    def _project(self, x: Tensor, name: str) -> Tensor:
        weight = self.tensors[name][self.chosen]
        y = (x[:, :, None] * (weight.mT if self.form.transposed else weight)).sum(-1)
        return y + self.tensors[f"{name}_bias"][self.chosen] if self.form.has_bias else y


def _coarse(shape: tuple[int, ...], seed: int) -> Tensor:
    return (probing.synthetic(shape, seed).detach() * 16).round() / 16


def fit(module: Any) -> Form:
    """Find the formula that the module computes, or raise `Unsupported`."""
    trial, got = _run_either_way(module, _layout(module))
    for gate in _gates(module, trial.form):
        if probing.is_close(got, want := trial.ours(gate)) and probing.is_same_function(got, want, trial.leaves):
            _require_no_further_experts(module, trial)
            return trial.form._replace(gate=gate)
    raise Unsupported("its experts are not gated MLPs of a known form")


def probe(module: Any, snapshot: Snapshot, dtype: torch.dtype, **_: Any) -> Form:
    """The forward may go another way in the call's own dtype, as one that guards fp16 does."""
    skipped = unhooked_activations(module, snapshot)

    def fit_in_dtype() -> Form:
        form = fit(module)
        if dtype.itemsize == 2:
            got, want = _Trial(module, form, dtype, 1).stock(), _Trial(module, form, widest=1).ours(form.gate)
            if got.dtype != dtype or not probing.is_close(got.flatten(), want.flatten(), 5e-2):
                raise Unsupported(f"it computes something else in {dtype}")
        return form

    return probing.probed(fit_in_dtype, snapshot, [module, *skipped], ignored=stacks.STATE)


def _layout(module: Any) -> Form:
    if len(inspect.signature(type(module).forward).parameters) == 2:
        raise Unsupported("it is not told which experts each token chose")
    names = stacks.names_of(module)
    others = [name for name, each in own_tensors(module).items() if each is not None]
    others += [name for name, child in module.named_children() if holds_weights(child)]
    known = {*names, *(f"{name}_bias" for name in names)}
    if unknown := sorted(set(others) - known):
        raise Unsupported(f"it also has `{unknown[0]}`")
    count = vars(module).get("num_experts") or stacks.shape_of(module, names[1])[0]
    return Form(names, count, False, stored(module, f"{names[0]}_bias") is not None)


def _run_either_way(module: Any, form: Form) -> tuple[_Trial, Any]:
    try:
        return (trial := _Trial(module, form)), trial.stock()
    except RuntimeError:
        return (trial := _Trial(module, form._replace(transposed=True))), trial.stock()


def _gates(module: Any, form: Form) -> Iterator[Gate]:
    """Yield the usual gatings first. A limit or an alpha can be any number that the module or its activation holds."""
    if "gate" not in form.names[0]:
        yield Gate("relu2")
        return
    values = [value for each in module.modules() for value in vars(each).values() if type(value) in (int, float)]
    limits = [None, *sorted({float(value) for value in values if value > 0})]
    alphas = {value for value in values if type(value) is float} - {1.0}
    activations = [*((name, 1.0) for name in ACTIVATIONS), *(("silu", alpha) for alpha in sorted(alphas))]
    for limit, (name, alpha), offset, interleaved in itertools.product(limits, activations, (0.0, 1.0), (False, True)):
        yield Gate(name, interleaved, limit, alpha, offset)


def _require_no_further_experts(module: Any, trial: _Trial) -> None:
    """Some models give indices past their weights a meaning, such as an expert that returns its input."""
    if hasattr(module, "has_gate"):  # transformers' own forwards skip such an index, or leave its rows unwritten.
        return
    try:
        beyond = trial.stock(torch.full_like(trial.chosen, trial.form.experts))
    except (RuntimeError, IndexError):
        return
    if beyond.any():
        raise Unsupported("it has experts without weights")
