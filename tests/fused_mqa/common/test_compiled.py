"""A launch that skips Triton's dispatch must be the launch that Triton would have made. `offline` checks each one."""

import os
import subprocess
import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_mqa import attention, fused_mqa_kernel
from fused_mqa.common import compat, devices
from fused_mqa.common.launcher import kernel
from fused_mqa.dispatch import plan_cache
from tests.offline import as_gpu, in_compiler

pytestmark = pytest.mark.long


@triton.jit(do_not_specialize=["size"])
def store_kernel(target, pair, size, VALUE: tl.constexpr):
    tl.store(target + pair[0] + pair[1] + size, VALUE)


def every_kind_of_argument():
    x, function = torch.empty(8), kernel(store_kernel, 1.0)
    arguments = [(x, (step, 0), 5) for step in (3, 1, 16, 2**31, 2**32 + 1)]
    arguments += [(x[1:], (3, 0), 5), (x.half(), (3, 0), 5), *((x, (3, tl.constexpr(n)), 5) for n in (2, 4))]
    for each in arguments:
        function[(1,)](*each)
    with mock.patch.object(triton.JITFunction, "__getitem__", side_effect=AssertionError("dispatched again")):
        for each in [*arguments, (x, (7, 32), 1), (x[4:], (48, 0), 16)]:
            function[(2,)](*each)


def test_code_is_shared_by_exactly_the_arguments_that_triton_treats_alike():
    launches = in_compiler(every_kind_of_argument)
    assert [launch.grid for launch in launches] == [(1, 1, 1)] * 9 + [(2, 1, 1)] * 11


def under_a_profiler_and_a_later_triton():
    x, launch = torch.empty(8), kernel(store_kernel, 1.0)[(1,)]
    launch(x, (3, 0), 5)
    hook, metadata = mock.Mock(), mock.patch.object(triton.compiler.CompiledKernel, "launch_metadata")
    with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [hook]), metadata as asked:
        launch(x, (3, 0), 5)
    assert asked.call_count == 1
    with mock.patch.object(compat, "CAN_RELAUNCH", False), mock.patch.object(compat, "Compiled", None):
        later = kernel(store_kernel, 2.0)[(1,)]
        for _ in range(2):
            later(x, (3, 0), 5)


def test_a_profiler_sees_launches_and_an_unknown_triton_dispatches_each():
    assert len(in_compiler(under_a_profiler_and_a_later_triton)) == 4


def empty(batch, length, heads, heads_first=False):
    x = torch.empty(batch, heads, length, 128, dtype=torch.float16).transpose(1, 2)
    return x if heads_first else x.contiguous()


def prefill(length, heads_first):
    attention(empty(2, length, 32, heads_first), *[empty(2, length + 3, 1, heads_first)] * 2, causal=True)


def backward(length, heads_first):
    q, k = (empty(1, length, heads, heads_first).requires_grad_() for heads in (32, 1))
    out = attention(q, k, k, causal=True)
    out.backward(out)


def decode(length, heads_first):
    q = torch.empty(1, 1, 32, 128, dtype=torch.float16)
    fused_mqa_kernel(q, *[empty(1, length, 1, heads_first)] * 2, q[:, :, :1], q[:, :, :1], cache_seqlens=length // 2)


def paged_decode(length, heads_first):
    q, table = torch.empty(4, 1, 32, 128, dtype=torch.float16), torch.empty(4, length // 15, dtype=torch.int32)
    fused_mqa_kernel(q, *[empty(9, 16, 1, heads_first)] * 2, page_table=table)


def at_many_lengths(name, keeps_plans):
    with as_gpu():
        for length in (4096, 4097, 4096, 4111, 4320, 5000):
            for heads_first in (False, True):
                if not keeps_plans:
                    plan_cache.clear()
                globals()[name](length, heads_first)


@pytest.mark.parametrize("name", ["prefill", "backward", "decode", "paged_decode"])
def test_a_kept_plan_launches_what_a_fresh_one_would_at_any_length(name):
    kept, fresh = (in_compiler(at_many_lengths, name, keeps_plans) for keeps_plans in (True, False))
    # A replay's arguments have no types. The tests of steps compare those as the driver gets them.
    fresh = [replace(x, arguments=own.arguments and x.arguments) for own, x in zip(kept, fresh, strict=True)]
    assert len(kept) >= 10 and kept == fresh
    assert len({launch.arguments for launch in kept}) >= 4


def under_a_compile_hook():
    hook = mock.Mock(return_value=None)
    with as_gpu(), mock.patch.multiple(triton.knobs.runtime, jit_post_compile_hook=hook):
        q = torch.empty(41, 4, 64, dtype=torch.bfloat16)
        k, cu = q.new_empty(9, 16, 1, 64), torch.empty(3, dtype=torch.int32)
        for tokens in (1, 40):
            fused_mqa_kernel(q, k, k, cu_seqlens_q=cu, max_seqlen_q=tokens, page_table=cu.new_empty(2, 64))
    assert {"attend_kernel", "prefill_kernel"} <= {call.kwargs["fn"].name for call in hook.call_args_list}


def test_a_compile_hook_such_as_vllms_is_told_of_our_kernels():
    assert in_compiler(under_a_compile_hook)


def test_a_kernels_key_in_tritons_cache_does_not_depend_on_what_ran_before():
    code = """
import sys
from fused_mqa.common.launcher import kernel
from fused_mqa.latent import launch
print(sorted((name, kernel(getattr(launch, name)).function.cache_key) for name in sys.argv[1:]))"""
    names, environment = ["latent_kernel", "portable_kernel"], os.environ | {"TRITON_INTERPRET": "0"}
    one, other = (
        subprocess.check_output([sys.executable, "-c", code, *x], env=environment) for x in (names, names[::-1])
    )
    assert one == other


@pytest.mark.skipif(compat.RELEASE != (3, 6), reason="later releases make their descriptors in C")
def test_descriptors_reach_the_driver_as_by_tritons_own_wrapper():
    descriptors = [TensorDescriptor.from_tensor(torch.empty(n, 64), [16, 32]) for n in (32, 48)]
    forms = [{"swizzle": n, "elem_size": 4, "elem_type": 7 + n, "block_size": [16, n], "fp4_padded": 0} for n in (2, 3)]
    signature, launcher = (
        {"a": "i32", "b": "tensordesc", "c": ("i32", "i32"), "d": "tensordesc", "e": "i32"},
        mock.Mock(),
    )
    theirs = compat.nvidia.wrap_handle_tensordesc(launcher, signature, forms)
    with mock.patch.object(type(compat.driver), "active", mock.Mock(**{"utils.fill_tma_descriptor": lambda *x: x})):
        for launch in (theirs, ours := compat._unwrapped(theirs)):
            launch(*range(13), 1, descriptors[0], (2, 3), descriptors[1], 4)
    assert ours is not theirs and launcher.call_args_list[0] == launcher.call_args_list[1]
    assert compat._unwrapped(print) is print


def test_each_thread_binds_the_context_once():
    def twice():
        for _ in range(2):
            devices.current(torch.device("cuda", 0))

    with mock.patch.multiple(torch.cuda, current_device=lambda: 0, set_device=mock.DEFAULT) as patched:
        for _ in range(3):
            (thread := threading.Thread(target=twice)).start()
            thread.join()
    assert patched["set_device"].call_count == 3
