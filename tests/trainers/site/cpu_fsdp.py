"""An Axolotl plugin that lets FSDP run on CPU ranks, in the way that `logitless train` does."""

from unittest import mock

import torch.distributed as dist
from axolotl.integrations.base import BasePlugin
from torch.distributed.device_mesh import init_device_mesh

from logitless.compat.cpu_engines import allow_engines_on_cpu


def mesh_on_cpu(device_type, *sizes, **names):
    return init_device_mesh("cpu", *sizes, **names)


class OnCPU(BasePlugin):
    def register(self, cfg):
        allow_engines_on_cpu(with_deepspeed=False)
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        mock.patch("torch.distributed.device_mesh.init_device_mesh", mesh_on_cpu).start()
        # With or without the patch, FSDP cannot gather its weights on a CPU.
        mock.patch("axolotl.train.save_trained_model").start()
