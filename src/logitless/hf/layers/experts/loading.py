"""Loading a model in 4 bits with its experts too, which bitsandbytes' own loading leaves as they are."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from logitless.hf.layers.experts import stacks
from logitless.hf.layers.experts.four_bit import MOST_VALUES, FourBitStack, quantized

_METHOD = "logitless_4bit_experts"


def nf4_config(compute_dtype: torch.dtype | None = torch.bfloat16, **options: Any) -> BitsAndBytesConfig:
    """Return a `quantization_config` that loads linear layers and experts in NF4, one weight at a time.

    `options` are those of `BitsAndBytesConfig`. Statistics are nested unless they say otherwise.
    """
    defaults = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": compute_dtype}
    settings = {f"bnb_4bit_{name}": value for name, value in defaults.items()} | options
    if transformers.__version__.startswith("4."):  # There each expert is made of linear layers.
        return BitsAndBytesConfig(load_in_4bit=True, **settings)
    return Nf4Config(**settings)


def quantize_experts(model: nn.Module) -> None:
    """Freeze the stacked experts of a model that is loaded already, and store them in NF4 with nested statistics."""
    if not (found := stacked_weights(model)):
        raise ValueError(f"{type(model).__name__} has no experts that are stored as stacked weights")
    for path, (module, name) in found.items():
        _require_countable(path, getattr(module, name).shape)
    for module, name in found.values():
        if not isinstance(weight := getattr(module, name), FourBitStack):
            setattr(module, name, quantized(weight))


def dequantize_experts(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace a model's 4-bit experts by frozen weights of their decoded values, in `dtype` or their own."""
    for module, name in stacked_weights(model).values():
        if isinstance(weight := getattr(module, name), FourBitStack):
            setattr(module, name, nn.Parameter(weight.decoded().to(dtype or weight.dtype), requires_grad=False))


def _require_countable(path: str, shape: torch.Size) -> None:
    if shape.numel() > MOST_VALUES:
        raise ValueError(f"{path} has {shape.numel():,} values, and bitsandbytes takes at most {MOST_VALUES:,}")


def stacked_weights(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return the module and the attribute of each weight that `nf4_config` quantises beside the linear layers."""
    places = [(path, module, name) for path, module in model.named_modules() for name in stacks.names_of(module)]
    return {f"{path}.{name}": (module, name) for path, module, name in places if getattr(module, name).dim() == 3}


@register_quantization_config(_METHOD)
class Nf4Config(BitsAndBytesConfig):
    """Its method's name only chooses the quantizer below."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"load_in_4bit": True})
        self.__dict__["quant_method"] = _METHOD

    def to_dict(self) -> dict[str, Any]:
        """Leave out the flag by which transformers would take the dict for bitsandbytes' own."""
        return {name: value for name, value in super().to_dict().items() if name != "load_in_4bit"}

    to_diff_dict = to_dict


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    def __init__(self, config: Any, **options: Any) -> None:
        # Trainers and PEFT treat the model as they should only under bitsandbytes' name.
        plain = BitsAndBytesConfig(load_in_4bit=True)
        vars(plain).update(vars(config), quant_method=QuantizationMethod.BITS_AND_BYTES)
        super().__init__(plain, **options)
        self.shapes: dict[str, torch.Size] = {}
        """Of the stacked weights that are to be quantised."""

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        from transformers.quantizers.quantizers_utils import should_convert_module

        result = super().preprocess_model(model, *args, **kwargs)
        for path, (module, name) in stacked_weights(model).items():
            if should_convert_module(path.rpartition(".")[0], self.modules_to_not_convert):
                self.shapes[path] = getattr(module, name).shape
                _require_countable(path, self.shapes[path])
        return result

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self.shapes or super().param_needs_quantization(model, param_name, **options)

    def get_quantize_ops(self) -> Any:
        return _Quantize(super().get_quantize_ops(), self.shapes, self.quantization_config)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_experts(model, dtype or model.config.dtype)
        return super().dequantize(model, dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """No checkpoint format has 4-bit experts. Adapters are saved as always."""
        return not self.shapes


class _Quantize:
    """The last of the steps by which transformers turns a checkpoint's tensors into one weight."""

    def __init__(self, linear: Any, shapes: dict[str, torch.Size], config: Any) -> None:
        self.linear, self.shapes, self.config = linear, shapes, config

    def convert(self, tensors: dict[str, Any], **options: Any) -> dict[str, Any]:
        others = {name: each for name, each in tensors.items() if name not in self.shapes}
        results = self.linear.convert(others, **options) if others else {}
        return results | {name: self._stack(name, each) for name, each in tensors.items() if name in self.shapes}

    def _stack(self, name: str, value: Any) -> nn.Parameter:
        weight = value[0] if isinstance(value, list) else value
        if weight.shape != self.shapes[name]:  # transformers does not compare the shapes of what is quantised.
            raise ValueError(f"{name} is stored as {list(weight.shape)}, but the model has {list(self.shapes[name])}")
        settings = (
            getattr(self.config, f"bnb_4bit_{each}") for each in ("quant_type", "use_double_quant", "compute_dtype")
        )
        return quantized(weight, *settings)
