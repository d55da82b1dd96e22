"""What the sparse kernels compile to, read without a GPU."""

from dataclasses import replace

import pytest

from fused_mqa import sparse_attention
from fused_mqa.common import devices
from tests.emulation import GPUS
from tests.fused_mqa.sparse.cases import CASES, ON_A_GPU, Call
from tests.offline import TUNED_ON_THIS_TRITON, as_gpu, in_compiler

pytestmark = pytest.mark.long


def attend(name, path, limits=devices.H100):
    case = (CASES | ON_A_GPU)[name]
    call = Call(case if "shared" in name else replace(case, tokens=2, splits=case.splits or 1), "cpu")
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


@pytest.mark.parametrize("name", ["656, 1 head, padded, more splits than blocks", "656, 12 heads, small keys"])
def test_two_hopper_programs_share_an_sm_and_spill_nothing(name):
    kernel, *_ = in_compiler(attend, name, "hopper")
    assert kernel.name == "few_heads_kernel" and not kernel.serialised and kernel.spills_in_a_loop == 0
    assert 2 * (kernel.shared_bytes + 1024) <= devices.H100.shared_bytes + 1024  # each has 1 KiB reserved
    (loop,) = kernel.inner_loops()
    assert sum("HGMMA" in line for line in loop) == 68


@pytest.mark.parametrize(
    "name", ["bfloat16, 128 heads", "656, 64 heads, large keys", "584 twice, 64 heads", "288 and 528, 16 heads"]
)
def test_the_hopper_kernel_of_many_heads_spills_nothing(name):
    kernel, *_ = in_compiler(attend, name, "hopper")
    assert kernel.name == "many_heads_kernel" and not kernel.serialised
    assert (kernel.spill_bytes if TUNED_ON_THIS_TRITON else kernel.spills_in_a_loop) == 0
    assert kernel.shared_bytes + kernel.static_bytes <= devices.H100.shared_bytes


def test_shared_lists_are_merged_inside_the_allocation():
    """The arrays begin a KiB into it, which is all that Triton's scratch memory may take before them."""
    merging, attending = in_compiler(attend, "bfloat16, 8 heads, shared lists", "hopper")
    assert merging.name == "union_kernel" and 0 <= merging.shared_bytes - (209 << 10) <= 1024
    assert attending.name == "many_heads_kernel" and not attending.serialised and attending.spills_in_a_loop == 0
