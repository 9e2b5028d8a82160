"""Finding out whether a model's calls can be planned. Sizes may go stale at no risk to a result, so little is noted."""

import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logitless.compat import deepspeed, modules
from logitless.compat.compiler import is_compiled
from logitless.hf import binding
from logitless.hf.backbone.memory.card import Card
from logitless.hf.backbone.memory.settings import Settings
from logitless.hf.backbone.memory.sizes import LayerShape, Sample
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import origin
from logitless.hf.snapshot import Snapshot


class Examined(Stack):
    """A model that can be planned for, and what has been measured on it."""

    def __init__(self, model: Any, snapshot: Snapshot) -> None:
        if (first := next(model.parameters(), None)) is None:
            raise Unsupported("FSDP holds all its weights as one unit")
        snapshot.field(first, "is_cuda")
        snapshot.field(first, "dtype")
        Card.require_device(first.device)
        self.device, self.item = first.device, first.element_size()
        super().__init__(model)
        self.is_sharded = any(map(modules.is_sharded, model.modules()))
        """Recomputing a layer may then gather its weights again, so all ranks must recompute the same layers."""
        self.gathered_bytes = max(map(_whole_bytes, self.layers)) if self.is_sharded else 0
        self.samples: dict[tuple[LayerShape, int, int], Sample] = {}
        """For each kind of layer and the sizes of a call's entries, the latest."""
        self._settings: dict[int, Settings] = {}
        self._recomputed: set[int] = set()
        _note_layers(model, self.layers, not self.is_sharded, snapshot)
        _require_uncompiled(model, self.layers, snapshot)
        _require_known_engine(model, self.is_sharded)
        _require_recomputable(model, self.layers)
        if any(each.device != self.device for layer in self.layers for each in layer.parameters()):
            raise Unsupported("its weights are offloaded, or spread over several devices")

    def settings_of(self, index: int) -> Settings:
        if (found := self._settings.get(index)) is None or not found.are_current():
            found = self._settings[index] = Settings(self.layers[index], not self.is_sharded)
        self._recomputed.add(index)
        return found

    def forget_stale_settings(self) -> None:
        """Keep only those of the last step that still hold. Others would keep replaced weights and hooks alive."""
        recomputed, self._recomputed = self._recomputed, set()
        noted = list(self._settings.items())
        self._settings = {index: each for index, each in noted if index in recomputed and each.are_current()}


def _whole_bytes(layer: nn.Module) -> int:
    """Count from the modules' widths, since FSDP1 leaves no weight of its own shape."""
    linears = [each for each in layer.modules() if isinstance(each, nn.Linear)]
    entries = sum(each.in_features * each.out_features for each in linears)
    return max(2 * entries, sum(each.numel() * each.element_size() for each in layer.parameters()))


def _note_layers(model: nn.Module, layers: list[nn.Module], with_weights: bool, snapshot: Snapshot) -> None:
    for module in model.modules():
        if any(child is layers[0] for child in modules.children(module).values()):
            snapshot.contents(modules.children(module))
    for layer in layers:
        snapshot.size(vars(layer))  # Compiling and sharding add attributes.
    for each in model.parameters() if with_weights else ():
        snapshot.field(each, "requires_grad")


def _require_uncompiled(model: nn.Module, layers: list[nn.Module], snapshot: Snapshot) -> None:
    """The compiler cannot trace a plan. What is compiled within a layer is only recomputed with it."""
    around = [each for each in model.modules() if each is not model and layers[0] in each.modules()]
    for module in (*around, *layers):
        found = [snapshot.item(vars(module), name) for name in (modules.COMPILED_CALL, "forward", binding.INNER)]
        if found[0] is not None or any(map(is_compiled, found)):
            raise Unsupported("a part of it is compiled")


def _require_known_engine(model: Any, is_sharded: bool) -> None:
    if any(deepspeed.is_gathered(each) or deepspeed.is_partitioned(each) for each in model.parameters()):
        raise Unsupported("DeepSpeed allocates buffers of its own during the backward pass")
    if not is_sharded and any(hasattr(each, "placements") for each in model.parameters()):
        raise Unsupported("it is tensor-parallel, and all ranks must recompute the same layers")
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    attention = ALL_ATTENTION_FUNCTIONS.get(modules.attention_implementation(model.config.get_text_config()))
    is_local = attention is None or origin(attention).startswith(("transformers.", "logitless."))
    is_local = is_local and isinstance(F.scaled_dot_product_attention, types.BuiltinFunctionType)
    if not is_local or any(modules.is_plain_shard(each) for each in model.modules()):
        raise Unsupported("its layers may talk to other ranks, which must all recompute the same layers")


def _require_recomputable(model: Any, layers: list[nn.Module]) -> None:
    for name, _ in model.named_modules():
        if modules.without_wrappers(name) != name.replace("._fsdp_wrapped_module", ""):
            raise Unsupported("a part of it is compiled, or in torch's own checkpoint wrapper")
    if any(getattr(each, "track_running_stats", False) for layer in layers for each in layer.modules()):
        raise Unsupported("a layer keeps running statistics, which a recomputation would update again")
    shares_keys = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)
    if shares_keys and "shared_kv_states" not in inspect.signature(type(layers[-1]).forward).parameters:
        raise Unsupported("its layers share keys and values through the cache, which recomputing does without")
