"""Compiles a call for a GPU other than Hopper, and checks what comes of it."""

from tests.emulation import GPUS
from tests.offline import in_compiler


def compiled_for(gpu, launch, *args):
    """`launch` takes the GPU's limits after `args`."""
    major, minor = GPUS[gpu].capability
    return in_compiler(launch, *args, GPUS[gpu], capability=10 * major + minor)


def assert_fit(gpu, kernels):
    """All fit the shared memory, and those that loop over products spill nothing there."""
    assert all(kernel.shared_bytes <= GPUS[gpu].shared_bytes for kernel in kernels)
    spills = [kernel.spills_in_a_loop for kernel in kernels if kernel.inner_loops()]
    assert spills and max(spills) == 0
