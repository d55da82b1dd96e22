"""Compiles kernels for a GPU that the machine need not have, and reads what ptxas made of them."""

import functools
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from fused_mqa.common import devices
from fused_mqa.dispatch import plan_cache

# Spills are a fault under the release that the kernels were tuned on; under others, only inside a loop.
TUNED_ON_THIS_TRITON = importlib.metadata.version("triton").startswith("3.6.")
A100 = devices.Limits(capability=(8, 0), sms=108, shared_bytes=166_912, l2_bytes=40 << 20)


@dataclass
class Compiled:
    name: str
    shared_bytes: int
    log: str
    sass: list[tuple[int, str]]
    grid: tuple[int, ...] = ()
    arguments: tuple = ()
    """With each tensor as its type, shape and strides."""

    @property
    def spill_bytes(self):
        return sum(int(n) for n in re.findall(r"(\d+) bytes spill", self.log))

    @property
    def static_bytes(self):
        """The shared memory that inline PTX declares, beside Triton's `shared_bytes`."""
        return sum(int(n) for n in re.findall(r"(\d+) bytes smem", self.log))

    @property
    def serialised(self):
        return "serialized" in self.log

    @property
    def spills_in_a_loop(self):
        return max(sum("LDL" in line or "STL" in line for line in loop) for loop in self.inner_loops())

    def inner_loops(self):
        """The instructions of each innermost loop that multiplies matrices."""
        loops = {}
        for end, text in self.sass:
            jump = re.search(r"BRA.*0x([0-9a-f]+)", text)
            if jump and (start := int(jump[1], 16)) < end:
                body = [line for address, line in self.sass if start <= address <= end]
                if any("MMA" in line for line in body) and not any("EXIT" in line for line in body):
                    loops[start, end] = body
        return [body for (a, b), body in loops.items() if sum(a <= c and d <= b for c, d in loops) == 1]


def _stand_in_driver(capability, on_launch):
    """What Triton asks of a GPU. A launch runs nothing, and goes to `on_launch(handle, grid, arguments)`."""
    from triton.backends.compiler import GPUTarget

    class Launcher:
        def __init__(self, source, metadata):
            self.launch_cooperative_grid, self.launch_pdl = metadata.launch_cooperative_grid, metadata.launch_pdl

        def __call__(self, x, y, z, stream, handle, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            on_launch(handle, (x, y, z), arguments)

        def launch(self, x, y, z, stream, handle, cooperative, pdl, global_scratch, profile_scratch, *rest):
            """The C function behind Triton 3.6's launcher."""
            assert (cooperative, pdl) == (self.launch_cooperative_grid, self.launch_pdl)
            self(x, y, z, stream, handle, *rest)

    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps one cache for each device
        get_current_stream=lambda device: 0,
        launcher_cls=Launcher,
        utils=SimpleNamespace(
            # The module, the kernel's handle, its registers and spills, and the most threads that it can have.
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
        ),
    )


_dispatched = {}  # for each handle, Triton's function and the options that it was compiled with
_kernels = {}
_launches = []
addresses = []  # for each launch, all its arguments as the driver gets them


def _check_launch(handle, grid, arguments):
    """Whatever way a launch took, it must run the code that Triton's own dispatch picks for its arguments."""
    function, options = _dispatched[handle]
    addresses.append([x for argument in arguments for x in _flat(argument)])
    if any(type(x) is list for x in arguments):  # a replay's, which tell no types
        _launches.append((_kernels[handle], grid, ()))
        return
    kernel = function.run(*arguments, grid=grid, warmup=True, **options)
    assert kernel.function is handle, f"{kernel.name} ran code that was compiled for other arguments"
    assert kernel.metadata.enable_fp_fusion and options["enable_fp_fusion"]
    assert all(type(size) is int for size in grid)
    for descriptor in arguments:
        if hasattr(descriptor, "block_shape"):
            descriptor.__post_init__()  # Triton's checks of a TMA descriptor
    _launches.append((kernel, grid, tuple(map(_without_addresses, arguments))))


def _flat(x):
    if isinstance(x, tuple | list):
        return [leaf for part in x for leaf in _flat(part)]
    if hasattr(x, "block_shape"):
        return [x.base.data_ptr(), *x.shape, *x.strides]
    return [x.data_ptr() if hasattr(x, "data_ptr") else getattr(x, "value", x)]


def _without_addresses(x):
    if isinstance(x, tuple):
        return tuple(map(_without_addresses, x))
    if hasattr(x, "block_shape"):
        return _without_addresses(x.base), *x.shape, *x.strides, *x.block_shape
    return (x.dtype, *x.shape, *x.stride(), x.data_ptr() % 64) if hasattr(x, "data_ptr") else repr(x)


@contextmanager
def compiling(capability=90):
    """Inside, a call on CPU tensors takes a GPU's way as far as the driver. Yields the list of launches.

    The process must not have TRITON_INTERPRET set; `in_compiler` gives such a process.
    """
    import triton

    triton.runtime.driver.set_active(_stand_in_driver(capability, _check_launch))
    run = triton.JITFunction.run

    def dispatch(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        launch = kernel[(*grid, 1, 1)[:3]]  # which loads it
        _dispatched[kernel.function], _kernels[kernel.function] = (self, options), kernel
        if not warmup:
            launch(*args)
        return kernel

    _launches.clear()
    with mock.patch.object(triton.JITFunction, "run", dispatch):
        yield _launches


def as_gpu(path="hopper", limits=devices.H100):
    plan_cache.clear()
    return mock.patch.multiple(devices, choose_path=lambda *_, **__: path, limits=lambda _: limits)


@functools.cache
def inspect(kernel):
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    ptx = kernel.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [get_ptxas(kernel.metadata.target.arch).path, "-v", f"--gpu-name={target}", source, "-o", binary]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", binary], text=True)
    sass = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    return Compiled(kernel.name, kernel.metadata.shared, log, sass)


_compiler = None


def in_compiler(launch, *args, capability=90):
    """Calls the module-level function `launch(*args)` under `compiling`, and returns a `Compiled` per launch.

    It runs in a second process, since Triton picks interpreter or compiler once, on import.
    """
    global _compiler
    if _compiler is None:
        _compiler = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        job = _compiler.submit(_compile, launch.__code__.co_filename, launch.__name__, args, capability)
    return job.result()


def _compile(path, name, args, capability):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    try:
        with compiling(capability) as launches:
            getattr(module, name)(*args)
    except Exception as error:  # Triton's errors do not survive pickling
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
    return [replace(inspect(kernel), grid=grid, arguments=arguments) for kernel, grid, arguments in launches]
