"""Unpadding on the GPU: the flash kernel against fp64, whole steps against stock, and the reads from the device."""

import threading
import warnings

import peft
import pytest
import torch

from logitless.ops.layers.attention import AttentionOptions, flash, varlen_attention
from tests.hf import tiny
from tests.hf.backbone.batches import SHARED_COMPUTED, assert_unpadded, packed, padded, twins
from tests.ops.attention_reference import inputs, largest_error, sequences

pytestmark = pytest.mark.gpu

ROWS = {
    "ragged": ([300, 1, 129, 64], None),
    "single tokens": ([1, 1, 1], None),
    "shared": ([400, 3, 150, 1], [0, 399, 257, 130]),
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture
def flash_calls(monkeypatch):
    def counted(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():  # Not the check at the kernel's first use.
            calls.append(len(args[0]))
        return kernel(*args, **kwargs)

    calls, kernel = [], flash.flash_varlen
    monkeypatch.setattr(flash, "flash_varlen", counted)
    return calls


def has_flash(dtype):
    return dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)


def on_gpu(*args, **kwargs):
    stock, patched, report = twins(*args, **kwargs)
    return stock.cuda(), patched.cuda(), report


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("window", [None, 1, 100])
@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
def test_attention_equals_fp64(flash_calls, rows, window, dtype):
    rows = sequences(*rows, device="cuda")
    error = largest_error(rows, AttentionOptions(scale=0.1, window=window), inputs(rows, size=64, dtype=dtype))
    assert error < TOLERANCES[dtype] and len(flash_calls) == has_flash(dtype)


@pytest.mark.parametrize(
    ("sizes", "flash"),
    [
        ({"size": 192, "value_size": 128}, True),
        ({"size": 256, "key_heads": 1}, True),
        ({"size": 20}, False),
        ({"size": 512}, False),
    ],
    ids=str,
)
def test_head_sizes(flash_calls, sizes, flash):
    rows = sequences(*ROWS["shared"], device="cuda")
    assert largest_error(rows, AttentionOptions(), inputs(rows, **sizes, dtype=torch.bfloat16)) < 1e-2
    assert len(flash_calls) == (flash and has_flash(torch.bfloat16))


def test_attention_replays_in_a_graph_with_other_rows():
    rows, other = (sequences(lengths, device="cuda") for lengths in ([200, 50, 6], [17, 180, 59]))
    tensors, graph = [each.detach() for each in inputs(rows, size=64, dtype=torch.bfloat16)], torch.cuda.CUDAGraph()
    want = varlen_attention(*tensors, other, AttentionOptions())
    with torch.cuda.graph(graph):
        got = varlen_attention(*tensors, rows, AttentionOptions())
    rows.query_edges.copy_(other.query_edges)
    rows.key_edges.copy_(other.key_edges)
    graph.replay()
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_a_step_equals_stock(flash_calls, family, changes, dtype, tolerance):
    models = on_gpu(family=family, **changes)
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        assert_unpadded(*models, padded(device="cuda"), SHARED_COMPUTED, tolerance=tolerance)
        assert_unpadded(*models, packed("abcdefghijk abcx lmnop", device="cuda"), 17, tolerance=tolerance)
    assert flash_calls == [SHARED_COMPUTED, SHARED_COMPUTED, 17, 17] * has_flash(dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_on_the_backward_thread_repeats_the_plan_and_the_dropout(reentrant):
    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"))

    _, model, report = on_gpu(adapt, attention_dropout=0.3)
    with torch.autocast("cuda", torch.float16):
        output, want = tiny.step(model, padded(device="cuda"))
        assert model(**padded(device="cuda")).loss != output.loss
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        got = tiny.step(model, padded(device="cuda"))[1]
    assert tiny.largest_error(got, want)[0] < 5e-3 and report.unpadded_calls == 3


def test_an_unpadded_step_waits_for_the_device_once():
    _, model, report = on_gpu()
    batch = {**padded(device="cuda"), "num_items_in_batch": torch.tensor(17, device="cuda")}
    for mode in ("default", "default", "warn"):  # What the first call imports may bring on a second probe.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with warnings.catch_warnings(record=True) as caught, torch.autocast("cuda", torch.bfloat16):
                warnings.simplefilter("always")
                model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == 1 and "batch.py" in waits[0] and report.unpadded_calls == 3, waits
