"""What the library spares Triton's interpreter."""

from unittest import mock

import pytest
import torch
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
