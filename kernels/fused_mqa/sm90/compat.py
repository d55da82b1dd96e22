"""What differs between releases of Gluon, and every use of one of its internals."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fused_mqa.common.compat import RELEASE

__all__ = [
    "COPIES_OPERANDS",
    "SHARED_SYMBOL",
    "async_load",
    "barrier",
    "descriptor_fields",
    "descriptor_of",
    "keep_alive",
    "reinterpret",
    "tma_load",
    "tma_store",
]

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
keep_alive = gl.shared_memory_descriptor._keep_alive
SHARED_SYMBOL = "global_smem"  # the name in PTX of all that Triton allocates
# From 3.9, each wgmma gets its own copy of an operand in registers. FP8 has P in two products at once.
COPIES_OPERANDS = gl.constexpr(RELEASE >= (3, 9))
# Whether a backward step at width 128 leaves registers for half of K. Under 3.9 it would spill.
SPARES_REGISTERS = gl.constexpr(RELEASE == (3, 6))


def descriptor_fields(like: TensorDescriptor, shape: list[int], strides: list[int]) -> dict[str, Any]:
    """`encoded` is where `common.compat` keeps what the driver made of them, for each address."""
    return like.__dict__ | {"shape": shape, "strides": strides, "encoded": {}}


def descriptor_of(fields: dict[str, Any], base: Tensor) -> TensorDescriptor:
    """Skips Triton's checks, which take as long as a short kernel. The driver makes its own of what is new."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**fields, "base": base}
    return descriptor
