"""The package's shape: what it imports, and in which direction."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import logitless

ROOT = Path(logitless.__file__).parent
# A part may import from lower layers only.
LAYERS = {
    "compat": -1,
    "kernels": 0,
    "ops": 1,
    "losses": 1.5,
    "hf": 2,
    "integrations": 3,
    "finetune": 3,
    "bench": 3,
    "env": 3,
    "liger": 4,
    "cli": 4,
    "migration": 4,
}
# Where other libraries' private names may stand. The migration's are our own old ones.
FENCE = ("compat/", "hf/peft.py", "hf/trainers/trl/", "migration.py")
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
            upward = package == "logitless" and other != part and LAYERS.get(other, -2) >= LAYERS[part]
            if (
                upward
                or (package == "triton" and part != "kernels")
                or (package == "transformers" and 0 <= LAYERS[part] < 2)
            ):
                wrong.append(f"{path.relative_to(ROOT)} imports {package}.{other}")
    assert not wrong


def test_the_head_and_the_layers_never_import_each_other():
    for one, other in (("head", "layers"), ("layers", "head")):
        paths = [path for path in SOURCES if path.relative_to(ROOT).parts[1:2] == (one,)]
        crossing = [(path, name) for path in paths for name in imports(path) if name[:3:2] == ["logitless", other]]
        assert len(paths) > 20 and not crossing


def test_no_import_of_ours_hides_in_a_string():
    """A package's own lazy names aside, which spare `import logitless` the import of transformers."""
    for path in SOURCES:
        part = path.relative_to(ROOT).parts[0]
        assert set(re.findall(r"import_module\(\s*f?\"logitless\.(\w+)", path.read_text())) <= {part}, path


def suffixes_in(node):
    """List the strings that only end a name, as in `f"{prefix}_loss"`."""
    if isinstance(node, ast.JoinedStr):
        return node.values[1:]
    return node.args if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "removesuffix" else []


def private_names(path):
    """Yield what the file takes from other libraries under a private name: attributes, strings and imports."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    suffixes = {each for node in nodes for each in suffixes_in(node)}
    for node in (node for node in nodes if node not in suffixes):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            yield node.value
    yield from (part for name in imports(path) if name[0] != "logitless" for part in name)


def our_names():
    for node in (node for path in ROOT.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", None) == "self" else ""


def test_other_libraries_private_names_stay_behind_the_fence():
    allowed = {*our_names(), "_asdict", "_fields", "_make", "_replace"}  # A named tuple's are public.
    wrong = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in SOURCES
        if not path.relative_to(ROOT).as_posix().startswith(FENCE)
        for name in private_names(path)
        if re.match("_[a-zA-Z]", name) and name not in allowed and not name.startswith("_logitless")
    }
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
