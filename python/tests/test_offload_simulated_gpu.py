"""The order of a GPU's loads and kernels, on simulated streams. Nothing here runs on CUDA."""

import threading
from collections import deque
from contextlib import contextmanager, nullcontext

import pytest
import torch
from safetensors.torch import save_file

from lockstep._offload.checkpoint.listing import open_checkpoint
from lockstep._offload.memory import devices
from lockstep._offload.weight import SlotRequest, Weight

LOCK = threading.RLock()


class Stream:
    """Does its work in order, and only when something waits for it: the worst that CUDA may."""

    def __init__(self, device=None):
        self.work = deque()

    def record_event(self):
        event = Event(self)
        self.work.append(event.reach)
        return event

    def wait_event(self, event):
        self.work.append(event.synchronize)


class Event:
    def __init__(self, stream):
        self.stream, self.reached = stream, False

    def reach(self):
        self.reached = True

    def synchronize(self):
        with LOCK:
            while not self.reached:
                self.stream.work.popleft()()


@pytest.fixture
def compute(monkeypatch):
    """Simulate CUDA, and return the stream of the model's kernels."""
    default, current, copy = Stream(), threading.local(), torch.Tensor.copy_

    @contextmanager
    def on(stream):
        current.stream = stream
        yield
        del current.stream

    def current_stream(device=None):
        return getattr(current, "stream", default)

    def copy_later(into, source, non_blocking):
        current_stream().work.append(lambda: copy(into, source))

    cuda = {"Stream": Stream, "current_stream": current_stream, "stream": on, "device": nullcontext}
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(devices, "_PINNED_BUFFER_BYTES", 64)
    return default


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_sees_its_weight_though_the_next_takes_its_slot(tmp_path, compute, dtype):
    values = {name: torch.randn(7, 45) for name in "abc"}  # several pieces for each buffer
    save_file(values, tmp_path / "model.safetensors")
    gpu, seen = devices.GpuMemory(2048, torch.device("cpu")), {}
    for name, stored in open_checkpoint(tmp_path).items():
        weight = Weight(name, stored, dtype, gpu.slot_size(stored, dtype))
        slot = gpu.prepare(SlotRequest(weight, 512, transient=True))().tensor
        compute.work.append(lambda name=name, slot=slot: seen.update({name: slot.clone()}))
    compute.record_event().synchronize()
    expected = {name: value.to(dtype) for name, value in values.items()}
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)
