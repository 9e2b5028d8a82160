"""LLaMA-Factory: `python -m logitless.integrations.llama_factory train CONFIG.yaml`, in place of `llamafactory-cli`."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

from logitless.compat import wrapping
from logitless.hf.layers.kinds import KINDS
from logitless.integrations.switches import check_options, switch_on
from logitless.integrations.trainer import replace_liger

_MODULE = "logitless.integrations.llama_factory"
_options: dict[str, Any] = {}


def main() -> None:
    if sys.argv[1:2] != ["train"]:
        sys.exit(f"usage: python -m {_MODULE} train CONFIG.yaml [KEY=VALUE ...]")
    if find_spec("llamafactory") is None:
        sys.exit("logitless: LLaMA-Factory is not installed in this environment: pip install llamafactory")
    install()
    if "LOCAL_RANK" in os.environ:
        del sys.argv[1]
        wrapping.require("llamafactory.train.tuner", "run_exp").run_exp()
        return
    # For several processes its launcher hands torchrun its own `__file__`, which would run without the patch.
    launcher = wrapping.require("llamafactory.launcher", "launch")
    if "__file__" not in launcher.launch.__code__.co_names:
        raise wrapping.moved("llamafactory", "its launcher no longer starts the ranks from its own file")
    launcher.__file__ = f"-m {_MODULE} train"
    launcher.launch()


def install() -> None:
    """Make LLaMA-Factory patch the models that it loads in this process. For scripts that call `run_exp`."""
    is_enabled = wrapping.require("llamafactory.extras.misc", "is_env_enabled").is_env_enabled
    for name in filter(is_enabled, ("USE_V1", "USE_MCA")):
        _refuse(f"{name}={os.environ[name]}")
    loader = wrapping.require("llamafactory.model.loader", "init_adapter", "apply_liger_kernel")
    parser = wrapping.require("llamafactory.hparams.parser", "check_version")
    tuner = wrapping.require("llamafactory.train.tuner", wrapping.RAY_ENTRY, "read_args")
    wrapping.wrap_once(tuner, "read_args", _taking_options)
    wrapping.wrap_once(loader, "init_adapter", _patching)
    loader.apply_liger_kernel = lambda *args, **kwargs: None
    wrapping.wrap_once(parser, "check_version", _without_liger)
    setattr(tuner, wrapping.RAY_ENTRY, lambda *args, **kwargs: _refuse("USE_RAY"))
    replace_liger()


def _refuse(setting: str) -> NoReturn:
    raise ValueError(f"logitless does not support {setting}, under which LLaMA-Factory would train without the patch")


def _taking_options(read_args: Callable[..., Any]) -> Callable[..., Any]:
    """Take the config's `logitless` key, which LLaMA-Factory would refuse, as the options of `patch`."""

    def read(*args: Any, **kwargs: Any) -> Any:
        global _options
        config = read_args(*args, **kwargs)
        _options = check_options(config.get("logitless") if isinstance(config, dict) else None)
        replace_liger(**_options)  # With `use_liger_kernel`, Trainer patches the model again.
        return {key: config[key] for key in config if key != "logitless"} if isinstance(config, dict) else config

    return read


def _patching(init_adapter: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(init_adapter)
    wrapping.require_parameters("llamafactory", init_adapter, "model_args", "finetuning_args")

    def adapt_and_patch(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        model, tuning = init_adapter(*args, **kwargs), given["finetuning_args"]
        stage = "ASFT" if getattr(tuning, "use_asft_loss", False) else tuning.stage
        reason = f"LLaMA-Factory's {stage} stage computes its loss from the logits"
        switches = dict.fromkeys(KINDS, given["model_args"].enable_liger_kernel)
        switches["fused_linear_cross_entropy"] = stage in ("pt", "sft")
        switch_on(model, switches, why_no_head=reason, options=_options)
        return model

    return adapt_and_patch


def _without_liger(check_version: Callable[..., None]) -> Callable[..., None]:
    def check(requirement: str, *args: Any, **kwargs: Any) -> None:
        if not requirement.startswith("liger-kernel"):
            check_version(requirement, *args, **kwargs)

    return check


if __name__ == "__main__":
    main()
