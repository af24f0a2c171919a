"""Runs vLLM's CUDA wheel on a CPU, for tests.

The platform, scheduler, prefix cache, workers, models, loaders and server are vLLM's own. The C++
kernels that the wheel lacks are written here in torch, for eager mode and without top-k, top-p or
FP8. As real back ends do after loading, REPACK=experts reorders the experts in place, and
REPACK=all also takes the other matrices out of their layers.
"""


def register():
    return "vllm_torch_cpu.platform.TorchCpuPlatform"
