from contextlib import closing

import pytest

from logitless.bench.step.process import Process, ProcessFailed


@pytest.fixture
def package(tmp_path):
    """A logitless that imports at once, prints, and has a benchmark of its own which must not run."""
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "__init__.py").write_text("print('noise', flush=True)")
    return tmp_path


def test_this_benchmark_runs_on_the_other_package(package, capfd):
    with closing(Process(package)) as process:
        assert list(process.result(process.submit("jobs.choose_jobs", ["1b"]), None)) == ["llama1b-full"]
    assert "noise" in capfd.readouterr().err


def test_a_process_that_dies_fails_this_call_and_the_next(package):
    (package / "__init__.py").write_text("import os; os._exit(7)")
    with closing(Process(package)) as process:
        for _ in range(2):
            with pytest.raises(ProcessFailed, match="status 7"):
                process.result(process.submit("jobs.choose_jobs", ["1b"]), None)


def test_a_process_that_hangs_is_stopped(package):
    (package / "__init__.py").write_text("import threading; threading.Event().wait()")
    with closing(Process(package)) as process:
        with pytest.raises(ProcessFailed, match=r"stopped after 0\.1 s"):
            process.result(process.submit("jobs.choose_jobs", ["1b"]), 0.1)
        assert process.child.wait() != 0
