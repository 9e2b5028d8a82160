"""What only a GPU can show of memory plans: the side stream, and the allocator under a cap."""

import contextlib
import gc
import random

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import logitless
from logitless.hf.backbone.memory import card, memory, step
from logitless.hf.backbone.memory.budget import GIB
from logitless.hf.backbone.memory.planner import Action, Plan
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import lora
from tests.hf.backbone.memory.steps import AttentionCalls

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 32000}
DELAY = 20_000_000  # Cycles: about ten milliseconds.


def model_of(layers, **options):
    torch.manual_seed(0)
    with torch.device("cuda"):
        base = transformers.AutoModelForCausalLM.from_config(
            tiny.config(num_hidden_layers=layers, **SIZES, **options), dtype=torch.bfloat16
        )
        return lora(base, init_lora_weights=False).train()


def backward(model, *shape, seed=0):
    ids = torch.randint(3, 32000, shape, generator=torch.Generator().manual_seed(seed)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()


def force(monkeypatch, action, layers, tiling=0):
    monkeypatch.setattr(memory.Memory, "surely_fits", lambda *_: False)
    monkeypatch.setattr(step, "choose", lambda *_: Plan((action,) * layers, tiling))


@pytest.mark.parametrize("slow", ["copies", "compute", "own stream"])
def test_offloading_is_exact_to_the_bit_whichever_stream_lags(monkeypatch, slow):
    copy_aside, found = card.Card.copy_aside, []

    def delayed(self, pairs):
        self._stream = self._stream or torch.cuda.Stream()
        with contextlib.nullcontext() if slow == "compute" else torch.cuda.stream(self._stream):
            torch.cuda._sleep(DELAY)
        return copy_aside(self, pairs)

    monkeypatch.setattr(card.Card, "copy_aside", delayed)
    for action in (Action.RECOMPUTE, Action.OFFLOAD):
        force(monkeypatch, action, 4)
        model = model_of(4, attn_implementation="eager")
        report = logitless.patch(model, memory="auto")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if slow == "own stream" else None):
            for seed in range(3):
                backward(model, 40, 256 + 8 * seed, seed=seed)
        torch.cuda.synchronize()
        found.append([each.grad for each in model.parameters() if each.requires_grad])
    assert report.memory.layers_offloaded == 12
    assert all(map(torch.equal, *found))


def test_tiles_give_the_gradients_of_the_whole_mlp_with_its_dropout_masks(monkeypatch):
    found = []
    for action, tiling in ((Action.KEEP, 0), (Action.OFFLOAD, 2)):
        force(monkeypatch, action, 2, tiling)
        model = model_of(2)
        for each in model.modules():
            if hasattr(each, "lora_dropout"):
                each.lora_dropout["default"] = torch.nn.Dropout(0.3)
        report = logitless.patch(model, memory="auto")
        torch.manual_seed(1)
        backward(model, 5, 1001)
        found.append({name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    assert report.memory.tiled_calls == 1 and not report.unjoined_calls
    assert tiny.largest_error(*found)[0] < 0.05


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "unpadded"])
def test_each_attention_kernel_s_output_can_be_kept(monkeypatch, backend):
    found, ids = [], torch.randint(3, 32000, (2, 512), device="cuda")
    mask = (
        {"attention_mask": (torch.arange(512) < torch.tensor([[512], [300]])).cuda()} if backend == "unpadded" else {}
    )
    for action in (Action.KEEP, Action.KEEP_ATTENTION):
        force(monkeypatch, action, 2)
        model = model_of(2, num_key_value_heads=8)
        logitless.patch(model, memory="auto")
        inputs = {"input_ids": ids, "labels": ids.where(torch.arange(512).cuda() < 300, -100), **mask}
        with (
            sdpa_kernel(getattr(SDPBackend, backend, SDPBackend.FLASH_ATTENTION)),
            torch.autocast("cuda", torch.bfloat16),
        ):
            tiny.step(model, inputs)
            with AttentionCalls() as calls:
                found.append(tiny.step(model, inputs)[1])
        assert len(calls.outputs) == 2
    assert tiny.largest_error(*found)[0] < 0.02


@contextlib.contextmanager
def capped(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("graphs", [False, True])
def test_100_steps_of_random_lengths_stay_under_a_cap(graphs):
    model, rng = model_of(12), random.Random(0)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-6, fused=True)
    report = logitless.patch(model, memory="auto", graphs=graphs)
    # cuDNN's attention would take a moment to plan each new shape.
    with capped(torch.cuda.memory_allocated() + 2 * GIB), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for seed in range(100):
            backward(model, rng.randint(1, 12), int(2 ** rng.uniform(5, 12)), seed=seed)
            optimizer.step()
            optimizer.zero_grad()
    found = report.memory
    assert found.planned_calls + report.replayed_calls == 100 and bool(report.replayed_calls) == graphs
    assert 0 < found.layers_offloaded < found.layers_recomputed < found.layers_run and found.tiled_calls
