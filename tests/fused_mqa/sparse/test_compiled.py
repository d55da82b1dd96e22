"""What the sparse kernels compile to, read without a GPU."""

import pytest

from fused_mqa import sparse_attention
from fused_mqa.common import devices
from tests.emulation import GPUS
from tests.fused_mqa.sparse.cases import CASES, Call
from tests.offline import as_gpu, in_compiler

pytestmark = pytest.mark.long


def attend(name, path, limits=devices.H100):
    call = Call(CASES[name], "cpu")
    with as_gpu(path, limits):
        sparse_attention(**call.keywords, num_splits=call.case.splits, return_softmax_lse=True)


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("656, 16 heads, split, lengths and sinks", devices.H100),
        ("bfloat16, 128 heads", devices.H100),
        ("528 and 288, split", GPUS["A10"]),
        ("584, pages of 2, and a second one", GPUS["A100"]),
    ],
)
def test_the_portable_kernel_fits(name, gpu):
    kernel, *_ = in_compiler(attend, name, "portable", gpu, capability=10 * gpu.capability[0] + gpu.capability[1])
    assert kernel.shared_bytes <= gpu.shared_bytes and kernel.spills_in_a_loop == 0
