"""One table of decode calls, each checked against the reference on every path."""

from dataclasses import dataclass, field

import pytest
import torch

from fused_mqa import fused_mqa_kernel, reference
from fused_mqa.call.features import WEIGHING
from fused_mqa.common import devices

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


@dataclass
class Case:
    lengths: tuple[int, ...]
    capacity: int = 256
    q_len: int = 1
    heads: tuple[int, int] = (8, 1)
    head_dim: int = 64
    v_dim: int | None = None
    dtype: torch.dtype = torch.float16
    cache_dtype: torch.dtype | None = None
    memory_order: tuple[int, ...] = (0, 1, 2, 3)
    offset: int = 0  # elements between an aligned address and the cache
    page_size: int | None = None
    rows: tuple[int, ...] | None = None
    leftpad: tuple[int, ...] | None = None
    new: int = 0
    rotary_dim: int = 0
    rotary_seqlens: tuple[int, ...] | None = None
    q_gain: float = 1.0
    late_jump: float = 0.0  # added to the first head's score of each sequence's last key
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


CAUSAL = {"causal": True}
SMS = devices.limits(torch.device("cuda" if torch.cuda.is_available() else "cpu")).sms
# fmt: off
CASES = {
    "one sequence": Case((700,), capacity=1024, heads=(32, 1), head_dim=128, dtype=BF16),
    "NaN in unused slots": Case((32, 64, 96, 48), capacity=128),
    "NaN in unused pages": Case((32, 64, 96, 48), capacity=128, page_size=16),
    **{f"tiles of 64, pages of {size}": Case((250, 0, 65, 8), page_size=size, config={"block_k": 64},
                                             options={"window_size": (170, 0)}) for size in (4, 8, 64, 128)},
    "ragged": Case((250, 0, 3, 129, 17), config={"block_k": 32}, options={"sm_margin": SMS - 8}),
    "more sequences than workers": Case((250, 1, 0, 40, 9, 200, 33), head_dim=8,
                                        config={"block_k": 64}, options={"sm_margin": SMS - 3}),
    "more splits than keys": Case((0, 1), options={"num_splits": 8}),
    "fixed splits": Case((250, 130), options={"num_splits": 2}),
    "rows merged in pairs": Case((250, 130), q_len=13, heads=(40, 1), head_dim=8, options={"num_splits": 2, **CAUSAL}),
    "2 queries, 5 keys; 5 and 2": Case((5, 2), q_len=5, options=CAUSAL),
    "16 queries": Case((200, 17), q_len=16, heads=(12, 1), dtype=BF16, options=CAUSAL),
    "28 heads over 4": Case((140,), q_len=2, heads=(28, 4), head_dim=72, options=CAUSAL),
    "71 heads over 1": Case((140,), heads=(71, 1), head_dim=256),
    "8 heads over 8, chosen row": Case((40,), capacity=64, heads=(8, 8), rows=(2,), memory_order=(0, 2, 1, 3)),
    "unpacked heads": Case((140,), heads=(4, 2), q_len=2, options={"pack_gqa": False}),
    "window and padding": Case((250, 90, 20), q_len=3, leftpad=(7, 70, 30), options={"window_size": (140, 1)}),
    "chunks and padding": Case((250, 105, 20), q_len=3, leftpad=(7, 3, 19), options={"attention_chunk": 100}),
    "transposed, misaligned": Case((140, 3), memory_order=(0, 2, 3, 1), offset=1),
    "scale 0": Case((32, 100), capacity=128, options={"softmax_scale": 0.0}),
    "negative scale": Case((32, 100), capacity=128, options={"softmax_scale": -0.3}),
    "softcap, scores of 10,000": Case((140,), q_gain=4000, options={"softcap": 30.0}),
    "softcap that bites gently": Case((140,), options={"softcap": 2.0}),
    **{f"late jump of {jump}": Case((250,), late_jump=jump, config={"block_k": 32}, options={"num_splits": 2})
       for jump in (20, 100, 1000)},
    "append with RoPE": Case((127, 0), q_len=3, new=3, rotary_dim=64, options=CAUSAL),
    "append to odd pages, partial RoPE": Case((46, 100), capacity=240, page_size=24, rows=(1, 0), heads=(4, 2), q_len=2,
                                              new=4, rotary_dim=32, rotary_seqlens=(9, 200), dtype=BF16,
                                              options={"rotary_interleaved": False}),
    "append without room": Case((254, 9), q_len=3, new=3, rotary_dim=64, options=CAUSAL),
    "FP8": Case((250, 30), heads=(32, 1), head_dim=128, dtype=BF16, cache_dtype=FP8, new=1),
    "FP8, queries beyond float16": Case((250, 30), heads=(32, 1), head_dim=128, dtype=BF16, cache_dtype=FP8, new=1,
                                        q_gain=2.0**20, options={"softmax_scale": 2.0**-23}),
    "FP8 queries, paged": Case((140,), heads=(4, 2), head_dim=40, dtype=FP8, page_size=64, q_len=2, options=CAUSAL),
    "FP8, V transposed": Case((140,), cache_dtype=FP8, memory_order=(0, 2, 3, 1)),
    "narrower V": Case((200, 9), v_dim=24, new=1, options={"num_splits": 2}),
    "narrower V, FP8": Case((200, 9), v_dim=32, cache_dtype=FP8, page_size=16),
    "long chunk": Case((60, 0), capacity=128, q_len=20, new=20, heads=(4, 1), leftpad=(5, 0), rows=(1, 0),
                       options=CAUSAL),
    "long chunk, paged": Case((200,), q_len=40, heads=(2, 1), page_size=16, config={"block_q": 32, "block_k": 16},
                              options={"causal": True, "window_size": (20, 0), "num_splits": 2}),
}
# fmt: on


def lay_out(case, dense, device):
    """`dense` [rows, capacity, heads, dim] as the case stores it, and the page table."""
    table = None
    if case.page_size:
        pages = dense.reshape(-1, case.page_size, *dense.shape[2:])
        order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0)).to(device)
        dense, table = pages[order.argsort()], order.view(len(dense), -1).int()
    shape = [dense.shape[axis] for axis in case.memory_order]
    memory = torch.empty(case.offset + dense.numel(), dtype=case.cache_dtype or case.dtype, device=device)
    cache = memory[case.offset :].view(shape).permute([case.memory_order.index(axis) for axis in range(4)])
    return cache.copy_(dense), table


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_decode_matches_the_reference(case, on_path, device, draw, ints, assert_rows_close):
    cache_dtype = case.cache_dtype or case.dtype
    config = on_path(fp8=cache_dtype == FP8, **case.config)
    (heads, kv_heads), batch, dim = case.heads, len(case.lengths), case.head_dim
    rows, leftpad = case.rows or range(batch), case.leftpad or [0] * batch
    q = (draw(batch, case.q_len, heads, dim).float() * case.q_gain).to(case.dtype)
    arguments = {"cache_seqlens": ints(case.lengths), "config": config, "return_softmax_lse": True, **case.options}
    given = {"cache_batch_idx": case.rows, "cache_leftpad": case.leftpad, "rotary_seqlens": case.rotary_seqlens}
    arguments |= {name: ints(values) for name, values in given.items() if values}
    descales = {name: torch.ones(batch, 1, kv_heads, 1, device=device) for name in "qkv"}
    for name, dtype in zip("qkv", (case.dtype, cache_dtype, cache_dtype), strict=True):
        if dtype == FP8:
            descales[name] = 2 ** draw(batch, 1, kv_heads, 1).float().round().clamp(-1, 1)
            arguments[f"{name}_descale"] = descales[name][:, 0, :, 0]

    dense = torch.full((2, max(rows) + 1, case.capacity, kv_heads, dim), torch.nan, device=device)
    for b, (row, length) in enumerate(zip(rows, case.lengths, strict=True)):
        dense[:, row, leftpad[b] : length] = draw(2, max(0, length - leftpad[b]), kv_heads, dim, dtype=cache_dtype)
        if case.late_jump:
            query = q[b, 0, 0].float()
            dense[0, row, length - 1, 0] = (query * case.late_jump * dim**0.5 / query.square().sum()).to(cache_dtype)
    stored_parts = dense[0], dense[1, ..., : case.v_dim]
    (k_cache, table), (v_cache, _) = (lay_out(case, x, device) for x in stored_parts)
    if table is not None:
        arguments["page_table"] = table

    seen_q, ends = q.float(), list(case.lengths)
    if case.new:
        k, v = draw(2, batch, case.new, kv_heads, dim, dtype=case.dtype)
        arguments |= {"k": k, "v": v[..., : case.v_dim]}
        if case.rotary_dim:
            angles = draw(case.capacity, case.rotary_dim // 2).float()
            tables = arguments["rotary_cos"], arguments["rotary_sin"] = angles.cos().to(q), angles.sin().to(q)
            turn = (*tables, case.options.get("rotary_interleaved", True))
            origins, steps = ints(case.rotary_seqlens or case.lengths)[:, None], ints(range(case.new + case.q_len))
            q_steps = steps[: case.q_len] * case.options.get("causal", False)
            k = reference.rotate(k, *turn, (origins + steps[: case.new]).clamp(max=case.capacity - 1))
            seen_q = reference.rotate(q, *turn, (origins + q_steps).clamp(max=case.capacity - 1)).float()
        stored = torch.stack([k / descales["k"], v / descales["v"]]).to(cache_dtype).float()
        for b, row in enumerate(rows):
            if ends[b] + case.new <= case.capacity:
                dense[:, row, ends[b] : ends[b] + case.new] = stored[:, b]
                ends[b] += case.new

    out, lse = fused_mqa_kernel(q, k_cache, v_cache, **arguments)

    assert out.dtype == (BF16 if case.dtype == FP8 else case.dtype)
    masks = {name: x for name, x in case.options.items() if name in WEIGHING}
    seen_q = seen_q * descales["q"].repeat_interleave(heads // kv_heads, 2)
    for b, row in enumerate(rows):
        if case.lengths[b] + case.new > case.capacity:
            assert out[b].isnan().all() and lse[b].isnan().all()
            continue
        k, v = (x[row, None, leftpad[b] : ends[b]] * descales[name][b] for x, name in zip(dense, "kv", strict=True))
        wide = (x.double() for x in (seen_q[b, None], k, v[..., : case.v_dim]))
        expected, expected_lse = reference.attention(*wide, return_softmax_lse=True, **masks)
        assert_rows_close(out[b, None], expected)
        torch.testing.assert_close(lse[b, None], expected_lse.float(), atol=1e-3, rtol=1e-5)
    for cache, x in zip((k_cache, v_cache), stored_parts, strict=True):
        expected_cache, tolerance = lay_out(case, x, device)[0].float(), torch.finfo(out.dtype).eps
        torch.testing.assert_close(cache.float(), expected_cache, equal_nan=True, atol=1e-6, rtol=tolerance)
    assert arguments["cache_seqlens"].tolist() == list(case.lengths)
