"""What the tests spare Triton's interpreter, and what the library mends in it."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from fused_mqa import KernelConfig, attention
from fused_mqa.common import devices

pytestmark = pytest.mark.skipif(not devices.INTERPRETED, reason="needs Triton's interpreter")


def patches_in_a_call(length):
    x = torch.randn(1, length, 1, 32, dtype=torch.float16)
    with mock.patch.object(interpreter, "_patch_lang_core", wraps=interpreter._patch_lang_core) as patch:
        attention(x, x, x, config=KernelConfig(block_q=32, block_k=32))
    return patch.call_count


def test_more_blocks_do_not_patch_the_language_more_often():
    patches_in_a_call(64)  # a module's first call adds the interpreter's own globals to it
    assert patches_in_a_call(64) == patches_in_a_call(128) > 0


def test_a_launch_leaves_the_language_as_it_was():
    load = tl.load
    patches_in_a_call(64)
    assert tl.load is load


def test_a_process_that_a_test_starts_is_spared_the_same():
    code = "from triton.runtime import interpreter; print(interpreter._patch_lang.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "patch_once"


@triton.jit
def count_up(out, rows, chosen):
    columns = tl.arange(0, 4)
    for row in range(rows):
        tl.store(out + 4 * row + columns, columns, (columns < 3) & (row + rows - rows == chosen))


def test_any_kernel_may_loop_to_an_argument_and_mask_by_a_comparison_of_scalars():
    out = torch.zeros(2, 4, dtype=torch.int32)
    count_up[1,](out, 2, 1)
    assert out.tolist() == [[0, 0, 0, 0], [0, 1, 2, 0]]
