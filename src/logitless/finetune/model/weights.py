"""A pretrained model's tensors as its checkpoint stores them. They are mapped, so only what is used is read."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from logitless.compat.loading import optional_file
from logitless.finetune.model.pretrained import Pretrained

Tensors = dict[str, torch.Tensor]

CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
READ_ERRORS = (OSError, SafetensorError, RuntimeError)
VALUES_IN_A_FINGERPRINT = 64


def tensor_files(source: Pretrained) -> dict[str, str]:
    """Map each tensor's name to its file's. From the hub, a sharded model's index is all that is downloaded."""
    try:
        for name in CHECKPOINTS:
            if file := optional_file(source.location, name, source.revision):
                return read_index(file) if name.endswith(".json") else dict.fromkeys(keys_of(file), name)
    except READ_ERRORS as error:
        raise source.refusal(error) from error
    return {}


def stored_tensors(source: Pretrained) -> Tensors:
    tensors: Tensors = {}
    try:
        for name in sorted(set(tensor_files(source).values())):
            file = source.file(name)
            tensors |= load_pickled(file) if file.endswith(".bin") else load_file(file)
    except READ_ERRORS as error:
        raise source.refusal(error) from error
    return tensors


def fingerprint(source: Pretrained) -> str:
    """Tell models apart by their config and some values of every tensor, wherever their folders have been moved."""
    architecture = read_architecture(source)
    architecture.pop("transformers_version", None)
    return checksum_of(stored_tensors(source), zlib.crc32(json.dumps(architecture, sort_keys=True).encode()))


def checksum_of(tensors: Tensors, checksum: int = 0) -> str:
    for name, tensor in sorted(tensors.items()):
        values = tensor.flatten()[:: max(1, tensor.numel() // VALUES_IN_A_FINGERPRINT)].contiguous()
        checksum = zlib.crc32(name.encode() + bytes(values.view(torch.uint8).tolist()), checksum)
    return f"{checksum:08x}"


def read_architecture(source: Pretrained) -> dict[str, Any]:
    return json.loads(Path(source.file("config.json")).read_bytes())


def read_index(file: str) -> dict[str, str]:
    try:
        return dict(json.loads(Path(file).read_text())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise OSError(f"{file} is not an index of shards: {error!r}") from error


def load_pickled(file: str) -> Tensors:
    try:
        return dict(torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), weights_only=True))
    except OSError:
        raise
    except Exception as error:  # Unpickling damaged bytes can end in any error.
        raise OSError(f"{file} is damaged, or holds more than tensors ({type(error).__name__}).") from error


def keys_of(file: str) -> list[str]:
    if file.endswith(".bin"):
        return list(load_pickled(file))
    with safe_open(file, "pt") as weights:
        return list(weights.keys())
