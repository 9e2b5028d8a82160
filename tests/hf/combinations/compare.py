"""Steps with a set of features on, against the stock model's.

The truth is the stock model in fp32. A gradient may be twice as far from it as the stock model's are in bf16. In FP8
that yardstick also has its matmuls' operands rounded to e4m3. A loss may be off by twice the yardstick's mean error for
a token, since the error of its own mean can be near zero by chance. Against the same FP8 run without
graphs, checkpoints or a budget, the bound is bf16's again.
"""

import contextlib
import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import logitless
from logitless.hf.backbone import flat
from logitless.hf.backbone.graphs import buckets, recording, replay
from logitless.hf.backbone.memory import recorded, step
from logitless.hf.backbone.memory.planner import Plan, Tiling
from logitless.ops.head import routes
from logitless.ops.layers import fp8, rope
from logitless.ops.layers.dropout import draw
from tests.hf import tiny
from tests.hf.backbone.graphs.stand_in import CpuPool, as_on_a_gpu
from tests.hf.backbone.graphs.steps import gradients
from tests.hf.backbone.memory import stand_in
from tests.hf.backbone.memory.stand_in import K, O, R
from tests.hf.combinations import cases
from tests.hf.combinations.cases import BUDGETS, CHECKPOINTS, LAYERS, SCALE
from tests.ops import setups
from tests.ops.layers.cases import mask_of
from tests.ops.setups import DEVICE

_TILE = 4 * SCALE
FIRST_CALL = "it is the first call of its kind"
OVER_BUDGET = "the graphs would take too much of the memory budget"


class Result(NamedTuple):
    loss: torch.Tensor
    gradients: dict
    token_losses: torch.Tensor | None
    """Each target's part of the loss, if the model has built its logits."""


def check(case, request):
    """Run a case, print each error beside its bound, and fail with all that is wrong."""
    features, monkeypatch = set(case.split()), request.getfixturevalue("monkeypatch")
    folder = request.getfixturevalue("tmp_path")
    cases.save_base(folder, "experts" in features)
    batches = [cases.batch(features, index) for index in range(3 + outgrows_graphs(features))]
    if "fp8" in features:
        request.getfixturevalue("any_size")
    with _setup(features).active():
        _shrink_limits(features, monkeypatch)
        got, slots, report = _run_patched(folder, features, batches, monkeypatch)
        print(report)
        truth, stock, *rounded = _run_stock(folder, features, batches, slots)
        rows = list(_errors("", got, truth, rounded[0] if rounded else stock, truth))
        if plain := _plain_fp8(features):
            want = _run_patched(folder, plain, batches, monkeypatch)[0]
            rows += _errors(" beside FP8 alone", got, want, stock, truth)
    for name, error, bound in rows:
        print(f"{error:.2e} of {bound:.2e}  {name}")
    faults = [f"{name} is off by {error:.2e}, over {bound:.2e}" for name, error, bound in rows if not error <= bound]
    evidence = _evidence(features, report, batches)
    faults += [f"{name}: {found}, not {wanted}" for name, found, wanted in evidence if found != wanted]
    assert not faults, "\n".join(faults)


def outgrows_graphs(features):
    """Graphs neither offload nor tile. So they replay the short batches, and must leave a long one to the plan."""
    return "graphs" in features and bool(features & {"offload", "tiles"})


def _plain_fp8(features):
    """Return the features of an FP8 run that this one must equal, or nothing if there is no simpler one.

    Unpadding stays: it changes attention's roundings, and a few FP8 matmuls later two runs share none of theirs.
    So do the tiles of a trained weight, since each has its own scale for that weight's gradient.
    """
    plain = features - CHECKPOINTS - {"graphs", "recompute", "offload"} - ({"tiles"} if "lora" in features else set())
    return plain if "fp8" in features and plain != features else None


def _setup(features):
    """The interpreter is slow, so a CPU runs the kernels only for the features that are made of them."""
    if "fp8" in features or (DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] == 9):
        return setups.HOPPER
    return setups.GENERAL[1] if DEVICE.type == "cuda" or features & {"nf4", "dropout", "experts"} else setups.TORCH[2]


def _actions(features):
    return (O if "offload" in features else R, R if "tiles" in features else K)


def _shrink_limits(features, monkeypatch):
    """Have a tiny model take the paths of a large one, whatever the timing. A CPU gets stand-ins for the card."""
    stand_in.install(monkeypatch)
    stand_in.force(monkeypatch, *_actions(features), tiling=int("tiles" in features))
    monkeypatch.setattr(step, "TILINGS", (Tiling(None, None), Tiling(_TILE, None), Tiling(None, None)))
    monkeypatch.setattr(buckets, "STEP", 16 * SCALE)
    monkeypatch.setattr(recording.Recording, "_require_faster", lambda *_: None)
    if DEVICE.type == "cpu":
        executor = pytest.importorskip("triton.runtime.interpreter").GridExecutor
        monkeypatch.setattr(executor, "__call__", as_on_a_gpu(executor.__call__))
        monkeypatch.setattr(replay, "Pool", CpuPool)
        monkeypatch.setattr(fp8, "scaled_mm", _exact_scaled_mm)
        # These two meet no feature, and would take half of the interpreter's time.
        monkeypatch.setattr(rope, "has_kernels", lambda *_: False)
        monkeypatch.setattr(routes, "triton_unsupported_reason", lambda *_: "it was forced")


def _exact_scaled_mm(left, right, left_scales, right_scales, out, **_):
    """A CPU's own orders its sums by the number of rows, so a tile or a bucket could tip one of FP8's roundings."""
    out.copy_(left.double() @ right.double() * left_scales * right_scales)


def _steps(model, features, batches, autocast=True, before=lambda index: None):
    """Return each batch's result. Unless they accumulate, trained weights change in between, as under an optimizer."""
    results, targets = [], sum((each["labels"] != -100).sum() for each in batches)
    for index, inputs in enumerate(batches):
        before(index)
        torch.manual_seed(index)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            output = model(**inputs, **{"num_items_in_batch": targets} if "accumulate" in features else {})
        torch.rand(4, device=DEVICE)  # A recomputation must not count on the generator's state.
        output.loss.backward()
        parts = None if tiny.is_fused(output) else _token_losses(output, inputs["labels"])
        results.append(Result(output.loss.detach(), {k: v.float() for k, v in gradients(model).items()}, parts))
        if "accumulate" not in features:
            model.zero_grad()
            for name, each in model.named_parameters():
                each.data.mul_(-1 if each.requires_grad and "proj" in name and "lora_A" not in name else 1)
    return results


def _token_losses(output, labels):
    losses = F.cross_entropy(output.logits.detach().float().mT, tiny.shifted(labels), reduction="none")
    return losses * (output.loss.detach() / losses.sum())


def _run_patched(folder, features, batches, monkeypatch):
    """Return the results, each batch's slots in the row that was computed, and the report."""
    model, slots, flatten = cases.load(folder, features), [], flat.FlatBatch.__init__
    options = {"precision": "fp8-all" if "fp8" in features else "exact", "graphs": "graphs" in features}
    report = logitless.patch(model, strict=True, memory="auto" if features & BUDGETS else None, **options)

    def note_slots(self, plan, *others):
        if plan.slots.shape == slots[-1].shape:  # The probe has batches of its own.
            slots[-1] = torch.tensor(plan.slots, device=DEVICE)
        flatten(self, plan, *others)

    def before(index):
        ids = batches[index]["input_ids"]
        slots.append(torch.arange(ids.numel(), device=DEVICE).view_as(ids))
        patcher.setattr(recorded, "choose", lambda *_: Plan((R, K), tiling=int(index == 3)))

    # A CPU's fused attention rounds differently in a bucket, which FP8 would magnify. The plain one computes in fp32.
    is_plain = DEVICE.type == "cpu" and "fp8" in features
    with monkeypatch.context() as patcher, sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext():
        patcher.setattr(flat.FlatBatch, "__init__", note_slots)
        return _steps(model, features, batches, before=before), slots, report


def _run_stock(folder, features, batches, slots):
    """Return the results in fp32, in bf16 and, for a case in FP8, with rounded operands."""
    features, masks, current = features - CHECKPOINTS, {}, []

    def drop(x):
        """Draw as the kernels do. Their mask depends on a seed from torch's generator and on each token's slot."""
        dropout, at = draw(cases.RATE, DEVICE), slots[current[-1]]
        if (key := tuple(dropout.seed.tolist())) not in masks:
            masks[key] = mask_of(dropout, (int(at.max()) + 1, x.shape[-1]))[at]
        return x * masks[key] / (1 - cases.RATE)

    models = [cases.load(folder, features, "all", torch.float32), cases.load(folder, features, "experts")]
    models += [_with_fp8_operands(cases.load(folder, features, "all"))] if "fp8" in features else []
    for model in models if "dropout" in features else ():
        for layer in cases.lora_layers(model):
            layer.lora_dropout["default"].forward = drop
    return [_steps(each, features, batches, each is not models[0], current.append) for each in models]


def _with_fp8_operands(model):
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and name.removesuffix(".base_layer").endswith("_proj"):
            module.forward = functools.partial(_linear_in_fp8, module.weight)
    return model


def _in_e4m3(x):
    """Round each row with a scale of its own, and pass the gradient through."""
    wide = x.detach().float()
    scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return x + ((wide / scale).to(torch.float8_e4m3fn).float() * scale - wide).to(x.dtype)


def _linear_in_fp8(weight, x):
    y = F.linear(_in_e4m3(x), _in_e4m3(weight))
    if y.requires_grad:
        y.register_hook(_in_e4m3)
    return y


def _errors(note, *runs):
    """Yield what is compared, its error and its bound. The runs are ours, the wanted one, a yardstick and the truth."""
    for index, (got, want, stock, truth) in enumerate(zip(*runs, strict=True)):
        bound = 2 * (stock.token_losses - truth.token_losses).abs().sum().item()
        yield f"step {index}{note}: the loss", (got.loss - want.loss).abs().item(), bound
        error, name = tiny.largest_error(got.gradients, want.gradients)
        yield f"step {index}{note}: {name}", error, 2 * tiny.largest_error(stock.gradients, truth.gradients)[0]


def _evidence(features, report, batches):
    """Yield names, what the report has for them, and what it must have if every feature ran as the manual says."""
    calls, has_budget = len(batches), bool(features & BUDGETS)
    replays = 2 * ("graphs" in features)
    yield "fused calls", report.fused_calls, calls
    yield "what fell back", report.layer_fallbacks | report.unjoined_calls | report.padded_calls, {}
    yield "stock layers", report.stock_layers, {}
    yield "tokens computed", report.tokens_computed, sum(map(_distinct_tokens, batches))
    yield "replays", report.replayed_calls, replays
    eager = [FIRST_CALL] * bool(replays) + [OVER_BUDGET] * outgrows_graphs(features)
    yield "eager calls", [reason.split(" tokens on, ")[-1] for reason in report.eager_calls], eager
    yield "precisions", list(report.layer_precisions), ["fp8"] * ("fp8" in features)
    joined = {"swiglu"} | features & {"lora"} | (features & {"experts"} if "lora" in features else set())
    yield "joined layers", report.joined_calls.keys() - {"linear"}, joined
    yield "fused experts", "experts" in report.layer_calls, "experts" in features
    if features & {"nf4", "dropout", "fp8", "experts"}:
        yield "the layers' route", report.layer_route, "triton"
    # A plan takes the place of the model's own checkpointing.
    recomputed = LAYERS * calls * bool(features & CHECKPOINTS)
    if has_budget:
        memory, planned = report.memory, calls - replays
        recomputed = planned * (LAYERS - _actions(features).count(K)) + replays
        yield "planned calls", (memory.planned_calls, memory.unplanned_calls), (planned, {})
        yield "recomputed layers", memory.layers_recomputed, recomputed
        yield "offloaded layers", memory.layers_offloaded, planned * ("offload" in features)
        yield "tiled calls", memory.tiled_calls, planned * ("tiles" in features)
    yield "passes through attention", report.layer_calls["rope"], LAYERS * calls + recomputed


def _distinct_tokens(inputs):
    """Count the different prefixes of the rows."""
    rows = [ids[mask > 0].tolist() for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
