"""The Hopper step's list of work and its merge, which are plain Triton and so run without the kernel between them."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from fused_mqa.call.features import Options, summary
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.common import devices
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import Tables
from fused_mqa.common.tensors import View
from fused_mqa.prefill.hopper import merge, tiling, worklist
from fused_mqa.prefill.hopper.tiling import PrefillShape
from fused_mqa.prefill.hopper.worklist import Entry, Header
from fused_mqa.sm90 import pdl

pytestmark = pytest.mark.skipif(not devices.INTERPRETED, reason="on a GPU, whole steps test them")

SMS, KEYS, ROOM = 132, 128, merge.ROOM.value


@pytest.fixture(autouse=True)
def no_other_kernel(monkeypatch):
    for name in ("await_previous_kernel", "release_next_kernel"):
        monkeypatch.setattr(pdl, name, lambda _: None)


def listed(requests, heads, kv_heads=1, dim=128, most_splits=SMS, size=128):
    """`requests` are (tokens, keys), and `heads` those of one KV head."""
    (q_lens, k_lens), count = torch.tensor(requests, dtype=torch.int32).T.contiguous(), len(requests)
    shape = dict.fromkeys(PrefillShape._fields, False) | {"head_dim": dim, "v_dim": dim, "group": heads}
    shape |= {"mask": summary(Options(1.0)).mask, "listed": True, "page_size": 16, "is_short": True}
    spec = tiling._configure(PrefillShape(**shape), None, devices.H100.shared_bytes).spec
    cu_q = torch.cat([q_lens[:1] * 0, q_lens.cumsum(0).int()])
    batch = Tables(cu_q=cu_q, k_ends=k_lens), count, int(cu_q[-1]), int(k_lens.max())
    table = torch.zeros(worklist.words(count), dtype=torch.int32)
    limits, programs = (UNBOUNDED, 0, SMS, ROOM, most_splits, 1000), (math.ceil(count / 8),)
    worklist.worklist_kernel[programs](table, *batch, kv_heads, kv_heads, *limits, size, spec)
    header, entries = Header(*table[: len(Header._fields)]), Entry(*table[len(Header._fields) :].view(-1, count))
    given = {"heads": heads, "kv_heads": kv_heads, "most_splits": most_splits, "q_lens": q_lens, "k_lens": k_lens}
    return SimpleNamespace(table=table, header=header, entries=entries, batch=batch, spec=spec, **given)


def assert_is_whole(step):
    """Each tile, partial row and job of the merge belongs to one request."""
    entries, rows = step.entries, step.q_lens * step.heads * step.kv_heads
    is_split = entries.splits > 1
    assert entries.splits.min() >= 1 and entries.splits.max() <= step.most_splits
    assert entries.tiles.equal(-(-step.q_lens * step.heads // 128) * step.kv_heads * entries.splits)
    tiles = [
        tile for first, own in zip(entries.first_tile, entries.tiles, strict=True) for tile in range(first, first + own)
    ]
    assert sorted(tiles) == list(range(step.header.tiles))
    for firsts, sizes, limit in (
        (entries.first_partial, rows * entries.splits * is_split, ROOM),
        (
            entries.first_job,
            -(-rows * step.spec.out_dim // worklist.MERGED_VALUES.value) * is_split,
            step.header.merge_jobs,
        ),
    ):
        assert firsts.equal(sizes.cumsum(0).int() - sizes) and sizes.sum() <= limit
    assert 1 <= step.header.front_blocks <= SMS


@pytest.mark.parametrize("seed", range(12))
def test_no_tile_holds_up_a_step_and_the_partial_results_fit(seed):
    draw = random.Random(seed)
    draft, usual = (1, 4, 8)[seed % 3], draw.choice([1000, 4000, 12000])
    chunks = [(n := draw.randint(20, 600), n + draw.choice([0, usual])) for _ in range(draw.randint(1, 4))]
    drafts = [(draft, round(draw.lognormvariate(math.log(usual), 0.7))) for _ in range(draw.randint(4, 60))]
    step = listed([*chunks, (0, 0), *drafts], heads=16)
    assert_is_whole(step)
    splits, blocks = step.entries.splits, -(-step.k_lens // KEYS)
    even_share = (step.entries.slots * blocks).sum() / SMS
    assert (blocks / splits).max() <= 1.5 * even_share + 8


@pytest.mark.parametrize("most_splits", [1, 3, SMS])
def test_a_chunk_whose_partial_results_would_not_fit_is_split_less(most_splits):
    step = listed([(270, 120_000), (1, 120_000), (0, 5)], heads=8, kv_heads=8, most_splits=most_splits)
    assert_is_whole(step)
    assert step.entries.splits[0] == min(most_splits, 2)


def test_the_last_of_very_many_requests_counts_too():
    step = listed([(40, 40)] + [(1, 100)] * 512 + [(8, 130_000)] * 30, heads=16, size=1024)
    assert_is_whole(step)
    assert step.entries.splits[:-30].max() == 1 and step.entries.splits[-30:].min() > 1


def test_a_small_step_takes_one_round_of_short_tiles():
    step = listed([(40, 1500)] + [(1, 1200)] * 12, heads=16)
    assert step.entries.tiles.sum() <= SMS and (step.k_lens / step.entries.splits).max() <= 5 * KEYS


@pytest.mark.parametrize(("dim", "splits"), [(128, 3), (128, 7), (64, 13), (256, 16), (128, 36), (256, 36)])
def test_the_merge_adds_up_any_number_of_parts(dim, splits):
    heads, generator = 3, torch.Generator().manual_seed(0)
    step = listed([(3, 100_000), (1, 100), (2, 100_000)], heads, dim=dim, most_splits=splits)
    assert step.entries.splits.tolist() == [splits, 1, splits]
    partials = torch.full([ROOM * (dim + 2)], math.nan)
    rows, (lse, factor) = partials[: ROOM * dim].view(ROOM, dim), partials[ROOM * dim :].view(ROOM, 2).T
    for x in (rows, lse, factor):
        x[: 5 * heads * splits].normal_(0, 3, generator=generator)
    lse[: 5 * heads * splits : 4] = -math.inf
    out, expected = torch.zeros(2, 6, heads, dim)
    for request, tokens in ((0, slice(0, 3)), (2, slice(4, 6))):
        first = int(step.entries.first_partial[request])
        own = torch.arange(first, first + expected[tokens, :, 0].numel() * splits).view(splits, -1, heads)
        weights = (lse[own] * math.log(2)).softmax(0).nan_to_num() * factor[own]
        expected[tokens] = (weights[..., None] * rows[own]).sum(0)
    view, scores = View(out, 0, *out.stride()[:2]), Scores(1.0, None, None)
    merge.merge_kernel[(2,)](step.table, partials, view, None, scores, *step.batch, heads, dim, 4, step.spec)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
