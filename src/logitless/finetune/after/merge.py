"""Write an adapter and its base as one stock checkpoint, on the CPU and with one copy of the weights in memory."""

import copy
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig

from logitless.compat.loading import weights_filled_by
from logitless.finetune.after.saved import Loading, Saved
from logitless.finetune.errors import InputError
from logitless.finetune.model.carry_over import (
    MOST_LOST_TO_ROUNDING,
    VALUES_COMPARED,
    complete_weights,
    copy_other_files,
    name_of,
    share_lost,
)
from logitless.finetune.model.generation import stops_of, without_generation_config, write_generation_config
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.model.weights import tensor_files
from logitless.finetune.run.checkpoints import checkpoints_in
from logitless.finetune.run.file_names import is_model_file
from logitless.finetune.run.output import Output, writing
from logitless.finetune.run.progress import Display

LAYERS_COMPARED = 8


class NewModelFolder(Output):
    def check(self) -> None:
        if held := [*filter(is_model_file, self.entries()), *checkpoints_in(self.folder)]:
            raise InputError(
                f"{self.folder} already holds a model, or a part of one ({held[0].name}), which merge never replaces. "
                "Choose another folder."
            )
        self.check_writable()


def merge(loading: Loading, folder: Path) -> None:
    display, saved = Display(is_main_process=True), Saved(loading)
    if saved.adapter is None:
        raise InputError(f"{saved.source.location} is a whole model already, so there is nothing to merge.")
    if getattr(saved.adapter, "layer_replication", None):
        raise InputError(
            f"{saved.source.location} cannot be merged: under its layer_replication, layers share the base's weights "
            "and differ only in their adapters. generate and eval take it as it is."
        )
    output = NewModelFolder(dataclasses.replace(saved.config, training={"output_dir": str(folder)}), overwrite=False)
    output.check()
    with output.held():
        display.say(f"Merging {saved.describe()}")
        base, unused = load_dense(saved, display)
        model = merged(saved, base, display)
        with writing(output.folder):
            display.say(*save(saved, model, unused, output.empty_staging()), *output.move_in(replace=False))
    stops = " ".join(filter(None, saved.tokenizer.convert_ids_to_tokens(stops_of(model))))
    display.say(f"Saved to {output.folder.resolve()} in {name_of(model.dtype)}. It stops at {stops or 'no token'}")


def load_dense(saved: Saved, display: Display) -> tuple[Any, list[str]]:
    """Return the base, dequantised, and the names of its checkpoint's tensors that are to be carried over.

    A merge into 4-bit weights would be quantised again, which rounds away an update that is smaller than one step.
    """
    # Decoded to the stored dtype, 4-bit weights would be rounded before they are widened.
    model, left_out = saved.load_base("float32" if saved.loading.dtype == "float32" else "auto", "cpu")
    if getattr(model, "is_quantized", False):
        try:
            model = model.dequantize()
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"transformers cannot dequantise {saved.base.location}. Name the unquantised model with --base."
            ) from error
        display.say("The base is quantised, so the adapter is added to its dequantised weights.")
    if not stored_quantization(saved.base.load(AutoConfig)):
        return model, [name for name, keys in weights_filled_by(tensor_files(saved.base), model).items() if not keys]
    if left_out:
        display.say(f"Warning: only its language model is saved, without such tensors as {left_out[0]}.")
    return model, []


def merged(saved: Saved, base: Any, display: Display) -> Any:
    is_auto = saved.loading.dtype == "auto"
    dtype = base.dtype if is_auto else getattr(torch, saved.loading.dtype)
    if base.dtype not in (dtype, torch.float32):  # Weights in fp32 are rounded once, after the merge.
        base.to(dtype)
    model = saved.with_adapter(base)
    try:
        if (lost := lost_to_rounding(model, dtype)) > MOST_LOST_TO_ROUNDING:
            rounding = f"{name_of(dtype)} {'would round' if is_auto else 'rounds'} away {lost:.0%} of what was learnt."
            if not is_auto:
                display.say(f"Warning: {rounding}")
            else:
                display.say(f"Saving in float32: the source's {rounding} --dtype {name_of(dtype)} accepts that.")
                model, dtype = model.float(), torch.float32
        model = unloaded(model)
    except (ValueError, RuntimeError, AttributeError, TypeError) as error:  # NotImplementedError is a RuntimeError.
        raise InputError(f"peft cannot merge this adapter, though generate and eval take it: {error}") from error
    if model.dtype != dtype:
        model.to(dtype)
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise InputError(f"the merged {name} is not finite in {name_of(dtype)}, so nothing was saved.")
    return model


@torch.no_grad()
def lost_to_rounding(model: Any, dtype: torch.dtype) -> float:
    """Merge copies of a few layers in fp32, and return the share of their update that `dtype` would undo."""
    if dtype == torch.float32:
        return 0.0
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    before: dict[str, torch.Tensor] = {}
    after: dict[str, torch.Tensor] = {}
    for number, layer in list(enumerate(layers))[:: len(layers) // LAYERS_COMPARED + 1]:
        in_fp32 = copy.deepcopy(layer).float()
        before |= first_values(in_fp32, number)
        in_fp32.merge()
        after |= first_values(in_fp32, number)
    return share_lost(after, before, dict.fromkeys(after, dtype))


def first_values(layer: Any, number: int) -> dict[str, torch.Tensor]:
    matrices = ((name, weight) for name, weight in layer.get_base_layer().named_parameters() if weight.dim() > 1)
    return {f"{number}.{name}": weight.flatten()[None, :VALUES_COMPARED].clone() for name, weight in matrices}


def unloaded(model: Any) -> Any:
    """Merge the adapter in. A tied head gets a weight of its own for that, and keeps it if the two have parted."""
    base = model.get_base_model()
    was_tied = any(getattr(each, "tie_word_embeddings", False) for each in (base.config, base.config.get_text_config()))
    for module in base.get_output_embeddings().modules() if was_tied else ():
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")
        base = model.merge_and_unload()
    if was_tied:
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        if is_tied := head.weight.equal(embedding.weight):
            head.weight = embedding.weight
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = is_tied
    return base


def save(saved: Saved, model: Any, unused: list[str], folder: Path) -> list[str]:
    """Return lines that say what was carried over from the base."""
    with without_generation_config(model):
        model.save_pretrained(folder)
    write_generation_config(model.generation_config, folder)
    dataclasses.replace(saved.record, base=None, quantize=None).attach(saved.tokenizer)
    saved.tokenizer.save_pretrained(folder)
    return [*copy_other_files(saved.base, folder), *complete_weights(saved.base, folder, unused, restore_dtype=False)]
