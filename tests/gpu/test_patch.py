"""A patched model on the GPU: the Triton routes, and a step that never waits for the device."""

import warnings

import pytest
import torch

from logitless.ops.head.routes import choose_route
from tests.hf import tiny

pytestmark = pytest.mark.gpu

FAMILIES = {"llama": {}, "gemma2": {"final_logit_softcapping": 2.0}}


def twins(family):
    stock, patched, report = tiny.twins(family, **FAMILIES[family])
    return stock.cuda(), patched.cuda(), report


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_equals_stock(family, dtype, tolerance):
    stock, patched, report = twins(family)
    for seed in range(2):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            tiny.assert_same_step(stock, patched, tiny.batch(seed, device="cuda"), tolerance=tolerance)
    assert report.fused_calls == 2
    assert report.route == choose_route("cuda", dtype, 32).name != "torch"


def synchronising_calls(model, inputs):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught, torch.autocast("cuda", torch.bfloat16):
            warnings.simplefilter("always")
            model(**inputs).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_patch_waits_only_to_read_the_batch(family):
    stock, patched, report = twins(family)
    inputs = {**tiny.batch(device="cuda"), "num_items_in_batch": torch.tensor(17, device="cuda")}
    for model in (stock, patched):
        synchronising_calls(model, inputs)  # The first call compiles, and waits for its check.
    read, *others = synchronising_calls(patched, inputs)
    assert "backbone/batch.py" in read and others == synchronising_calls(stock, inputs)
    assert report.fused_calls == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_passes_the_head_both_ways_while_the_device_is_still_in_the_backbone(family):
    """Waiting on an event escapes torch's debug mode. It would show here, as a backbone that had finished."""
    _, patched, report = twins(family)
    patched.bfloat16()
    inputs, backbone_done, finished = tiny.batch(device="cuda"), torch.cuda.Event(), []
    for _ in range(3):
        patched(**inputs).loss.backward()

    def hold_the_device(module, args, hidden):
        torch.cuda._sleep(4 * 10**9)
        backbone_done.record()
        hidden.register_hook(lambda _: finished.append(backbone_done.query()))

    patched.model.norm.register_forward_hook(hold_the_device)
    loss = patched(**inputs).loss
    finished.append(backbone_done.query())
    loss.backward()
    assert finished == [False, False] and report.fused_calls == 4


def test_a_changed_tail_stops_the_backward_pass_and_spares_the_device():
    stock, patched, _ = twins("gemma2")
    inputs = tiny.batch(device="cuda")
    tiny.step(patched, inputs)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(torch, "tanh", lambda values, tanh=torch.tanh: tanh(values) * (1.5 if values.is_cuda else 1))
        loss = patched(**inputs).loss
    with pytest.raises(RuntimeError, match="did not foresee"):
        loss.backward()
    tiny.assert_same_step(stock, patched, inputs, tolerance=1e-4)


def test_a_label_out_of_range_spares_the_device():
    stock, patched, _ = twins("llama")
    inputs = tiny.batch(device="cuda")
    with pytest.raises(ValueError, match=f"label {tiny.VOCAB} "):
        patched(**{**inputs, "labels": torch.full_like(inputs["labels"], tiny.VOCAB)})
    tiny.assert_same_step(stock, patched, inputs, tolerance=1e-4)


def test_compiled_by_inductor():
    stock, patched, report = tiny.twins("gemma2", num_hidden_layers=1, **FAMILIES["gemma2"])
    patched.cuda().compile(fullgraph=True)
    for seed in range(2):
        tiny.assert_same_step(stock.cuda(), patched, tiny.batch(seed, device="cuda"), tolerance=1e-4)
    assert report.fused_calls == 2
