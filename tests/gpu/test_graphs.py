"""What only real graphs show: 16-bit kernels, other threads, workspaces, and a whole Trainer run.

With a GPU, `tests/hf/backbone/graphs` runs on real graphs too.
"""

import asyncio
import functools
import gc
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import logitless
from logitless.bench.step.contenders import parse_contender
from logitless.bench.step.jobs import JOBS
from logitless.bench.step.models import build_model
from logitless.hf.backbone.graphs import buckets
from logitless.hf.backbone.graphs.pool import Pool
from logitless.hf.state import state_of
from tests.hf import tiny
from tests.hf.backbone.batches import padded
from tests.hf.backbone.graphs.steps import checkpointed, gradients, lora, rows

pytestmark = pytest.mark.gpu

SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
# Between two runs in bf16 that round differently.
TOLERANCE = 0.05


def model_in(dtype, change=lambda model: model):
    torch.manual_seed(0)
    model = change(transformers.AutoModelForCausalLM.from_config(tiny.config(**SIZES), dtype=dtype))
    return with_trained_adapters(model.cuda().train())


def with_trained_adapters(model):
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(each, std=0.02)
    return model


def pair(make):
    """A model that is patched without graphs, one with them that has had its first call, and that one's report."""
    eager, graphed = make(), make()
    logitless.patch(eager)
    report = logitless.patch(graphed, graphs=True)
    step(graphed, rows(5, 3))
    return eager, graphed, report


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cuda", torch.float16 if model.dtype == torch.float16 else torch.bfloat16):
        loss = model(**inputs).loss
    (64 * loss).backward()
    return gradients(model) | {"loss": loss.detach()}


def assert_replays(eager, graphed, report, inputs):
    before = report.replayed_calls
    error, name = tiny.largest_error(step(graphed, inputs), step(eager, inputs))
    assert report.replayed_calls == before + 1, report.eager_calls
    assert error < TOLERANCE, f"{name} is off by {error:.1e}"


def qlora():
    pytest.importorskip("bitsandbytes")
    job = JOBS["qwen7b-qlora-short"].shrunken()
    return with_trained_adapters(build_model(job, parse_contender("logitless"), torch.device("cuda", 0)))


MODELS = {
    "bf16": functools.partial(model_in, torch.bfloat16),
    "fp32 under autocast": functools.partial(model_in, torch.float32),
    "fp16 lora": functools.partial(model_in, torch.float16, lambda model: lora(checkpointed(model))),
    "qlora": qlora,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_replays_equal_eager_steps(make, monkeypatch):
    monkeypatch.setattr(buckets, "LEAST_RECTANGLE", 512)
    models = pair(make)
    for seed, lengths in enumerate([(100, 20), (3, 60, 50), (128,), (300, 70), (256, 256), (9, 4)]):
        assert_replays(*models, rows(*lengths, seed=seed))
    assert_replays(*models, padded(device="cuda"))
    assert models[2].recorded_sizes == [128, 128, 384, 512]


def test_dropout_in_16_bits_agrees_under_recomputation():
    def make(change):
        model = model_in(torch.bfloat16, lambda model: lora(change(model), lora_dropout=0.5))
        for layer in model.get_decoder().layers:
            layer.self_attn.attention_dropout = 0.3
        report = logitless.patch(model, graphs=True)
        found = [step(model, rows(100, 20)) for _ in range(3)][-1]
        assert report.replayed_calls == 2, report.eager_calls
        return found

    assert tiny.largest_error(make(checkpointed), make(lambda model: model))[0] < TOLERANCE


def test_graphs_outlast_large_eager_calls_dropped_graphs_and_an_emptied_cache():
    eager, graphed, report = models = pair(qlora)
    assert_replays(*models, rows(100, 20))
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        for _ in range(2):
            graphed(**rows(200, 20))
    step(graphed, rows(2048, 2048) | {"use_cache": True})
    graphs = state_of(graphed.get_base_model()).graphs
    assert len(graphs.recordings) == 2, report.eager_calls
    graphs.recordings.popitem()
    assert_replays(*pair(MODELS["bf16"]), rows(100, 20))  # Another model's pool comes and goes.
    gc.collect()
    torch.cuda.empty_cache()
    # Whatever was freed is taken again, so a graph that still wrote there would show.
    others = [torch.full((2**power,), torch.nan, device="cuda") for power in range(7, 25) for _ in range(4)]
    assert_replays(eager, graphed, report, rows(90, 30, seed=1))
    assert all(each.isnan().all() for each in others)


def test_a_buffer_keeps_no_larger_block_of_the_cache_alive():
    pool = Pool(torch.device("cuda", 0))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    pool.buffer("gradients", (2**27,), torch.uint8)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2**28


def samples():
    """Pieces of Python's own source, as bytes."""
    text, rng = b"".join(map(Path.read_bytes, sorted(Path(asyncio.__file__).parent.glob("*.py")))), random.Random(0)
    starts = [rng.randrange(len(text) - 300) for _ in range(840)]
    return [list(text[start : start + rng.randint(20, 300)]) for start in starts]


def collate(batch):
    width = max(map(len, batch))
    labels = torch.stack([F.pad(torch.tensor(each), (0, width - len(each)), value=-100) for each in batch])
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


@pytest.mark.parametrize("change", [lambda model: model, lambda model: lora(checkpointed(model))], ids=["full", "lora"])
def test_200_steps_of_a_trainer_track_the_eager_run(change, tmp_path):
    """The loader's workers and its thread that pins memory run during the recordings."""

    def train(graphs):
        model, data = model_in(torch.float32, change), samples()
        report = logitless.patch(model, graphs=graphs)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=200,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=3e-4,
            bf16=True,
            logging_steps=10,
            eval_strategy="steps",
            eval_steps=50,
            save_strategy="no",
            dataloader_num_workers=1,
            dataloader_pin_memory=True,
            remove_unused_columns=False,
            label_names=["labels"],
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, collate, data[:800], data[800:])
        trainer.train()
        logs = trainer.state.log_history
        return report, torch.tensor([each[key] for key in ("loss", "eval_loss") for each in logs if key in each])

    (_, want), (report, got) = train(False), train(True)
    print(report, f"\nloss {want[0]:.3f} to {want[19]:.3f}; largest difference {(got - want).abs().max():.4f}")
    assert len(want) == 24 and want[19] < want[0] - 0.3
    torch.testing.assert_close(got, want, rtol=0, atol=0.02)
    assert report.fused_calls == 480 and report.replayed_calls > 0.9 * 480
