"""Finding out whether a model may be unpadded, by running its own code on synthetic weights and a synthetic batch.

1. A stock forward shows what each attention module computes.
2. A flat forward must give the same hidden states and other outputs, such as a router's loss.
3. With attention cut off, no token may have a gradient from another. That finds a leak too faint to show in values.
"""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logitless.compat import modules
from logitless.compat.autograd import tensors_in
from logitless.hf import binding, probing
from logitless.hf.backbone import flat
from logitless.hf.backbone.attention import ATTEND, FlatAttention, Formula
from logitless.hf.backbone.batch import Batch, Form, read_batch
from logitless.hf.backbone.formulas import Observer
from logitless.hf.backbone.leaks import NoIndices, require_no_leak
from logitless.hf.backbone.synthetic import SyntheticMath, SyntheticModel
from logitless.hf.errors import Unsupported
from logitless.hf.snapshot import Snapshot
from logitless.ops.checks import IGNORE_INDEX

# Rows that share a prompt at two depths, and one with padding on both sides, whose repeated token fills up an expert
# that has a capacity. In every form the flat row has 23, 31 or 37 tokens, which is unlikely to be a size in a model.
_PADDED = ("abcdefghi", "abcdejk..", "..llllll.", "abcdejmn.", "abcopqr..")
_PACKED = ("abcdefghi", "abcdejk", "llllllll", "abcopqr")
_TOLERANCE, _NEAR = 1e-3, 0.3
_SETTINGS = (int, float, str, type(None), types.FunctionType, PretrainedConfig)
_IN_THE_KEY = ("training", "gradient_checkpointing")
_BOOKKEEPING = ("_", "ds_", "pre_bwd_", "post_bwd_", "applied_pre_backward")  # All but the first are ZeRO-3's.


@dataclass(frozen=True)
class Recipe:
    """How to unpad one form of call to a model."""

    backbone: nn.Module
    formulas: dict[nn.Module, Formula]
    counts_positions: bool
    """Whether the model's default positions count the real tokens, and not the columns."""
    has_dropout: bool

    @functools.cached_property
    def uses_flash(self) -> bool:
        return any(formula.kind == "flash" for formula in self.formulas.values())

    @functools.cached_property
    def shortest_window(self) -> float:
        return min(formula.window or math.inf for formula in self.formulas.values())


class _Differs(Unsupported):
    """Rounding can cause this, by sending a token to another expert, or by growing in each layer of sharp attention."""


def probe(model: Any, form: Form, known: Recipe | None, with_gradients: bool, snapshot: Snapshot) -> Recipe:
    """Return the recipe for calls of this form, or raise `Unsupported`. A packed form needs the padded one's."""
    trials: list[_Trial] = []

    def attempt(seed: int, dtype: torch.dtype = torch.float32) -> Recipe:
        trials.append(_Trial(model, seed, dtype))
        with torch.set_grad_enabled(with_gradients):
            return trials[-1].run(form, known)

    def run() -> Recipe:
        with contextlib.suppress(_Differs):
            return attempt(0)
        try:
            return attempt(1)
        except _Differs:
            if any(each.is_near for each in trials):
                with contextlib.suppress(RuntimeError, Unsupported):  # Not every op takes float64.
                    return attempt(0, torch.float64)
            raise

    # The modules are no roots, since trainers switch their adapters and engines rewrite their buffers in every step.
    configs = [vars(module)["config"] for module in model.modules() if "config" in vars(module)]
    names = None
    try:
        recipe, trace = probing.traced(run, snapshot, [*set(map(type, model.modules())), *configs])
        names = trace.names()
    finally:
        for interface in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            for table in modules.registries(interface):
                snapshot.contents(table)
        _note_settings(model, trials[-1].copies if trials else {}, names, snapshot)
    if trace.written:  # Such as a penalty for the training loop to add, which would be that of the flat row.
        raise Unsupported(f"its forward stores `{trace.written[0]}`")
    return recipe


def _note_settings(model: nn.Module, copies: dict[nn.Module, Any], names: set[str] | None, snapshot: Snapshot) -> None:
    """Note each module's class, children and plain settings among `names`, but for those that its forward changes."""
    for module in model.modules():
        snapshot.field(module, "__class__")
        snapshot.contents(modules.children(module))
        after = vars(copies.get(module, module))
        for name, value in vars(module).items():
            is_setting = isinstance(value, _SETTINGS) and not name.startswith(_BOOKKEEPING) and name not in _IN_THE_KEY
            if is_setting and (names is None or name in names) and after.get(name) is value:
                snapshot.item(vars(module), name)


class _Head(nn.Module):
    """Keeps the hidden states, and returns one column as the fused head does."""

    hidden: Tensor

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        # Models ask for these.
        self.weight, self.out_features = torch.empty(0, dtype=torch.float32), getattr(head, "out_features", None)

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden[..., :1].clone()


class _Trial:
    def __init__(self, model: Any, seed: int, dtype: torch.dtype) -> None:
        self.head = _Head(head := model.get_output_embeddings())
        synthetic = SyntheticModel(model, head, self.head, seed, dtype)
        self.model, self.copies = synthetic.model, synthetic.copies
        vars(self.model)[modules.LOSS_FUNCTION] = lambda *args, **kwargs: torch.zeros(())
        for module in self.model.modules():
            if isinstance(module, PreTrainedModel) and self.head not in module.modules():
                binding.bind(module, flat.forward)
        self.backbones: list[nn.Module] = []
        self.is_near = False
        """Whether the difference is small enough to be rounding."""

    def run(self, form: Form, known: Recipe | None) -> Recipe:
        learnt = None if known is None else {self.copies[module]: each for module, each in known.formulas.items()}
        observer = Observer(learnt)
        inputs, want = self._stock(form, observer)
        batch = read_batch(inputs, inputs["labels"], IGNORE_INDEX)
        buffers = [each.clone() for each in self.model.buffers()]
        for counts_positions in (False, True):
            flat_batch = self._flat_batch(batch, counts_positions, observer.formulas)
            got = self._forward(inputs, flat_batch, NoIndices(len(flat_batch.sources)))
            difference = _difference(got, want, torch.from_numpy(batch.real), _TOLERANCE)
            self.is_near |= _difference(got, want, torch.from_numpy(batch.real), _NEAR) is None
            if difference is None or form.positions or not form.mask:
                break
        if difference is not None and form.packed:
            raise _Differs("position_ids restart, but the stock model attends across that, as it does with a cache")
        if difference is not None:
            raise _Differs(f"{difference} would differ from the stock model's")
        if not all(itertools.starmap(torch.equal, zip(buffers, self.model.buffers(), strict=True))):
            raise Unsupported("its buffers keep statistics of the batch")
        require_no_leak(self._forward, inputs, flat_batch)
        originals = {copy: module for module, copy in self.copies.items()}
        formulas = {originals[module]: formula for module, formula in observer.formulas.items()}
        return Recipe(originals[self.backbones[0]], formulas, counts_positions, self.has_dropout)

    def _stock(self, form: Form, observer: Observer) -> tuple[dict[str, Any], dict[str, Any]]:
        def run(backbone: Any, inputs: dict[str, Any]) -> Any:
            with observer.watching_masks(modules.attention_implementation(backbone.config.get_text_config())):
                return binding.call_inner(backbone, **inputs, **{ATTEND: observer})

        inputs = self._inputs(form)
        output = self._forward(inputs, run, mode := SyntheticMath())
        self.has_dropout = mode.has_dropout or observer.has_dropout
        if not observer.formulas:
            raise Unsupported("it has no attention that goes through AttentionInterface with the call's keywords")
        return inputs, output

    def _inputs(self, form: Form) -> dict[str, Any]:
        rows = ["".join(_PACKED)] if form.packed else _PADDED
        ids = torch.tensor([[10 + ord(letter) % 32 for letter in row.replace(".", "z")] for row in rows])
        inputs = {"input_ids": ids, "labels": torch.full_like(ids, IGNORE_INDEX), "return_dict": True}
        if form.mask:
            inputs["attention_mask"] = torch.tensor([[int(letter != ".") for letter in row] for row in rows])
        if form.packed:
            inputs["position_ids"] = torch.cat([torch.arange(len(each)) for each in _PACKED])[None]
        elif form.positions:
            inputs["position_ids"] = torch.arange(3, 3 + ids.shape[1]).expand_as(ids)
        if form.embeds:
            with SyntheticMath():
                inputs["inputs_embeds"] = self.model.get_input_embeddings()(inputs.pop("input_ids"))
        return inputs | dict(form.switches)

    @staticmethod
    def _flat_batch(batch: Batch, counts_positions: bool, formulas: dict[nn.Module, Formula]) -> flat.FlatBatch:
        positions = batch.counted_positions() if counts_positions else batch.positions
        flat_batch = flat.FlatBatch(batch.plan(), positions, formulas, torch.device("cpu"))
        flat_batch.attend = _attend_on_cpu(flat_batch.attend)
        return flat_batch

    def _forward(self, inputs: dict[str, Any], run: Callable[..., Any], mode: SyntheticMath) -> dict[str, Any]:
        """Return the model's outputs, with its hidden states in place of the logits."""

        def noting(backbone: nn.Module, named: dict[str, Any]) -> Any:
            self.backbones.append(backbone)
            return run(backbone, named)

        self.backbones.clear()
        with mode:
            output = type(self.model).forward(self.model, **inputs, **{flat.RUN: noting})
        if len(self.backbones) != 1:
            raise Unsupported("its forward does not pass its keywords on to one backbone")
        return {"hidden states": self.head.hidden, **{name: each for name, each in output.items() if name != "logits"}}


def _attend_on_cpu(attend: FlatAttention) -> Callable[..., Any]:
    def run(
        stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        if getattr(attention_mask, "shape", None) != flat.NO_MASK:
            raise Unsupported("its attention gets a mask that the model has built or changed itself")
        formula = attend.formulas[module]
        keywords |= {} if formula.kind == "eager" else {"dropout": 0.0}
        return formula.attend(module, [query, key, value], attend.sequences, keywords), None

    return run


def _difference(got: dict[str, Any], want: dict[str, Any], real: Tensor, tolerance: float) -> str | None:
    """Name the first output that differs anywhere but at padding."""
    for name in {**want, **got}:
        pairs = itertools.zip_longest(tensors_in(got.get(name)), tensors_in(want.get(name)))
        if not all(_agree(one, other, real, tolerance) for one, other in pairs):
            return f"its {name}"
    return None


def _agree(got: Tensor | None, want: Tensor | None, real: Tensor, tolerance: float) -> bool:
    if got is None or want is None or got.shape != want.shape:
        return False
    rows = next((each for each in (real, real.flatten()) if got.shape[: each.ndim] == each.shape), None)
    got, want = (
        each.reshape(1, -1) if rows is None else each[rows].reshape(int(real.sum()), -1) for each in (got, want)
    )
    return bool(((got.double() - want.double()).norm(dim=1) <= tolerance * want.double().norm(dim=1)).all())
