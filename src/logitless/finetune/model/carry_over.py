"""Give a saved model what its source had and training did not touch: other tensors, its dtype and its other files.

transformers loads only what a causal language model needs, so a vision tower or a head for speculative decoding is
not among the weights that Trainer saves.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from logitless.finetune.errors import counted
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.model.weights import Tensors, read_architecture, stored_tensors

OTHER_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*", "*processor_config.json")
# What training may change in a language model's config.
TRAINED_SETTINGS = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
DTYPE_KEYS = ("dtype", "torch_dtype")
# Of the update. Rounding is only noise once the weights have moved by more than their spacing.
MOST_LOST_TO_ROUNDING = 0.05
VALUES_COMPARED = 2**18


def copy_other_files(source: Pretrained, folder: Path) -> list[str]:
    """Copy the licence and the processor's settings. Return a line for the user if that fails."""
    patterns = [*OTHER_FILES, *(["*.py"] if source.trust_remote_code else [])]
    try:
        # With the config, which is there already, the client does not warn that nothing matched.
        wanted: dict[str, Any] = {"allow_patterns": ["config.json", *patterns], "revision": source.revision}
        origin = Path(source.location if source.is_local else snapshot_download(source.location, **wanted))
    except Exception as error:  # The hub's client has many kinds, and none is worth a trained model.
        return [f"Warning: the licence and the processor of {source.location} could not be fetched: {error}"]
    for file in (file for pattern in patterns for file in origin.glob(pattern)):
        if file.is_file() and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)
    return []


def complete_weights(source: Pretrained, folder: Path, unused: Collection[str], restore_dtype: bool) -> list[str]:
    """Add the source's `unused` tensors to the model in `folder`. Return lines that say what came of it."""
    try:
        architecture, original = read_architecture(source), stored_tensors(source)
        is_quantized = stored_quantization(source.load(AutoConfig))
    except (OSError, ValueError) as error:  # It may be a checkpoint that another run has deleted since.
        return [f"Warning: only what was trained is saved, since {source.location} can no longer be read: {error}"]
    if is_quantized or not original:
        return []
    shards = {file: load_file(file) for file in sorted(folder.glob("model*.safetensors"))}
    saved = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    dtypes, lines = source_dtypes(saved, original) if restore_dtype else {}, []
    if dtypes and not (lost := share_lost(saved, original, dtypes)) <= MOST_LOST_TO_ROUNDING:
        narrow = name_of(commonest_dtype(original))
        lines.append(f"Saving in float32: the source's {narrow} would round away {lost:.0%} of what was learnt.")
        dtypes = {}
    extra = {name: original[name].clone() for name in unused if name not in saved}
    if extra:
        lines.append(f"Carried over unchanged: {counted(len(extra), 'tensor')}, such as {min(extra)}")
    if dtypes or extra:
        rewrite(shards, dtypes, extra)
    return lines + complete_config(folder / "config.json", architecture, original, saved, is_narrowed=bool(dtypes))


def complete_config(
    file: Path, whole: dict[str, Any], original: Tensors, saved: Tensors, is_narrowed: bool
) -> list[str]:
    """Give a saved config its weights' dtype, and the other parts of the source's `whole` one. Return any warning."""
    trained, lines = json.loads(file.read_bytes()), []
    is_part = "text_config" in whole and "text_config" not in trained
    if is_part and (renamed := saved.keys() - original.keys()):  # Then the whole model would not find its weights.
        lines.append(f"Warning: this is saved as a language model alone, since the source has no {min(renamed)}.")
        is_part = False
    if is_narrowed or is_part:
        settings = within(whole, trained) if is_part else trained
        set_dtype(settings, name_of(commonest_dtype(original if is_narrowed else saved)))
        file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    return lines


def commonest_dtype(tensors: Tensors) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return sizes.most_common(1)[0][0]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def source_dtypes(saved: Tensors, original: Tensors) -> dict[str, torch.dtype]:
    """Return the source's dtype for each tensor that training has widened."""
    usual = commonest_dtype(original)
    dtypes = {name: original[name].dtype if name in original else usual for name in saved}
    return {
        name: dtype
        for name, dtype in dtypes.items()
        if saved[name].dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16)
    }


def share_lost(saved: Tensors, original: Tensors, dtypes: dict[str, torch.dtype]) -> float:
    """Return the share of a matrix's update that rounding to `dtypes` would undo, measured along the update.

    It is the median over the matrices, since a few new embedding rows would outweigh all else in a sum.
    """
    shares = []
    for name, dtype in dtypes.items():
        if name in original and original[name].shape == saved[name].shape and saved[name].dim() > 1:
            before, after = (each[name].flatten()[:VALUES_COMPARED].float() for each in (original, saved))
            if (update := after - before).any():
                shares.append((after - after.to(dtype).float()) @ update / (update @ update))
    return float(torch.stack(shares).abs().median()) if shares else 0.0


def rewrite(shards: dict[Path, Tensors], dtypes: dict[str, torch.dtype], extra: Tensors) -> None:
    """Cast the shards' tensors, put `extra` into the last shard, and bring the index up to date."""
    last, size = max(shards), 0
    for file, shard in shards.items():
        tensors = {name: tensor.to(dtypes.get(name, tensor.dtype)) for name, tensor in shard.items()}
        tensors |= {name: tensor.contiguous() for name, tensor in extra.items() if file == last}
        size += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, f"{file}.new", metadata={"format": "pt"})  # The old file is still mapped.
        os.replace(f"{file}.new", file)
    if (file := last.parent / "model.safetensors.index.json").exists():
        index = json.loads(file.read_bytes())
        index["weight_map"] |= dict.fromkeys(extra, last.name)
        index["metadata"]["total_size"] = size
        file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def within(whole: dict[str, Any], trained: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a multimodal model, with that of its trained language model in it."""
    changes = {key: trained[key] for key in TRAINED_SETTINGS if key in trained}
    own = {key: value for key, value in changes.items() if key == "vocab_size" and key in whole}
    return whole | own | {"text_config": whole["text_config"] | changes}


def set_dtype(settings: dict[str, Any], dtype: str) -> None:
    for key, value in settings.items():
        if key in DTYPE_KEYS and value:
            settings[key] = dtype
        elif isinstance(value, dict):
            set_dtype(value, dtype)
