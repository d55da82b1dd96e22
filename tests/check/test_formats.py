"""`fabench check` on a cache of integer codes, whose own error must hide no mistake."""

import pytest
import torch

from fabench.check.cases import EdgeCase
from fabench.check.integrity import Wrong
from fabench.check.probe import probe
from fabench.contenders.fused_cache import FusedCodes
from fabench.inputs.mods import Mods
from fabench.inputs.work import Lengths
from fabench.suite import KernelSpec

EDGE = EdgeCase("decode", "fp16", heads=2, kv_heads=1, head_dim=32, causal=True, lengths=(Lengths(2, 40),))


class SlightlyOff(FusedCodes):
    def bind(self, operands, settings):
        call = super().bind(operands, settings)
        return lambda: call() * 1.02


class KeepsOtherValues(FusedCodes):
    def prepare(self, inputs):
        operands = super().prepare(inputs)
        operands.layout["cache"].v[0, 7] = operands.layout["cache"].v[0, 8]
        return operands


def checked(kind, device):
    return probe(kind(KernelSpec(name="kv4", use="fused-kv4"), torch.device(device)), EDGE, 0, Mods())


def test_the_kernel_is_held_to_16_bits_over_its_own_cache(device):
    assert [checked(kind, device).status for kind in (FusedCodes, SlightlyOff)] == ["ok", "wrong"]


def test_the_cache_is_held_to_what_it_was_given(device):
    with pytest.raises(Wrong, match="the cached value at sequence 0, token 7, head 0"):
        checked(KeepsOtherValues, device)
