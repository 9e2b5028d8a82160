"""The names of the kernels that the source launches."""

import re
from pathlib import Path

import logitless.kernels


def launched_kernels(hopper=True):
    paths = Path(logitless.kernels.__file__).parent.glob("*/*.py")
    sources = "".join(
        path.read_text() for path in paths if hopper or path.stem not in ("exp_matmul", "target_shift", "fp8")
    )
    names = set(re.findall(r"\b_\w+(?=\[\()|(?<=launch\()_\w+", re.sub(r"\(\s+", "(", sources)))
    return {name for name in names if hopper or not name.endswith("_to_fp8")}
