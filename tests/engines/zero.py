"""Training loops on a raw DeepSpeed engine."""

import importlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.engines.loops import Loop, language_model, snapshot
from tests.hf import tiny


def load_deepspeed():
    import deepspeed

    # Otherwise the first collective on CPU spends minutes compiling a shared-memory op.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed allows fp16 only on a CPU with instructions for it, though torch runs it on any.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def zero_settings(stage, *, offload=False, prefetch=False):
    settings = {"stage": stage, "reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
    if stage == 3:
        # By default weights this small stay gathered, and a read from outside the head would go unpunished.
        settings |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 200_000}
        if not prefetch:
            settings |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    if offload:
        settings["offload_optimizer"] = {"device": "cpu"}
        if stage == 3:
            settings["offload_param"] = {"device": "cpu", "buffer_size": 200_000}
    return {"zero_optimization": settings, "zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


def fill_partitioned(model):
    gathered = load_deepspeed().zero.GatheredParameters
    tiny.fill(model, lambda parameter: gathered([parameter], modifier_rank=0, enabled=hasattr(parameter, "ds_id")))


def master_weights(model):
    """The optimiser's fp32 weights, in which a small update is not rounded away."""
    whole = load_deepspeed().utils.safe_get_full_fp32_param
    return {name: snapshot(whole(each)) for name, each in model.named_parameters() if each.requires_grad}


def assert_zero(engine, stage, ranks, *, offload=False):
    assert (engine.zero_optimization_stage(), engine.world_size) == (stage, ranks)
    assert (engine.zero_offload_optimizer() is not None) == offload
    if stage == 3:
        weight = next(language_model(engine).lm_head.parameters())
        assert weight.ds_tensor.numel() < weight.ds_numel and not weight.ds_persist
        assert not offload or weight.ds_tensor.device.type == "cpu"


@dataclass(frozen=True)
class ZeRO(Loop):
    stage: int = 3
    init: bool = False
    """Build the model under zero.Init, so that its weights are empty when it is patched."""
    prefetch: bool = False
    offload: bool = False

    def settings(self, case):
        return {
            **zero_settings(self.stage, offload=self.offload, prefetch=self.prefetch),
            "train_micro_batch_size_per_gpu": tiny.BATCH,
            "gradient_accumulation_steps": case.micro_batches,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 10},
        }

    def build(self, case):
        deepspeed = load_deepspeed()
        deepspeed.init_distributed("gloo")
        with deepspeed.zero.Init(config_dict_or_path=self.settings(case), enabled=self.init):
            model = super().build(case)
        assert (model.lm_head.weight.numel() == 0) == self.init
        return model

    def fill(self, model):
        fill_partitioned(model)

    def wrap(self, model, case, mpu=None, **settings):
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], self.learning_rate)
        config = {**self.settings(case), **settings}
        return load_deepspeed().initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]

    def assert_engaged(self, model):
        assert_zero(model, self.stage, self.ranks, offload=self.offload)
        assert self.precision != "fp16" or model.optimizer.loss_scale == 1024

    def weights(self, model):
        return master_weights(model)

    def backward(self, model, loss, case):
        model.backward(loss)
        model.step()  # It counts the micro-batches itself.

    def step(self, model):
        assert model.was_step_applied() and model.skipped_steps == 0


@dataclass(frozen=True)
class ZeROOnOneBatch(ZeRO):
    """Takes a case's micro-batches as one large batch, whose rows all have the same number of targets."""

    together: bool = False

    def rows(self, case, index):
        batch = super().batch(case, index)
        return {**batch, "labels": batch["input_ids"]}

    def batch(self, case, index):
        if not self.together:
            return self.rows(case, index)
        parts = [self.rows(case, 4 * index + part) for part in range(4)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Ulysses(ZeRO):
    """Each rank gets half of every sequence, and only shift_labels."""

    def wrap(self, model, case):
        from deepspeed.runtime.sequence_parallel import parallel_state_sp
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        # Registering is meant to happen once in a process, and the stock run has done it.
        importlib.reload(parallel_state_sp)
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa_attention_forward
        mpu = UlyssesSPAttentionHF.register_with_transformers(
            language_model(model), "sdpa", self.ranks, tiny.BATCH, tiny.LENGTH, seq_length_is_variable=False
        )
        return super().wrap(model, case, mpu, sequence_parallel_size=self.ranks)

    def assert_engaged(self, model):
        super().assert_engaged(model)
        assert model.sequence_parallel_size == self.ranks

    def batch(self, case, index):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

        whole = {**case.batch(index), "position_ids": torch.arange(tiny.LENGTH).repeat(tiny.BATCH, 1)}
        part = next(UlyssesSPDataLoaderAdapter([whole], dist.get_rank(), dist.group.WORLD, self.ranks, self.device))
        assert "labels" not in part and part["shift_labels"].shape[1] == tiny.LENGTH // self.ranks
        return {name: each.contiguous().to(self.device) for name, each in part.items()}

    def loss(self, model, batch):
        if language_model(model).loss_function.__module__.startswith("transformers"):
            batch = {**batch, "labels": batch["shift_labels"]}  # The stock model computes no loss without labels.
        loss = model(**batch).loss
        assert loss is not None, "the model returned loss=None"
        count = (batch["shift_labels"] != -100).sum()
        return differentiable.all_reduce(loss * count) / differentiable.all_reduce(count)
