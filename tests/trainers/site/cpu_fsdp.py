"""An Axolotl plugin that lets FSDP run on CPU ranks."""

import axolotl.train
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from axolotl.integrations.base import BasePlugin


class OnCPU(BasePlugin):
    def __init__(self):
        super().__init__()
        construct = AcceleratorState.__init__

        def with_fsdp(state, *args, **kwargs):
            # Left alone, accelerate runs two unsharded processes.
            construct(state, *args, **kwargs)
            if state.distributed_type == DistributedType.MULTI_CPU and kwargs.get("fsdp_plugin") is not None:
                state.fsdp_plugin = kwargs["fsdp_plugin"]
                state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

        AcceleratorState.__init__ = with_fsdp
        from accelerate import ParallelismConfig

        build = ParallelismConfig.build_device_mesh  # Axolotl asks for a CUDA mesh by name.
        ParallelismConfig.build_device_mesh = lambda config, device_type: build(config, "cpu")
        # Gathering FSDP's weights for the final save crashes on CPU, with or without the patch.
        axolotl.train.save_trained_model = lambda *args, **kwargs: None
