"""Training loops whose head is split along the vocabulary."""

import contextlib
from dataclasses import dataclass

import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import transformers.distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engines.loops import FSDP2, Loop, language_model, world_mesh
from tests.hf import tiny


def split_head(model, mesh):
    head = language_model(model).lm_head
    linears = [each for each in head.modules() if getattr(each, "out_features", 0) == tiny.VOCAB and not each._modules]
    # Of a head with LoRA only the base is split, which leaves each rank needing its rows of a whole B.
    for linear in linears[:1] if hasattr(head, "lora_B") else linears:
        parallelize_module(linear, mesh, ColwiseParallel(output_layouts=Replicate()), src_data_rank=None)


def assert_split_head(model):
    weight = language_model(model).lm_head.weight
    assert isinstance(weight, DTensor) and weight.to_local().shape[0] < weight.shape[0]


@dataclass(frozen=True)
class TensorParallel(Loop):
    def data_rank(self):
        return 0, 1

    def wrap(self, model, case):
        split_head(model.to(self.device), world_mesh(self.device))
        return model

    def assert_engaged(self, model):
        assert_split_head(model)

    def loss(self, model, batch):
        patched = language_model(model).loss_function.__module__.startswith("logitless")
        with ShapesSeen() if patched else contextlib.nullcontext() as seen:
            loss = super().loss(model, batch)
        hidden = language_model(model).config.hidden_size
        # The embedding is whole, but is never an operation's result. So this shape would be a gathered head.
        assert not patched or (tiny.VOCAB, hidden) not in seen.shapes
        return loss


@dataclass(frozen=True)
class WholeHead(Loop):
    """A reference for TensorParallel that splits nothing, and reports the rows of the head that its rank would hold."""

    def data_rank(self):
        return 0, 1

    def assert_engaged(self, model):
        assert not isinstance(model.lm_head.weight, DTensor)

    def weights(self, model):
        weights = super().weights(model).items()
        return {name: each.chunk(self.ranks)[dist.get_rank()] if "lm_head" in name else each for name, each in weights}


class ShapesSeen(TorchDispatchMode):
    """The shapes of the plain tensors that operations return."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and its local operations come back here.
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not isinstance(result, torch._subclasses.FakeTensor):
            self.shapes.add(tuple(result.shape))
        return result


@dataclass(frozen=True)
class TensorParallelInFSDP2(FSDP2):
    """A mesh of 2 x 2 ranks."""

    ranks: int = 4

    def data_rank(self):
        return dist.get_rank() // 2, 2

    def wrap(self, model, case):
        mesh = init_device_mesh(self.device, (2, 2), mesh_dim_names=("data", "tensor"))
        split_head(model, mesh["tensor"])
        return super().wrap(model, case, mesh["data"])

    def assert_engaged(self, model):
        super().assert_engaged(model)
        assert language_model(model).lm_head.weight.device_mesh.ndim == 2


@dataclass(frozen=True)
class TransformersPlan(Loop):
    """transformers' own tensor parallelism, which splits the layers as well as the head."""

    def data_rank(self):
        return 0, 1

    def build(self, case):
        config = case.model_config()
        config.vocab_size += 1  # Some versions split only a vocabulary that divides evenly.
        folder = f"model-{dist.get_rank()}"
        model = tiny.fill(transformers.AutoModelForCausalLM.from_config(config))
        model.config.save_pretrained(folder)
        safetensors.torch.save_model(model, f"{folder}/model.safetensors", {"format": "pt"})
        if transformers.__version__.startswith("4."):
            return transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
        plan = transformers.distributed.DistributedConfig(tp_size=self.ranks)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)

    def fill(self, model):
        """Done before the model was saved."""

    def assert_engaged(self, model):
        assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
        if not transformers.__version__.startswith("4."):  # There the plan leaves the head whole.
            assert_split_head(model)
