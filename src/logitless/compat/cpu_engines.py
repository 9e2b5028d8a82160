"""Let FSDP and DeepSpeed run on CPU processes, so that a config can be tried before it is sent to GPUs.

Both work over gloo, but without an accelerator accelerate ignores a request for either, and says nothing.
"""

import os

import accelerate
from transformers import training_args


def allow_engines_on_cpu(with_deepspeed: bool) -> None:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    # Having been told of GPUs, Trainer asks them about bf16, which every CPU can emulate.
    training_args.is_torch_bf16_gpu_available = lambda: True
    if with_deepspeed:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        import deepspeed

        # Otherwise the first collective spends minutes compiling a shared-memory op.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
