"""vLLM's CPU platform, with kernels in torch."""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from vllm_torch_cpu import batches, layers


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        for name in "gelu_new", "gelu_fast", "gelu_quick":  # looked up, but never called
            setattr(torch.ops._C, name, None)
        for module in batches, layers:
            for name in module.__all__:
                setattr(torch.ops._C, name, getattr(module, name))

    @classmethod
    def uses_standalone_cpu_model_runner(cls):  # the runner that Arm uses: it needs no Triton
        return True

    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch.object(cls, "get_cpu_architecture", return_value=CpuArchEnum.OTHER):
            super().check_and_update_config(config)  # which demands triton-cpu on x86
        config.compilation_config.custom_ops = ["none"]  # forward_native everywhere
