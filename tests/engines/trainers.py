"""transformers' Trainer over each engine, with gradient accumulation and an evaluation."""

import os
from dataclasses import dataclass

import accelerate
import torch
import transformers
from torch.distributed.tensor import DTensor

from tests.engines import loops, zero
from tests.hf import tiny

ACCUMULATION = 2


def let_accelerate_shard_on_cpu():
    """Without a GPU accelerate quietly ignores a request for FSDP or DeepSpeed. Tell it that the ranks have GPUs."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


class WithoutEmptyGroups(transformers.Trainer):
    """DeepSpeed drops an empty parameter group, which trips the scheduler that transformers 4 has made by then."""

    def create_optimizer(self, *args, **kwargs):
        optimizer = super().create_optimizer(*args, **kwargs)
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return optimizer


class BeforeTraining(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_train_begin(self, *args, **kwargs):
        self.action()


@dataclass(frozen=True)
class Trainer(loops.Loop):
    engine: str = "ddp"
    """One of "ddp", "fsdp1", "fsdp2", "zero2" and "zero3"."""
    prefetch: bool = False
    launched: bool = False
    """The flags of `accelerate launch` choose the engine, not Trainer's arguments."""

    def engine_arguments(self):
        if self.engine == "ddp":
            return {"use_cpu": self.device == "cpu", "ddp_backend": "gloo"}
        if self.device == "cpu":
            let_accelerate_shard_on_cpu()
        if self.engine.startswith("zero"):
            zero.load_deepspeed()
        if self.launched:
            return {}
        if self.engine.startswith("fsdp"):
            version = int(self.engine[-1])
            # transformers 4 takes the version from the environment.
            os.environ["FSDP_VERSION"] = str(version)
            settings = {"version": version, "sync_module_states": False}
            return {"fsdp": "full_shard auto_wrap", "fsdp_config": settings, "ddp_backend": "gloo"}
        return {"deepspeed": self.deepspeed_settings(), "ddp_backend": "gloo"}

    def deepspeed_settings(self):
        left_to_trainer = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        settings = zero.zero_settings(int(self.engine[-1]), prefetch=self.prefetch)
        return {**settings, **left_to_trainer, "bf16": {"enabled": "auto"}, "gradient_clipping": 0.0}

    def build(self, case):
        # Made first, because under ZeRO-3 the arguments are what has the model built under zero.Init.
        arguments = transformers.TrainingArguments(
            "out",
            max_steps=loops.STEPS,
            per_device_train_batch_size=tiny.BATCH,
            per_device_eval_batch_size=tiny.BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            optim="sgd",
            learning_rate=self.learning_rate,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            bf16=self.precision == "bf16",
            label_smoothing_factor=case.smoothing,
            eval_strategy="steps" if case.evaluate else "no",
            eval_on_start=case.evaluate,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **self.engine_arguments(),
        )
        model = super().build(case)
        assert (model.lm_head.weight.numel() == 0) == (self.engine == "zero3")
        model.training_arguments = arguments
        return model

    def fill(self, model):
        (zero.fill_partitioned if self.engine == "zero3" else tiny.fill)(model)

    def assert_engaged(self, model):
        if self.engine == "ddp":
            assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
            assert model.process_group.size() == self.ranks
        elif self.engine == "fsdp1":
            loops.assert_fsdp1(model, self.ranks)
        elif self.engine == "fsdp2":
            assert all(
                isinstance(each, DTensor) and each.device_mesh.size() == self.ranks for each in model.parameters()
            )
        else:
            zero.assert_zero(model, int(self.engine[-1]), self.ranks)

    def weights(self, model):
        if self.engine == "fsdp1":
            return loops.fsdp1_weights(model)
        if self.engine == "fsdp2":
            return loops.FSDP2("").weights(model)
        return super().weights(model) if self.engine == "ddp" else zero.master_weights(model)

    def train(self, model, case, on_wrapped):
        batches = [case.batch(index) for index in range(loops.STEPS * ACCUMULATION * self.ranks)]
        rows = [{name: each[row] for name, each in batch.items()} for batch in batches for row in range(tiny.BATCH)]
        before = {}

        def begin():
            on_wrapped(trainer.model_wrapped)
            self.assert_engaged(trainer.model_wrapped)
            before.update(self.weights(trainer.model_wrapped))

        trainer = WithoutEmptyGroups(
            model,
            vars(loops.language_model(model)).pop("training_arguments"),
            train_dataset=rows,
            eval_dataset=rows[: tiny.BATCH * self.ranks],
            callbacks=[BeforeTraining(begin)],
        )
        trainer.train()
        update = {name: after - before[name] for name, after in self.weights(trainer.model_wrapped).items()}
        trainer.evaluate()
        losses = [entry[name] for entry in trainer.state.log_history for name in ("loss", "eval_loss") if name in entry]
        evaluations = 1 + (loops.STEPS + 1) * case.evaluate
        return {"losses": losses, "update": update, "calls": loops.STEPS * ACCUMULATION + evaluations}
