"""Models in one process whose weights are offloaded or quantised, on CPU or on a GPU."""

import accelerate
import peft
import torch
import transformers

import logitless
from tests.engines import cases
from tests.hf import tiny


def _offloaded(folder, device, patch_first):
    model = tiny.model()
    model.lm_head.requires_grad_(False)  # An offloaded weight is loaded anew for each call, and cannot be trained.
    report = logitless.patch(model) if patch_first else None
    places = {"model": "cpu", "lm_head": "disk"} if device == "cpu" else {"model": 0, "lm_head": "cpu"}
    accelerate.dispatch_model(model, places, offload_dir=folder)
    assert model.lm_head.weight.is_meta
    return model, report


def check_offloaded_head(folder, device, patch_first, route):
    stock, _ = _offloaded(folder / "stock", device, patch_first=False)
    patched, report = _offloaded(folder / "patched", device, patch_first)
    report = report or logitless.patch(patched)
    for seed in range(2):
        # Labels on the host: accelerate's hooks move them.
        tiny.assert_same_step(stock, patched, tiny.batch(seed), tolerance=1e-4)
        assert patched.lm_head.weight.is_meta
    assert (report.fused_calls, report.route) == (2, route)
    logitless.unpatch(patched)
    tiny.assert_same_step(stock, patched, fused=False, tolerance=1e-4)


def four_bit(folder, device, case, **settings):
    if not (folder / "config.json").exists():
        tiny.model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(folder)
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16, **settings
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantisation, dtype=torch.bfloat16, device_map={"": device}
    )
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    torch.manual_seed(0)
    case = cases.Case(case.name, lora={**case.lora, "init_lora_weights": False})
    return case.adapt(peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)).train()


def check_four_bit(folder, device, case, route):
    """Joined projections round at other places than stock's, so they are judged beside stock's own error."""
    stock, unjoined, joined, exact = (four_bit(folder, device, case) for _ in range(4))
    reports = logitless.patch(unjoined, layers=["rms_norm", "rope"]), logitless.patch(joined)
    batch = tiny.batch(device=device)
    for module in (each for each in exact.modules() if hasattr(each, "compute_dtype")):
        module.compute_dtype = torch.float32
    want = tiny.step(exact, batch)[1]
    with torch.autocast(device, torch.bfloat16):
        tiny.assert_same_step(stock, unjoined, batch, tolerance=3e-2)
        (theirs, their_gradients), (ours, our_gradients) = (tiny.step(each, batch) for each in (stock, joined))
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=3e-3, atol=0)
    assert tiny.largest_error(our_gradients, want)[0] < 2 * tiny.largest_error(their_gradients, want)[0]
    assert [(each.fused_calls, each.route) for each in reports] == [(1, route)] * 2
    assert bool(reports[1].joined_calls) == (device == "cuda")
