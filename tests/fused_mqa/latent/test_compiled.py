"""What the latent kernels compile to, read without a GPU."""

from dataclasses import replace

import pytest
import torch

from fused_mqa import KernelConfig, fused_mqa_kernel
from fused_mqa.common import devices
from tests.fused_mqa.latent.cases import EVERY_PATH, IN_E4M3, PORTABLE, Call
from tests.offline import A100, TUNED_ON_THIS_TRITON, as_gpu, in_compiler

pytestmark = pytest.mark.long

CASES = EVERY_PATH | IN_E4M3 | PORTABLE


def attend(name, config=None, path="hopper", limits=devices.H100):
    call = Call(replace(CASES[name], sms=None), "cpu")
    with as_gpu(path, limits):
        fused_mqa_kernel(*call.tensors, config=config, **call.keywords)


@pytest.mark.parametrize(("name", "pingpong"), [("two causal tokens, 128 heads", False), ("packed, 20 heads", True)])
def test_the_hopper_loops_are_lean(name, pingpong):
    kernel, merge = in_compiler(attend, name, KernelConfig(pingpong=pingpong))
    assert not kernel.serialised and merge.spill_bytes == 0
    assert kernel.shared_bytes + 1024 <= devices.H100.shared_bytes  # with the raw barriers
    loops = sorted(kernel.inner_loops(), key=len)
    # Each half of the output, the blocks without a mask, and those with one.
    assert [sum("HGMMA" in line for line in loop) for loop in loops] == [8, 8, 36, 36]
    lean = loops if TUNED_ON_THIS_TRITON else loops[:3]  # a sequence has only a block or two with a mask
    assert not any(word in line for loop in lean for line in loop for word in ("LDG", "LDL", "STL"))
    assert sum("FSEL" in line for line in loops[2]) <= 2
    for launched in (kernel, merge):
        assert any("ACQBULK" in line for _, line in launched.sass), "started early, it must await its predecessor"


def test_two_programs_over_e4m3_share_an_sm_and_read_whole_vectors():
    kernel, _ = in_compiler(attend, "e4m3, ragged")
    (loop,) = kernel.inner_loops()
    assert not kernel.serialised and 2 * (kernel.shared_bytes + 1024) <= devices.H100.shared_bytes
    assert sum("HGMMA" in line for line in loop) == 36 + 32
    assert [".128" in line for line in loop if "LDGSTS" in line].count(False) == 1  # the pages
    assert not any(word in line for line in loop for word in ("LDG.", "LDS.U8", "LDS.U16"))
    assert kernel.spills_in_a_loop == 0 or not TUNED_ON_THIS_TRITON


@pytest.mark.parametrize("name", ["576 with a V of its own", "512 with a V of its own"])
def test_the_portable_kernels_fit_an_a100(name):
    kernel, _ = in_compiler(attend, name, None, "portable", A100, capability=80)
    assert kernel.shared_bytes <= A100.shared_bytes and kernel.spills_in_a_loop == 0


def append_and_attend():
    q, cache = torch.empty(4, 1, 16, 576, dtype=torch.bfloat16), torch.empty(4, 4096, 1, 576, dtype=torch.bfloat16)
    new, lengths = q[:, :, :1], torch.zeros(4, dtype=torch.int32)
    with as_gpu():
        fused_mqa_kernel(q, cache, cache[..., :512], new, new[..., :512], cache_seqlens=lengths)


def test_tokens_that_may_not_fit_need_no_launch_of_their_own():
    append, kernel, _ = in_compiler(append_and_attend)
    assert (append.name, kernel.name) == ("append_kernel", "latent_kernel") and not kernel.serialised
