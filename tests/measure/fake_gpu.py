"""Stands in for CUDA's graphs, events and clock, so that the timing code runs on a CPU with known durations."""

import time
from types import SimpleNamespace

import torch


class FakeGpu:
    """One stream. The host and the GPU each have a clock, in microseconds; a launch costs the host `launch_us`."""

    def __init__(self, monkeypatch, launch_us=0.0):
        self.host_us = self.busy_until_us = 0.0
        self.launch_us = launch_us
        self.capturing = None
        self.free_bytes, self.cached_bytes = 2**36, 0  # the allocator keeps the second, and no tensor uses it
        self._answers = {}
        fakes = {
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda enable_timing: _Event(self),
            "synchronize": self.synchronize,
            "reset_peak_memory_stats": lambda: None,
            "memory_allocated": lambda: 2**20,
            "memory_reserved": lambda: 2**20 + self.cached_bytes,
            "mem_get_info": lambda: (self.free_bytes, 2**37),
            "empty_cache": self.empty_cache,
            "max_memory_allocated": lambda: 3 * 2**20,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(time, "perf_counter", lambda: self.host_us / 1e6)

    def launch(self, duration_us, effect=lambda: None):
        self.host_us += self.launch_us
        if self.capturing is None:
            self.execute(duration_us, effect)
        else:
            self.capturing.append((duration_us, effect))
            effect()  # PyTorch's own operations on its result are not simulated, and run now

    def execute(self, duration_us, effect):
        self.busy_until_us = max(self.busy_until_us, self.host_us) + duration_us
        effect()

    def remembered(self, function, *tensors):
        """Thousands of simulated launches need not each compute their answer."""
        key = tuple(x.numpy().tobytes() for x in tensors)
        if key not in self._answers:
            self._answers[key] = function(*tensors)
        return self._answers[key]

    def synchronize(self, device=None):
        if self.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.host_us = max(self.host_us, self.busy_until_us)

    def empty_cache(self):
        """PyTorch frees nothing while it captures."""
        if self.capturing is None:
            self.free_bytes, self.cached_bytes = self.free_bytes + self.cached_bytes, 0

    def nvml(self):
        """Reports as utilisation the host's clock, so that a test can tell when it was asked."""
        return SimpleNamespace(present=True, utilisation_pct=lambda: self.host_us)


class _Graph:
    def __init__(self, gpu):
        self._gpu = gpu

    def capture_begin(self):
        self._launches = self._gpu.capturing = []

    def capture_end(self):
        self._gpu.capturing = None

    def replay(self):
        self._gpu.host_us += self._gpu.launch_us
        for launch in self._launches:
            self._gpu.execute(*launch)


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self):
        self.at_us = max(self._gpu.busy_until_us, self._gpu.host_us)

    def synchronize(self):
        self._gpu.host_us = max(self._gpu.host_us, self.at_us)

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1e3
