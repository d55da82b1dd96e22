"""The local memory of a call's kernels, where the compiler spills registers. The driver knows it for any kernel."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import torch

from fabench.measure.replay import Call

# From cuda.h
_KERNEL_NODE = 0
_LOCAL_SIZE_BYTES = 3
_NUM_REGS = 4
_FEWEST_REGISTERS = 16  # that a trace shows


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2"""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


def local_bytes(call: Call) -> dict[tuple[int, ...], int]:
    """Per thread, by a launch's grid, block and registers, which a trace also gives. `call` must be capturable."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    driver, handle, count = ctypes.CDLL("libcuda.so.1"), c_void_p(graph.raw_cuda_graph()), c_size_t()
    driver.cuGraphGetNodes(handle, None, byref(count))
    nodes = (c_void_p * count.value)()
    driver.cuGraphGetNodes(handle, nodes, byref(count))
    sizes = {}
    for node in map(c_void_p, nodes):
        kind, launch, registers, size = c_int(-1), _KernelNode(), c_int(), c_int()
        driver.cuGraphNodeGetType(node, byref(kind))
        if kind.value != _KERNEL_NODE or driver.cuGraphKernelNodeGetParams_v2(node, byref(launch)):
            continue
        function = c_void_p(launch.function)
        if not function:
            driver.cuKernelGetFunction(byref(function), c_void_p(launch.kernel))
        asked = ((registers, _NUM_REGS), (size, _LOCAL_SIZE_BYTES))
        if not any(driver.cuFuncGetAttribute(byref(value), name, function) for value, name in asked):
            sizes[*launch.grid, *launch.block, max(_FEWEST_REGISTERS, registers.value)] = size.value
    return sizes
