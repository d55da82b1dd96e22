"""GPUs with 99 KiB of shared memory: the L4, and the RTX 30, 40 and 50 series."""

from itertools import product

import pytest
import torch

from fused_mqa import KVCache, reference
from fused_mqa.common import devices
from fused_mqa.kv_cache import FORMATS
from tests.offline import as_gpu

L4 = devices.Limits(capability=(8, 9), sms=58, shared_bytes=99 << 10, l2_bytes=48 << 20)


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_every_shape_gets_tiles(format):
    with as_gpu("portable", L4):
        for dim, batch, page_size in product((64, 128, 192, 256), (1, 64), (None, 16)):
            cache = KVCache(batch, 4096, 4, dim, dtype=torch.half, device="meta", format=format, page_size=page_size)
            for heads, tokens in product((4, 8, 64), (1, 4, 17, 127, 300)):
                q = torch.empty(batch, tokens, heads, dim, dtype=torch.half, device="meta")
                assert cache.explain(q, causal=True).path == "portable"


def test_the_smaller_tiles_are_right(draw, device, assert_rows_close, fresh_plans):
    q, (k, v) = draw(1, 40, 2, 256), draw(2, 1, 70, 1, 256)
    cache = KVCache(1, 80, 1, 256, dtype=q.dtype, device=device, page_size=16)
    with as_gpu("portable", L4):
        assert cache.explain(q).config.block_q == 32
        out = cache.attend(q, k, v, causal=True)
    assert_rows_close(out, reference.attention(q.double(), k.double(), v.double(), causal=True))
