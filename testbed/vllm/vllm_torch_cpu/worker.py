"""A worker for ``--worker-cls`` that imitates two things which vLLM does only on a GPU."""

import importlib
import sys

import torch
from vllm.device_allocator import DEFERRABLE_TAGS, AllocationData
from vllm.v1.worker.cpu_worker import CPUWorker

sys.modules["vllm.cumem_allocator"] = None  # The compiled part needs CUDA, and is optional.
CuMemAllocator = importlib.import_module("vllm.device_allocator.cumem").CuMemAllocator


class GpuLikeWorker(CPUWorker):
    """Records sleep in vLLM's allocator, and dies if it computes with memory that is asleep."""

    def sleep(self, level=1):
        CuMemAllocator.instance = allocator = CuMemAllocator()
        for address, tag in enumerate(DEFERRABLE_TAGS):
            allocator.pointer_to_data[address] = AllocationData((0, 0, 0, 0), tag, is_asleep=True)
        if level == 2:
            with torch.inference_mode():
                for parameter in self.get_model().parameters():
                    parameter.normal_()

    def wake_up(self, tags=None):
        for allocation in _allocations():
            if tags is None or allocation.tag in tags:
                allocation.is_asleep = False

    def execute_model(self, scheduled):
        if scheduled.total_num_scheduled_tokens and any(a.is_asleep for a in _allocations()):
            raise RuntimeError("illegal memory access")
        return super().execute_model(scheduled)

    def claim_to_balance_experts(self, enabled):
        """Set the flag of --enable-eplb, which vLLM refuses on a CPU. Call it by RPC."""
        self.vllm_config.parallel_config.enable_eplb = enabled


def _allocations():
    return CuMemAllocator.instance.pointer_to_data.values() if CuMemAllocator.instance else ()
