"""Training loops under torch's own engines. Each asserts that its engine is at work."""

import functools
from dataclasses import dataclass

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor

from tests.hf import tiny

STEPS = 2
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def language_model(model):
    return next(module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))


def world_mesh(device):
    """Over the gloo group itself. A new mesh may pick NCCL, which refuses two ranks on one card."""
    return DeviceMesh.from_group(dist.group.WORLD, device, mesh_dim_names=("world",))


def snapshot(tensor):
    """Both runs shard alike, so each rank compares its own part of a DTensor."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", torch.float32, copy=True)


@dataclass(frozen=True)
class Loop:
    """Plain SGD in one process. The change in the weights stands for the gradients."""

    name: str
    ranks: int = 2
    precision: str = "fp32"
    device: str = "cpu"
    autocast: bool = False
    """For engines that have no mixed precision of their own."""

    @property
    def learning_rate(self):
        # Large enough to show far above the rounding of an fp32 weight. With 16-bit products it is smaller, since
        # a large first step would magnify their rounding in the second.
        return 0.5 if self.precision == "fp32" else 0.01

    def build(self, case):
        return transformers.AutoModelForCausalLM.from_config(case.model_config())

    def fill(self, model):
        tiny.fill(model)

    def wrap(self, model, case):
        return model.to(self.device)

    def assert_engaged(self, model):
        raise NotImplementedError

    def weights(self, model):
        return {name: snapshot(each) for name, each in model.named_parameters() if each.requires_grad}

    def data_rank(self):
        """Which share of the data this rank gets, and how many shares there are."""
        return dist.get_rank(), self.ranks

    def batch(self, case, index):
        rank, ranks = self.data_rank()
        empty = rank == ranks - 1 if ranks > 1 else index == 0
        return {name: each.to(self.device) for name, each in case.batch(index * ranks + rank, empty=empty).items()}

    def loss(self, model, batch):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            return model(**batch).loss

    def backward(self, model, loss, case):
        (loss / case.micro_batches).backward()

    def step(self, model):
        torch.optim.SGD(model.parameters(), self.learning_rate, foreach=False).step()
        model.zero_grad()

    def train(self, model, case, on_wrapped):
        model = self.wrap(model, case)
        on_wrapped(model)
        self.assert_engaged(model)
        before, losses = self.weights(model), []
        for step in range(STEPS):
            if case.evaluate:
                model.eval()
                with torch.no_grad():
                    losses.append(self.loss(model, self.batch(case, 99)).item())
            model.train()
            for index in range(step * case.micro_batches, (step + 1) * case.micro_batches):
                loss = self.loss(model, self.batch(case, index))
                self.backward(model, loss, case)
                losses.append(loss.item())
            self.step(model)
        update = {name: after - before[name] for name, after in self.weights(model).items()}
        return {"losses": losses, "update": update, "calls": len(losses)}


@dataclass(frozen=True)
class DDP(Loop):
    def wrap(self, model, case):
        return torch.nn.parallel.DistributedDataParallel(model.to(self.device))

    def assert_engaged(self, model):
        assert model.process_group.size() == self.ranks


@dataclass(frozen=True)
class FSDP1(Loop):
    use_orig_params: bool = True
    head_alone: bool = False
    offload: bool = False

    def wrap(self, model, case):
        inner = language_model(model)
        units = [*inner.model.layers, *([inner.lm_head] if self.head_alone else [])]
        policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda module: module in units)
        if case.lora is not None and not self.head_alone:
            policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        if self.offload and self.device == "cpu":
            # Offloading pins memory and waits for a stream, neither of which exists without a GPU.
            torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
            torch.cpu.Stream.synchronize = lambda stream: None
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=policy,
            use_orig_params=self.use_orig_params,
            device_id=torch.device(self.device, 0) if self.device == "cuda" else torch.device("cpu"),
            cpu_offload=fsdp.CPUOffload(self.offload),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32) if self.precision == "bf16" else None,
        )

    def assert_engaged(self, model):
        assert_fsdp1(model, self.ranks)
        assert isinstance(language_model(model).lm_head, fsdp.FullyShardedDataParallel) == self.head_alone
        assert model.cpu_offload.offload_params == self.offload
        assert not self.offload or all(each.device.type == "cpu" for each in model.parameters())

    def weights(self, model):
        return fsdp1_weights(model)


def assert_fsdp1(model, ranks):
    assert isinstance(model, fsdp.FullyShardedDataParallel)
    assert (model.sharding_strategy, model.world_size) == (fsdp.ShardingStrategy.FULL_SHARD, ranks)


def fsdp1_weights(model):
    with fsdp.FullyShardedDataParallel.summon_full_params(model, writeback=False):
        return {name: snapshot(each) for name, each in model.named_parameters()}


@dataclass(frozen=True)
class FSDP2(Loop):
    head: str = "root"
    """Where the head is sharded: in the "root", "alone", or with the "norm"."""
    offload: bool = False

    def wrap(self, model, case, mesh=None):
        options = {"mesh": world_mesh(self.device) if mesh is None else mesh}
        if self.precision == "bf16":
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        if self.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=self.device == "cuda")
        inner = language_model(model)
        for layer in inner.model.layers:
            fsdp.fully_shard(layer, **options)
        if self.head != "root":
            unit = inner.lm_head if self.head == "alone" else [inner.model.norm, inner.lm_head]
            fsdp.fully_shard(unit, reshard_after_forward=True, **options)
        return fsdp.fully_shard(model, **options)

    def assert_engaged(self, model):
        assert all(isinstance(each, DTensor) and each.device_mesh.size() > 1 for each in model.parameters())
        assert isinstance(language_model(model).lm_head, fsdp.FSDPModule) == (self.head != "root")
        assert not self.offload or all(each.device.type == "cpu" for each in model.parameters())

    def weights(self, model):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
        return super().weights(model)
