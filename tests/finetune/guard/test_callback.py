import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from logitless.finetune import Guard, GuardError
from logitless.finetune.guard.history import History, Limits
from tests.finetune.tiny import tiny_llama

ROWS = [{"input_ids": [5, 10 + n, 7, 8], "labels": [5, 10 + n, 7, 8]} for n in range(32)]
WEIGHT = "model.layers.1.mlp.up_proj.weight"
ZERO_ROW = ", whose embedding is near zero"


class Watch(TrainerCallback):
    """Keeps the weights as each step found them."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weights = {name: each.detach().clone() for name, each in model.named_parameters()}


def trainer_for(tmp_path, guard=True, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_llama(rms_norm_eps=1e-20))
    values = {"max_steps": 10, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    args = TrainingArguments(tmp_path, use_cpu=True, report_to="none", disable_tqdm=True, **values | settings)
    return Trainer(model, args, train_dataset=ROWS, callbacks=[Watch(), Guard()] if guard else [])


def scale_gradient(trainer, factor, steps):
    weight = trainer.model.get_parameter(WEIGHT)
    weight.register_hook(lambda gradient: gradient * factor if trainer.state.global_step + 1 in steps else gradient)


def stopped(trainer):
    with pytest.raises(GuardError) as caught:
        trainer.train()
    before = trainer.pop_callback(Watch).weights
    assert all(each.equal(before[name]) for name, each in trainer.model.named_parameters())
    return caught.value


def test_a_healthy_run_with_a_spike_is_left_exactly_as_it_is(tmp_path):
    trainers = []
    for guard in (True, False):
        trainers.append(trainer_for(tmp_path, guard))
        scale_gradient(trainers[-1], 1e6, {5})
        trainers[-1].train()
    assert all(one.equal(other) for one, other in zip(*(each.model.parameters() for each in trainers), strict=True))
    assert not trainers[0].model._forward_hooks


@pytest.mark.parametrize("max_grad_norm", [1.0, 0.0])
def test_a_nan_gradient_is_traced_to_its_parameter(tmp_path, max_grad_norm):
    trainer = trainer_for(tmp_path, max_grad_norm=max_grad_norm, save_steps=2, save_total_limit=1)
    scale_gradient(trainer, torch.nan, {4})
    error = stopped(trainer)
    assert (error.step, error.parameters) == (4, [WEIGHT]) and "the gradient is not finite" in str(error)
    assert f"checkpoint is {tmp_path / 'checkpoint-2'}" in str(error) and (tmp_path / "checkpoint-2").is_dir()


def test_a_nan_loss_is_traced_to_its_sample(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.model.get_input_embeddings().weight.data[10 + 13] = 3e38
    trainer.model.model.layers[0].input_layernorm.register_forward_hook(
        lambda _, inputs, output: output + inputs[0] * 10
    )
    error = stopped(trainer)
    assert "the loss is not finite" in str(error) and [name.split(":")[0] for name in error.samples] == [
        "sample 13 of the training set"
    ]


def test_a_zero_row_is_traced_to_its_sample_and_token(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.add_callback(Guard(patience=1))
    trainer.model.get_input_embeddings().weight.data[10 + 21] *= 1e-8
    error = stopped(trainer)
    assert error.samples == ["sample 21 of the training set: worst at position 1, the token [31]" + ZERO_ROW]
    assert error.parameters == ["model.embed_tokens.weight"]


def test_a_zero_row_is_found_in_a_frozen_embedding(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=1, per_device_train_batch_size=16)
    weight = trainer.model.get_input_embeddings().weight.requires_grad_(False)
    weight[10 + 21] = weight[8] = 0  # The second ends every sample, as padding would.
    scale_gradient(trainer, torch.nan, {1})
    assert stopped(trainer).samples == ["sample 21 of the training set: worst at position 1, the token [31]" + ZERO_ROW]


def test_a_sustained_explosion_stops_and_the_good_checkpoint_stays(tmp_path):
    trainer = trainer_for(tmp_path, save_steps=1, save_total_limit=1)
    scale_gradient(trainer, 1e4, range(6, 11))
    error = stopped(trainer)
    assert (error.step, error.parameters) == (8, [WEIGHT]) and "exploded" in str(error)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-5"]


def test_a_checkpoint_held_back_by_a_spike_is_made_up(tmp_path):
    trainer = trainer_for(tmp_path, save_steps=5, max_steps=7)
    scale_gradient(trainer, 1e6, {5})
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-6", "checkpoint-7"]


@pytest.mark.skipif(
    not hasattr(Trainer, "_mixed_mesh_grad_norm"), reason="this Trainer always clips through accelerate"
)
def test_an_explosion_is_seen_where_trainer_clips_by_itself(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer._has_mixed_mesh_grads = lambda model: True
    scale_gradient(trainer, 1e8, range(11))
    error = stopped(trainer)
    assert (error.step, error.parameters) == (3, [WEIGHT])


def with_loss_scaling(trainer, scale):
    """accelerate scales the loss only on a GPU. This is the scaler that it would use."""
    accelerator = trainer.accelerator
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=scale), True
    accelerator.state._mixed_precision = "fp16"
    return accelerator.scaler


def test_fp16s_skipped_steps_are_left_alone(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=12)
    scaler = with_loss_scaling(trainer, 2.0**22)
    trainer.train()
    norms = torch.tensor([entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry])
    assert trainer.state.global_step == 12 and scaler.get_scale() < 2**20
    assert not norms[0].isfinite() and norms[-3:].isfinite().all()


def test_fp16_that_overflows_at_any_scale_is_stopped(tmp_path):
    trainer = trainer_for(tmp_path)
    with_loss_scaling(trainer, 8.0)
    scale_gradient(trainer, torch.inf, range(11))
    error = stopped(trainer)
    assert (error.step, error.parameters) == (4, [WEIGHT]) and "after 3 skipped steps" in str(error)


@pytest.mark.parametrize(
    ("norms", "step"),
    [
        ([1e5] * 5, 3),
        ([1, 1, 1, 500, 1, 500, 1, 1, 500], 9),
        ([1, 1, 1, *([500] + [1] * 5) * 4], None),
        ([1e-4] * 9 + [0.5] * 9, None),
        ([900, 400, 90, 10, 2, 1], None),
    ],
)
def test_what_counts_as_an_explosion(norms, step):
    history = History(Limits())
    assert next((n for n, norm in enumerate(norms, 1) if history.add(n, norm) or history.explosion()), None) == step
