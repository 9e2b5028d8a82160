"""Call functions in a contender's own process. Liger patches whole classes, and a crash must cost only one row."""

import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

WORKER = Path(__file__).with_name("worker.py")
THIS_PACKAGE = Path(__file__).parents[2]


class ProcessFailed(Exception):
    """The process died, or was stopped at its time limit."""


class Process:
    def __init__(self, package: Path | None) -> None:
        """`package` is the folder of the logitless to import there, if not this one."""
        command = [sys.executable, str(WORKER), str(package or THIS_PACKAGE)]
        self.child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.thread = ThreadPoolExecutor(1)

    def submit(self, function: str, *arguments: Any) -> Future[Any]:
        """Start `module.function` of this package once the earlier calls have ended. Named, so as not to import it."""
        module, name = f"{__package__}.{function}".rsplit(".", 1)
        return self.thread.submit(self._exchange, pickle.dumps((module, name, arguments)))

    def result(self, call: Future[Any], timeout: float | None) -> Any:
        if not wait([call], timeout).done:
            self.child.kill()
            raise ProcessFailed(f"stopped after {timeout:g} s")
        return call.result()

    def close(self) -> None:
        self.child.kill()  # It holds nothing to save, and an orderly exit from CUDA takes seconds.
        self.child.wait()
        self.thread.shutdown(cancel_futures=True)
        self.child.stdout.close()
        with suppress(BrokenPipeError):
            self.child.stdin.close()

    def _exchange(self, request: bytes) -> Any:
        try:
            self.child.stdin.write(request)
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise ProcessFailed(f"its process ended with status {self.child.wait()}") from error
