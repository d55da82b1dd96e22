"""Takes a call the way of a GPU other than Hopper."""

import pytest
import torch

from fused_mqa.common import devices
from tests.emulation import GPUS
from tests.offline import as_gpu, in_compiler


def with_tiles_of(gpu):
    """For the interpreter, or a GPU that multiplies as that one does. No call gives such tiles to wgmma."""
    if torch.cuda.is_available() and devices.limits(torch.device("cuda")).capability[0] not in (8, 12):
        pytest.skip("`make test-other-gpus` runs this")
    if torch.cuda.is_available() and devices.limits(torch.device("cuda")).shared_bytes < GPUS[gpu].shared_bytes:
        pytest.skip(f"needs the shared memory of an {gpu}")
    return as_gpu("portable", GPUS[gpu])


def compiled_for(gpu, launch, *args):
    """`launch` takes the GPU's limits after `args`."""
    major, minor = GPUS[gpu].capability
    return in_compiler(launch, *args, GPUS[gpu], capability=10 * major + minor)


def assert_fit(gpu, kernels):
    """All fit the shared memory, and those that loop over products spill nothing there."""
    assert all(kernel.shared_bytes <= GPUS[gpu].shared_bytes for kernel in kernels)
    spills = [kernel.spills_in_a_loop for kernel in kernels if kernel.inner_loops()]
    assert spills and max(spills) == 0
