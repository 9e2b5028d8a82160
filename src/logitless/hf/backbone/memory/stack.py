"""Reading from a model its decoder layers and the shapes that decide their memory. It may have no weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from logitless.compat import modules
from logitless.hf.backbone.memory import sizes
from logitless.hf.backbone.memory.planner import Sizes
from logitless.hf.backbone.memory.sizes import CallShape, HeadShape, LayerShape, Sample
from logitless.hf.errors import Unsupported


class Stack:
    """`is_quantized` and `attention` describe a model without weights as it would be once it is loaded."""

    def __init__(self, model: Any, is_quantized: bool = False, attention: str | None = None) -> None:
        self.is_quantized = is_quantized
        try:
            self._read(model, attention)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(f"its sizes cannot be read: {type(error).__name__}: {error}") from error

    def _read(self, model: Any, attention: str | None) -> None:
        self.layers = list(_layers_in(model.get_decoder()))
        if not self.layers or not model.supports_gradient_checkpointing:
            raise Unsupported("transformers cannot checkpoint this model's layers")
        self.config = config = model.config.get_text_config()
        variants = dict(enumerate(getattr(config, "layer_types", None) or ()))
        # Where layers differ in their sizes, newer versions of transformers give each a config of its own.
        configs = dict(enumerate(config.per_layer_config if getattr(config, "is_heterogeneous", False) else ()))
        self.attention = attention or modules.attention_implementation(config)
        is_eager = self.attention == "eager"
        self.shapes = [
            _layer_shape(layer, configs.get(index, config), str(variants.get(index)), self.is_quantized, is_eager)
            for index, layer in enumerate(self.layers)
        ]
        self.kinds = list(dict.fromkeys(self.shapes))
        self.head = _head_shape(model, config)
        self.trained = [each for each in model.parameters() if each.requires_grad]

    def sizes(self, call: CallShape, saved: dict[LayerShape, Sample] | None = None) -> Sizes:
        """Size a call from what each kind of layer has `saved`, or else from the formulas."""
        if self.attention != "sdpa" or call.item != 2:  # Only then are the kernels sure to be torch's fused ones.
            call = call._replace(may_keep_attention=False)
        found = {
            kind: sizes.layer_bytes(kind, call, (saved or {}).get(kind) or sizes.predict(kind, call))
            for kind in self.kinds
        }
        return sizes.call_bytes(self.shapes, [found[each] for each in self.shapes], self.head, call)


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _layers_in(child)


def _setting(config: Any, *names: str, default: int = 0) -> int:
    """Return the first that is set. Some configs have a list, with a value for each layer."""
    for name in names:
        value = getattr(config, name, None)
        value = max(filter(None, value), default=0) if isinstance(value, list | tuple) else value
        if isinstance(value, int) and value > 0:
            return value
    return default


def _layer_shape(layer: nn.Module, config: Any, variant: str, is_quantized: bool, is_eager: bool) -> LayerShape:
    parts, weights = dict(layer.named_modules()), dict(layer.named_parameters())
    hidden, heads = (
        _setting(config, "hidden_size", "d_model", default=1),
        _setting(config, "num_attention_heads", default=1),
    )
    size = _setting(config, "qk_head_dim", "head_dim", default=hidden // heads)
    queries, keys = heads * size, _setting(config, "num_key_value_heads", default=heads) * size
    inner, routed, expert_inner = _setting(config, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden), 0, 0
    if any(name.endswith("experts") for name in parts):
        routed = _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", default=2)
        expert_inner = _setting(config, "moe_intermediate_size", default=inner)
        shared = _setting(config, "n_shared_experts", "num_shared_experts") * expert_inner
        inner = _setting(config, "shared_expert_intermediate_size", "shared_intermediate_size", default=shared)
    norms = [name for name, part in parts.items() if type(part).__name__.endswith("Norm")]
    normed = sum(queries if "q_" in name else keys if "k_" in name or "v_" in name else hidden for name in norms)
    trained = {name: each for name, each in weights.items() if each.requires_grad}
    frozen = [each for each in weights.values() if not each.requires_grad and each.dim() > 1]
    packed = [each.numel() if is_quantized else _unpacked_count(each) for each in frozen]
    fp32 = {
        name: each.numel()
        for name, each in (trained if is_quantized else weights).items()
        if each.dtype is torch.float32
    }
    return LayerShape(
        hidden,
        heads,
        queries,
        keys,
        inner,
        routed,
        expert_inner,
        normed=max(0, normed - 2 * hidden),
        ranks=sum(min(each.shape) for name, each in trained.items() if "lora_A" in name and "experts" not in name),
        is_eager=is_eager,
        gradients=sum(map(_bytes, trained.values())),
        trained_mlp=sum(each.numel() for name, each in trained.items() if "mlp" in name and "experts" not in name),
        fp32_weights=sum(count for name, count in fp32.items() if "lora_" not in name),
        fp32_factors=sum(count for name, count in fp32.items() if "lora_" in name),
        decoded=max(packed, default=0),
        variant=f"{type(layer).__name__}, {variant}, {len(trained)} of {len(weights)} weights trained",
    )


def _unpacked_count(weight: Any) -> int:
    """Count the entries of a quantised weight, and none of any other."""
    if (shape := getattr(getattr(weight, "quant_state", None), "shape", None)) is not None:
        return torch.Size(shape).numel()
    return weight.numel() * (2 if weight.dtype is torch.uint8 else 1) if weight.element_size() == 1 else 0


def _bytes(weight: torch.Tensor) -> int:
    """Count what this rank holds. A DTensor's own size is that of all its shards."""
    with torch.no_grad():
        local = weight.to_local() if hasattr(weight, "to_local") else weight
    return local.numel() * local.element_size()


def _head_shape(model: Any, config: Any) -> HeadShape:
    head, embedding = (
        list(each.parameters()) for each in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    of_head, of_embedding = (sum(_bytes(each) for each in table if each.requires_grad) for table in (head, embedding))
    largest = max(head, key=torch.numel, default=torch.empty(0))
    return HeadShape(
        _setting(config, "vocab_size", default=len(largest)),
        largest.numel() if largest.dtype is torch.float32 else 0,
        of_head,
        of_embedding,
        is_tied=any(one is other and one.requires_grad for one in head for other in embedding),
    )
