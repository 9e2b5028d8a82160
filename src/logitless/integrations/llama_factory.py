"""LLaMA-Factory: `python -m logitless.integrations.llama_factory train CONFIG.yaml`, in place of `llamafactory-cli`."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

from logitless.compat import wrapping as seams
from logitless.integrations.switches import LAYERS, switch_on
from logitless.integrations.trainer import replace_liger

_MODULE = "logitless.integrations.llama_factory"


def main() -> None:
    if sys.argv[1:2] != ["train"]:
        sys.exit(f"usage: python -m {_MODULE} train CONFIG.yaml [KEY=VALUE ...]")
    if find_spec("llamafactory") is None:
        sys.exit("logitless: LLaMA-Factory is not installed in this environment: pip install llamafactory")
    install()
    if "LOCAL_RANK" in os.environ:
        del sys.argv[1]
        seams.require("llamafactory.train.tuner", "run_exp").run_exp()
        return
    # For several processes its launcher hands torchrun its own `__file__`, which would run without the patch.
    launcher = seams.require("llamafactory.launcher", "launch")
    if "__file__" not in launcher.launch.__code__.co_names:
        raise seams.moved("llamafactory", "its launcher no longer starts the ranks from its own file")
    launcher.__file__ = f"-m {_MODULE} train"
    launcher.launch()


def install() -> None:
    """Make LLaMA-Factory patch the models that it loads in this process. For scripts that call `run_exp`."""
    is_enabled = seams.require("llamafactory.extras.misc", "is_env_enabled").is_env_enabled
    for name in filter(is_enabled, ("USE_V1", "USE_MCA")):
        _refuse(f"{name}={os.environ[name]}")
    loader = seams.require("llamafactory.model.loader", "init_adapter", "apply_liger_kernel")
    parser = seams.require("llamafactory.hparams.parser", "check_version")
    tuner = seams.require("llamafactory.train.tuner", "_ray_training_function")
    if getattr(loader.init_adapter, "patches_with_logitless", False):
        return
    loader.init_adapter = _patching(loader.init_adapter)
    loader.apply_liger_kernel = lambda *args, **kwargs: None
    parser.check_version = _without_liger(parser.check_version)
    tuner._ray_training_function = lambda *args, **kwargs: _refuse("USE_RAY")
    replace_liger()


def _refuse(setting: str) -> NoReturn:
    raise ValueError(f"logitless does not support {setting}, under which LLaMA-Factory would train without the patch")


def _patching(init_adapter: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(init_adapter)
    if not {"model_args", "finetuning_args"} <= signature.parameters.keys():
        raise seams.moved("llamafactory", f"init_adapter takes {', '.join(signature.parameters)}")

    @functools.wraps(init_adapter)
    def adapt_and_patch(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        model, tuning = init_adapter(*args, **kwargs), given["finetuning_args"]
        # The other stages, and ASFT, compute their losses from the logits.
        head = tuning.stage in ("pt", "sft") and not getattr(tuning, "use_asft_loss", False)
        layers = dict.fromkeys(LAYERS, given["model_args"].enable_liger_kernel)
        switch_on(model, {"fused_linear_cross_entropy": head, **layers})
        return model

    adapt_and_patch.patches_with_logitless = True  # type: ignore[attr-defined]
    return adapt_and_patch


def _without_liger(check_version: Callable[..., None]) -> Callable[..., None]:
    def check(requirement: str, *args: Any, **kwargs: Any) -> None:
        if not requirement.startswith("liger-kernel"):
            check_version(requirement, *args, **kwargs)

    return check


if __name__ == "__main__":
    main()
