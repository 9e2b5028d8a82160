"""A patched model under transformers' Trainer, in one process."""

import types

import numpy as np
import peft
import pytest
import torch
import transformers

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny
from tests.hf.models import ROWS


@pytest.fixture
def make(tmp_path):
    def make_trainer(model, cls=transformers.Trainer, arguments=None, **others):
        settings = {
            "max_steps": 2,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.5,
            "max_grad_norm": 0.0,
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(str(tmp_path), **{**settings, **(arguments or {})})
        return cls(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, **others)

    return make_trainer


def assert_same_training(stock, patched):
    updates, losses = [], []
    for trainer in (stock, patched):
        before = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
        losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
        updates.append({name: each.detach() - before[name] for name, each in trainer.model.named_parameters()})
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert tiny.largest_error(updates[1], updates[0])[0] < 1e-4


def test_training_and_loss_only_evaluation_are_fused(make):
    stock, patched, report = tiny.twins()
    assert_same_training(make(stock), make(patched))
    assert report.fused_calls == 4 + 2


def test_lora_patched_after_the_trainer_was_made(make):
    adapter = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"]}
    stock, patched = (make(tiny.fill(peft.get_peft_model(tiny.model(), peft.LoraConfig(**adapter)))) for _ in range(2))
    report = logitless.patch(patched.model)
    assert_same_training(stock, patched)
    assert report.fused_calls == 4 + 2


class PicksItsInputs(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(input_ids=inputs["input_ids"], labels=inputs["labels"])
        return (output.loss, output) if return_outputs else output.loss


@pytest.mark.parametrize("cls", [transformers.Trainer, PicksItsInputs])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_compute_metrics_and_predict_get_real_logits(make, cls, smoothing):
    *models, report = tiny.twins()
    trainers = [
        make(
            model,
            cls,
            {"label_smoothing_factor": smoothing},
            compute_metrics=lambda seen: {"top": float(seen.predictions.max())},
        )
        for model in models
    ]
    want, got = (trainer.evaluate() for trainer in trainers)
    assert (got["eval_top"], got["eval_loss"]) == pytest.approx((want["eval_top"], want["eval_loss"]))
    np.testing.assert_array_equal(*(trainer.predict(ROWS).predictions for trainer in trainers))
    assert (report.fused_calls, report.fallbacks) == (0, {})
    assert tiny.is_fused(models[1](**tiny.batch()))


SMOOTHED = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    # Trainer's smoothed loss leaves the routers' loss out, so the fused one must too.
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4},
}


@pytest.mark.parametrize("family", SMOOTHED)
def test_label_smoothing_stays_fused(make, family):
    *models, report = tiny.twins(family, **SMOOTHED[family])
    trainers = [make(model, arguments={"label_smoothing_factor": 0.2}) for model in models]
    assert_same_training(*trainers)
    assert report.fused_calls == 4 + 2 and trainers[1].label_smoother.epsilon == 0.2


def test_label_smoothing_survives_a_head_that_declines(make):
    class Subclass(torch.nn.Parameter):
        pass

    *models, report = tiny.twins()
    models[1].lm_head.weight = Subclass(models[1].lm_head.weight.data)
    with pytest.warns(FallbackWarning, match="Subclass"):
        assert_same_training(*(make(model, arguments={"label_smoothing_factor": 0.2}) for model in models))
    assert report.fused_calls == 0


def test_label_smoothing_shifts_for_a_class_that_trainer_does_not_know(make):
    class Renamed(transformers.LlamaForCausalLM):
        pass

    patched = tiny.fill(Renamed(tiny.config()))
    report = logitless.patch(patched)
    with pytest.warns(UserWarning, match="would not shift the labels of a Renamed"):
        assert_same_training(
            *(make(each, arguments={"label_smoothing_factor": 0.2}) for each in (tiny.model(), patched))
        )
    assert report.fused_calls == 4 + 2 and "would not shift" in str(report)


def test_a_compute_loss_func_gets_logits_and_is_reported(make):
    def loss(output, labels, num_items_in_batch):
        return output.logits.square().mean()

    *models, report = tiny.twins()
    with pytest.warns(FallbackWarning, match="compute_loss_func"):
        assert_same_training(*(make(model, compute_loss_func=loss) for model in models))
    assert list(report.fallbacks.values()) == [4 + 2]


def test_an_unpatched_model_is_called_as_stock_trainer_calls_it(make):
    tiny.twins()
    model, seen = tiny.model(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(set(kwargs)), with_kwargs=True)
    make(model, arguments={"label_smoothing_factor": 0.2}).train()
    assert seen == [{"input_ids", "num_items_in_batch"}] * 4


def test_label_smoothing_is_not_lost_when_other_code_takes_over_the_forward(make):
    _, patched, _ = tiny.twins()
    trainer = make(patched, arguments={"label_smoothing_factor": 0.2})
    patched.forward = types.MethodType(type(patched).forward, patched)
    with pytest.raises(RuntimeError, match="were not smoothed"):
        trainer.train()


def test_label_smoothing_of_a_compiled_model(make):
    *models, report = tiny.twins(num_hidden_layers=1)
    torch.compiler.reset()
    models[1].compile(backend="aot_eager")
    assert_same_training(*(make(model, arguments={"label_smoothing_factor": 0.2}) for model in models))
    assert report.fused_calls == 4 + 2


def test_a_forward_that_other_code_took_over_is_reported(make):
    stock, patched, report = tiny.twins()
    patched.forward = types.MethodType(type(patched).forward, patched)
    with pytest.warns(FallbackWarning, match="a training step went around the patch") as caught:
        assert_same_training(make(stock), make(patched))
    assert [each.category for each in caught].count(FallbackWarning) == 1
    assert (report.fused_calls, list(report.fallbacks.values())) == (0, [4])


class KeepsTheLabels(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(input_ids=inputs["input_ids"]).logits.square().mean()


class AsksForLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, skip_logits=False)
        return output.loss + output.logits.square().mean()


def test_a_trainer_that_gives_the_model_no_labels_is_refused_when_strict(make):
    model = tiny.model()
    logitless.patch(model, strict=True)
    with pytest.raises(logitless.UnsupportedModelError, match=r"gave the model no labels.*token_scores"):
        make(model, KeepsTheLabels).train()


def test_a_trainer_that_asks_for_logits_is_no_fallback(make):
    model = tiny.model()
    report = logitless.patch(model, strict=True)
    assert make(model, AsksForLogits).train().global_step == 2
    assert (report.fused_calls, report.fallbacks) == (0, {})
