"""Records a trainer's losses, gradients and patch reports, in whichever processes its own launcher starts.

Python imports this file at start-up. It imports nothing heavy, and acts on each library once that has been loaded.
"""

import atexit
import gc
import importlib.util
import os
import sys

SEEN = {"losses": [], "eval_losses": [], "gradients": [], "targets": []}
REPORTS = []
AFTER = {}


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in AFTER:
            return None
        action = AFTER.pop(name)
        spec = importlib.util.find_spec(name)
        AFTER[name] = action  # Libraries also look for a package without loading it.
        if spec is not None:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), action(module))
        return spec


def after(name):
    return lambda action: AFTER.setdefault(name, action)


def before(cls, name, action):
    original = getattr(cls, name)

    def method(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(cls, name, method)


@after("torch")
def watch_torch(torch):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def on_backward(loss, *args, **kwargs):
        if not SEEN["losses"]:
            SEEN["engines"] = engines(torch)
            SEEN["rank"] = os.environ.get("RANK", "0")
            atexit.register(save, torch)
        SEEN["losses"].append(loss.item())

    def on_step(optimizer, args, kwargs):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        found = {f"{index}": each.clone() for index, each in enumerate(gradients) if each is not None and each.numel()}
        if found:
            SEEN["gradients"].append(found)

    torch.manual_seed(0)  # Axolotl draws its adapters before it sets a seed.
    before(torch.Tensor, "backward", on_backward)
    register_optimizer_step_pre_hook(on_step)


def engines(torch):
    found = set()
    for each in gc.get_objects():
        if not issubclass(type(each), torch.nn.Module):
            continue
        name = type(each).__name__
        if name == "FullyShardedDataParallel":
            found.add(f"FSDP {each.sharding_strategy.name} use_orig_params={each._use_orig_params}")
        elif name == "DeepSpeedEngine":
            found.add(f"ZeRO-{int(each.zero_optimization_stage())} sequence_parallel={each.sequence_parallel_size}")
        elif name in ("DistributedDataParallel", "ModulesToSaveWrapper", "LoraModel") or name.startswith("Liger"):
            found.add(name)
    return found


def save(torch):
    SEEN["reports"] = [
        (each.fused_calls, each.fallbacks | each.layer_fallbacks, set(each.layer_calls), str(each)) for each in REPORTS
    ]
    torch.save(SEEN, os.path.join(os.environ["OBSERVED"], f"rank{SEEN['rank']}.pt"))


@after("logitless.hf.report")
def keep_reports(module):
    before(module.Report, "__post_init__", REPORTS.append)


@after("transformers.trainer_callback")
def watch_evaluation(module):
    def on_evaluate(handler, args, state, control, metrics, **kwargs):
        SEEN["eval_losses"].append(metrics["eval_loss"])

    before(module.CallbackHandler, "on_evaluate", on_evaluate)


@after("deepspeed")
def spare_deepspeed_its_build(deepspeed):
    # Otherwise the first collective on CPU spends minutes compiling a shared-memory op.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@after("arctic_training")
def watch_arctic(arctic):
    import torch
    from arctic_training.metrics import Metrics
    from arctic_training.optimizer import adam_factory
    from arctic_training.trainer import sft_trainer

    def on_record(metrics, key, value):
        if key == "loss/eval":
            SEEN["eval_losses"] += value

    adam_factory.FusedAdam = torch.optim.AdamW  # Likewise a build.
    before(Metrics, "record", on_record)
    before(
        sft_trainer, "to_device", lambda batch, device: SEEN["targets"].append(int((batch["shift_labels"] >= 0).sum()))
    )


sys.meta_path.insert(0, Finder())
