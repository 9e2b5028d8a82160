"""Starting ranks on the loopback interface, and comparing a patched run with the stock one."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import time
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from tests.engines import rank
from tests.hf import tiny

ROOT = Path(__file__).parents[2]
# Relative errors of the losses and of each weight's update. With 16-bit products the stock run is the coarser one:
# it rounds its logits.
TOLERANCES = {"fp32": (2e-5, 1e-4), "fp16": (1e-3, 1e-2), "bf16": (3e-3, 5e-2)}
HANG_SECONDS = 240
_VARIANTS = "stock", "patched"
_outcomes = {}


class RankFailedError(AssertionError):
    pass


def environment(device):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": device}


def is_before(version):
    return Version(metadata.version("transformers")) < Version(version)


def skip_deepspeed_with_lora_where_broken(engine):
    if engine.startswith("zero") and is_before("5"):
        pytest.skip("stock fails too: DeepSpeed drops this Trainer's empty parameter group, and its scheduler does not")


def _context(device):
    if device == "cuda":
        return multiprocessing.get_context("spawn")  # Importing DeepSpeed starts CUDA, which does not survive a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.engines.preload"])
    return context


def run(job, folder):
    """Run a list of (loop, case, variant) in one set of new ranks. Returns each entry's results on every rank."""
    loop = job[0][0]
    folder.mkdir(exist_ok=True)
    (folder / "job").write_bytes(pickle.dumps(job))
    arguments = [(folder, index, loop.ranks, loop.device) for index in range(loop.ranks)]
    processes = [_context(loop.device).Process(target=rank.main, args=each, daemon=True) for each in arguments]
    with pytest.MonkeyPatch.context() as patcher:
        for name, value in environment(loop.device).items():
            patcher.setenv(name, value)
        for process in processes:
            process.start()
    try:
        codes = _wait(processes, folder)
    finally:
        for process in processes:
            process.kill()
            process.join()
    if codes != [0] * loop.ranks:
        raise RankFailedError(failure(folder) or f"exit codes {codes}\n{(folder / 'log-0').read_text()[-4000:]}")
    return results(folder, loop.ranks)


def _wait(processes, folder):
    """Until all have ended, one has failed, or they hang. Each finished run adds a file to the folder."""
    while True:
        codes = [process.exitcode for process in processes]
        running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
        if any(codes) or not running or time.time() > folder.stat().st_mtime + HANG_SECONDS:
            return codes
        multiprocessing.connection.wait(running, timeout=1)


def failure(folder):
    """The first error. The later ones only say that a rank has gone."""
    return next(filter(None, map(Path.read_text, sorted(folder.glob("error-*"), key=os.path.getmtime))), None)


def results(folder, ranks):
    """For each entry of the job that all ranks finished, every rank's result."""
    entries = range(len(list(folder.glob("done-*"))))
    return [[torch.load(folder / f"result-{number}-{index}") for index in range(ranks)] for number in entries]


def stock_and_patched(request):
    """Both runs of a test that is parametrised by `loop` and `case`. One launch serves all of a loop's selected cases.

    A failure belongs to the case that was running, and the cases after it get a new launch.
    """
    if request.node not in _outcomes:
        loop, items = request.node.callspec.params["loop"], request.session.items
        later = [item for item in items[items.index(request.node) :] if item.function is request.function]
        tests = [item for item in later if item.callspec.params["loop"] == loop]
        folder, error = request.getfixturevalue("tmp_path"), None
        try:
            run([(loop, test.callspec.params["case"], variant) for test in tests for variant in _VARIANTS], folder)
        except RankFailedError as failed:
            error = failed
        found = results(folder, loop.ranks)
        outcomes = list(zip(found[::2], found[1::2], strict=False))
        if error:
            outcomes = [*outcomes[: len(tests) - 1], error]
        _outcomes.update(zip(tests, outcomes, strict=False))
    if isinstance(outcome := _outcomes.pop(request.node), RankFailedError):
        raise outcome
    return outcome


def assert_same_training(got, want, precision):
    """Returns the largest error of any weight's update."""
    loss_tolerance, update_tolerance = TOLERANCES[precision]
    errors = []
    for mine, stock in zip(got, want, strict=True):
        assert mine["losses"] == pytest.approx(stock["losses"], rel=loss_tolerance)
        error, name = tiny.largest_error(mine["update"], stock["update"])
        assert error < update_tolerance, f"the update of {name} is off by {error:.1e}"
        errors.append(error)
    return max(errors)


def assert_fused(got, route):
    for result in got:
        assert (result["fused_calls"], result["route"]) == (result["calls"], route)
        assert set() < result["layers"] == set(result["layer_calls"]), result["layer_fallbacks"]
        assert (result["layer_route"] == "triton") == (route != "torch")


def label(request, engine, case, device):
    """Name this test's row in the table of what works. The properties travel in pytest's JUnit report."""
    versions = {name: _version(name) for name in ("torch", "transformers", "accelerate", "peft", "deepspeed")}
    if device == "cuda":
        versions["triton"] = _version("triton")
    request.node.user_properties += [
        ("engine", engine),
        ("case", case),
        ("hardware", torch.cuda.get_device_name() if device == "cuda" else "CPU"),
        *((f"version of {name}", version) for name, version in versions.items() if version),
    ]


def _version(name):
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def check(request, loop, case, route="torch", reference=None):
    """The patched model trains as the stock one does, and every one of its calls is fused."""
    label(request, loop.name, case.name, loop.device)
    want, got = run([(reference or loop, case, "stock"), (loop, case, "patched")], request.getfixturevalue("tmp_path"))
    _compare(request, got, want, loop, route)


def check_in_one_launch(request, loop, case, route="torch"):
    """As `check`, in the launch that this test shares with its loop's other cases."""
    label(request, loop.name, case.name, loop.device)
    want, got = stock_and_patched(request)
    _compare(request, got, want, loop, route)


def _compare(request, got, want, loop, route):
    request.node.user_properties.append(("error", assert_same_training(got, want, loop.precision)))
    assert_fused(got, route)
