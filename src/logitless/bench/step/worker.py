"""A contender's process: `python worker.py PACKAGE` answers pickled calls from its standard input.

PACKAGE is the folder of the logitless to measure, which may be another release's. This benchmark takes the place of
that one's `logitless.bench`, so the modules that run here may use nothing else of logitless but its public names.
"""

import importlib
import importlib.util
import os
import pickle
import sys
from pathlib import Path


def import_package(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def serve(package: Path) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    here = Path(__file__).resolve().parent
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != here]
    import_package("logitless", package)
    import_package("logitless.bench", here.parent)
    calls = os.fdopen(0, "rb")
    while calls.peek(1):
        module, function, arguments = pickle.load(calls)
        pickle.dump(getattr(importlib.import_module(module), function)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
