from dataclasses import replace

import pytest
import torch

import logitless
from logitless.bench.step import training
from logitless.bench.step.contenders import parse_contender
from logitless.bench.step.jobs import JOBS

CPU = torch.device("cpu")


def measure(job, contender, steps=1):
    return training.measure(JOBS[job].shrunken(), parse_contender(contender), CPU, steps, True)


def trainee(job, contender, device=CPU):
    return training.Trainee(JOBS[job].shrunken(), parse_contender(contender), device)


@pytest.mark.parametrize("job", ["qwen7b-lora-dropout", "qwen7b-lora-groups", "qwen7b-qlora-ragged", "moe-lora"])
def test_each_kind_of_job_trains_as_the_stock_model_does(job):
    if JOBS[job].nf4:
        pytest.importorskip("bitsandbytes")
    ours, stock = measure(job, "logitless"), trainee(job, "stock")
    stock.step(stock.batches(stock.job)[0])
    assert not ours.problem and ours.setting == "torch route" and "fused" in ours.report
    assert (ours.loss, ours.gradient_norm) == pytest.approx(stock.first, rel=2e-2)


def test_a_job_has_the_weights_and_adapters_that_it_names():
    pytest.importorskip("bitsandbytes")
    projection = trainee("qwen7b-qlora", "stock").model.get_base_model().model.layers[0].self_attn.q_proj
    state = projection.base_layer.weight.quant_state
    assert state.quant_type == "nf4" and state.nested and type(projection).__name__ == "Linear4bit"
    trained = [name for name, each in trainee("moe-lora", "stock").model.named_parameters() if each.requires_grad]
    assert sum("experts" in name for name in trained) == 2 * 2 * 2  # Layers, projections and factors.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flattening_changes_no_gradient_and_a_leak_between_rows_would(device):
    def gradient(contender, **changes):
        each = trainee("qwen7b-lora-padded", contender, torch.device(device))
        each.model(**each.batches(each.job)[0] | changes).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in each.trained])

    stock, tokens = gradient("stock"), JOBS["qwen7b-lora-padded"].shrunken().tokens
    one_sample = {"cu_seq_lens_q": torch.tensor([0, tokens], dtype=torch.int32, device=device), "max_length_q": tokens}
    assert (gradient("stock:flatten=True") - stock).norm() < 0.03 * stock.norm()
    assert (gradient("stock:flatten=True", **one_sample) - stock).norm() > 0.3 * stock.norm()


def test_options_reach_the_patch_and_its_token_counts_are_given_for_a_timed_step(monkeypatch):
    patch, calls = logitless.patch, []

    def counting_patch(model, *, strict, graphs):
        report = patch(model, strict=strict)

        def count(*_):
            calls.append(graphs)
            report.tokens_given, report.tokens_computed = 100 * len(calls), 40 * len(calls)

        report.tokens_given = report.tokens_computed = 0
        report.replayed_calls, report.recording_seconds = 1, 2.5
        model.register_forward_hook(count)
        return report

    monkeypatch.setattr(logitless, "patch", counting_patch)
    row = measure("tiny", "logitless:graphs=True", steps=2)
    assert (row.tokens_given, row.tokens_computed, row.recording_s) == (100, 40, 2.5)
    assert calls == [True] * (2 * training.WARM_UP_STEPS + 2 + 1)  # A CPU takes one more step for its memory.


def test_graphs_that_were_tried_and_dropped_are_timed_and_named(monkeypatch):
    def trying_patch(model, *, strict, graphs, patch=logitless.patch):
        report = patch(model, strict=strict)
        report.recording_seconds = 0.5
        return report

    monkeypatch.setattr(logitless, "patch", trying_patch)
    row = measure("tiny", "logitless:graphs=True")
    assert row.ms and not row.problem and row.setting == "not replayed"


def test_a_step_that_was_never_replayed_is_not_given_as_one_with_graphs():
    assert "nothing was replayed: the model is not on an NVIDIA GPU" in measure("tiny", "logitless:graphs=True").problem


def test_an_option_that_the_patch_lacks_is_named_before_a_model_is_built(monkeypatch):
    monkeypatch.delattr(training, "build_model")
    assert "has no option 'grahps'" in measure("tiny", "logitless:grahps=True").problem


@pytest.mark.parametrize(("step", "words"), [(0, "the first step's"), (2, "the last step's")])
def test_a_loss_that_is_not_finite_is_a_problem_and_is_not_saved(monkeypatch, step, words):
    def build_model(*arguments):
        def spoil(module, inputs, output):
            output.loss = output.loss * (float("nan") if next(steps) == step else 1)

        model, steps = build(*arguments), iter(range(100))
        model.register_forward_hook(spoil)
        return model

    build = training.build_model
    monkeypatch.setattr(training, "build_model", build_model)
    row = measure("tiny", "stock")
    assert words in row.problem and (row.loss is None) == (step == 0)


def test_a_contender_may_train_without_the_job_s_checkpointing():
    models = [trainee("qwen7b-full-ckpt", name).model for name in ("stock", "stock:checkpointing=False")]
    assert [model.is_gradient_checkpointing for model in models] == [True, False]


def test_a_slow_job_takes_one_timed_step():
    job = replace(JOBS["tiny"], slow=True)
    assert len(training.measure(job, parse_contender("stock"), CPU, 5, False).samples_ms) == 1


def test_the_compiled_peer_s_loss_is_compiled_under_lora():
    assert hasattr(trainee("tiny", "compile").model.get_base_model().loss_function, "_torchdynamo_orig_callable")
