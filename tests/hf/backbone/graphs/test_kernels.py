"""Graphs that hold the kernels for 4-bit weights and for LoRA's dropout."""

import peft
import pytest
import torch
import transformers

import logitless
from logitless.hf import probing
from logitless.hf.backbone.graphs import replay
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import DEVICE, checkpointed, gradients, lora, rows

pytest.importorskip("bitsandbytes")


def qlora(folder, **options):
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantisation, dtype=torch.float32, device_map={"": DEVICE}
    )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return tiny.fill(lora(model, lora_dropout=0.5, target_modules=["v_proj", "up_proj"], **options)).train()


@pytest.fixture
def no_probe_in_a_capture(monkeypatch):
    """A probe waits for the device. The parameters' aliases must not set one off."""
    capture = replay.Pool.capture

    def guarded(pool, work):
        with monkeypatch.context() as patcher:
            patcher.setattr(probing, "in_new_thread", lambda work: pytest.fail("a layer was probed in a capture"))
            return capture(pool, work)

    monkeypatch.setattr(replay.Pool, "capture", guarded)


@pytest.mark.usefixtures("kernels", "no_probe_in_a_capture")
@pytest.mark.parametrize("recomputes", [False, True], ids=["fp32 with biases", "checkpointed fp16"])
def test_replays_have_the_eager_step_s_masks_and_gradients(tmp_path, recomputes):
    """The kernels' masks depend on the seed and a token's slot alone, so a bucket's filler does not change them."""

    def step(model, seed, *lengths):
        model.zero_grad()
        torch.manual_seed(seed)
        with torch.autocast(DEVICE, torch.float16, enabled=recomputes):
            loss = model(**rows(*lengths)).loss
        torch.rand(4, device=DEVICE)
        loss.backward()
        return gradients(model) | {"loss": loss.detach(), "next": torch.rand(4, device=DEVICE)}

    tiny.model("qwen2", num_hidden_layers=1).save_pretrained(tmp_path)
    eager, graphed = (qlora(tmp_path, bias="none" if recomputes else "all") for _ in range(2))
    graphed = checkpointed(graphed) if recomputes else graphed
    logitless.patch(eager, layers=["lora", "swiglu"])
    report = logitless.patch(graphed, layers=["lora", "swiglu"], graphs=True)
    step(graphed, 0, 5, 3)
    for seed, lengths in enumerate([(9, 4), (3, 11)]):
        error, name = tiny.largest_error(step(graphed, seed, *lengths), step(eager, seed, *lengths))
        assert error < (1e-2 if recomputes else 2e-5), f"{name} is off by {error:.1e}"
    assert report.replayed_calls == 2 and report.recorded_sizes == [16], report.eager_calls
    assert report.joined_calls.keys() == {"lora", "swiglu"} and not report.unjoined_calls
