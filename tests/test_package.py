"""The package's shape: what it imports, and in which direction."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import logitless

ROOT = Path(logitless.__file__).parent
# A part may import from lower layers only.
LAYERS = {
    "kernels": 0,
    "losses": 0,
    "ops": 1,
    "hf": 2,
    "integrations": 3,
    "finetune": 3,
    "bench": 3,
    "env": 3,
    "liger": 4,
    "cli": 4,
}
SOURCES = [path for path in sorted(ROOT.rglob("*.py")) if path.relative_to(ROOT).parts[0].removesuffix(".py") in LAYERS]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_every_part_has_a_layer():
    parts = {path.stem for path in ROOT.iterdir() if not path.name.startswith("__") and path.name != "py.typed"}
    assert parts <= set(LAYERS)


def test_imports_run_one_way():
    wrong = []
    for path in SOURCES:
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, other, *_ in ([*name, ""] for name in imports(path)):
            upward = package == "logitless" and other != part and LAYERS.get(other, -1) >= LAYERS[part]
            if (
                upward
                or (package == "triton" and part != "kernels")
                or (package == "transformers" and LAYERS[part] < 2)
            ):
                wrong.append(f"{path.relative_to(ROOT)} imports {package}.{other}")
    assert not wrong


def test_no_modules_import_each_other():
    """Imports inside functions count too. A package counts only where a name is taken from its `__init__`."""
    paths = {("logitless", *path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    paths = {name[:-1] if name[-1] == "__init__" else name: path for name, path in paths.items()}
    graph = {}
    for name, path in paths.items():
        found = (tuple(each) if tuple(each) in paths else tuple(each[:-1]) for each in imports(path))
        graph[name] = {each for each in found if each in paths and each != name}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths) > 100


def test_the_loss_needs_only_torch():
    program = """
import sys
for name in ("transformers", "triton", "peft", "rich", "yaml", "matplotlib"):
    sys.modules[name] = None
import torch, logitless
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
print(logitless.linear_cross_entropy(torch.zeros(2, 4), torch.zeros(8, 4), torch.tensor([1, 2])).exp().round().item())
logitless.patch
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "8.0\n" and "logitless.patch needs transformers" in done.stderr, done.stderr


def test_public_names():
    assert all(getattr(logitless, name) for name in logitless.__all__)
    with pytest.raises(AttributeError, match="'pach'"):
        logitless.pach  # noqa: B018


def test_collecting_the_tests_leaves_the_hub_online():
    """Some tests download a model, and a warm cache would hide that they no longer can."""
    constants = pytest.importorskip("huggingface_hub.constants")
    assert not constants.HF_HUB_OFFLINE or {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"} & set(os.environ)
