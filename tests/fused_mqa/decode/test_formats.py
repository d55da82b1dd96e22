"""One table of calls over caches of integer codes, each checked against the reference on every path."""

from dataclasses import dataclass, field

import pytest
import torch

from fused_mqa import KVCache, reference
from fused_mqa.formats.cache import codes_of
from fused_mqa.formats.integer import FORMATS
from fused_mqa.prefill import staging

BF16 = torch.bfloat16
ROUNDING = {8: 0.008, 4: 0.125, None: 0.03}  # the most relative error of normal rows, by their bits or in e4m3


@dataclass
class Case:
    format: str
    lengths: tuple[int, ...]  # before the call
    q_len: int = 1
    heads: tuple[int, int] = (8, 1)
    head_dim: int = 128
    dtype: torch.dtype = torch.float16
    appends: bool = False  # with RoPE
    counts: tuple[int, ...] | None = None
    packed: tuple[int, ...] | None = None  # the queries of each sequence
    leftpad: tuple[int, ...] | None = None
    sinks: bool = False
    room: int | None = None  # for copies of keys
    kernel: str | None = None
    cache: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


LONG = 100_000 if torch.cuda.is_available() else 140  # on a GPU, several tiles for each worker
WIDTHS = (64, 128) if torch.cuda.is_available() else (64,)  # 128 has a Hopper kernel of its own
MQA, PAGES = {"heads": (32, 1), "config": {"block_q": 32, "persistent": True}}, {"page_size": 16}
# fmt: off
CASES = {
    **{f"core {name}, 32 rows": Case(name, (LONG, 0, 20), dtype=BF16, appends=True, **MQA) for name in FORMATS},
    "core int4, 4 rows, paged": Case("int4", (LONG, 17), heads=(8, 2), dtype=BF16, cache=PAGES),
    "core k8v4, 64 rows of drafts": Case("k8v4", (150, 3), q_len=4, heads=(16, 1),
                                         options={"window_size": (140, 0), "num_splits": 1}),
    "core int8, chunk": Case("int8", (140,), q_len=128, heads=(2, 1), kernel="prefill", sinks=True, cache=PAGES),
    "fp8, 128 rows": Case("fp8", (LONG, 0, 20), q_len=4, heads=(32, 1), dtype=BF16, appends=True, cache=PAGES),
    "fp8, 48 rows, sinks": Case("fp8", (300, 9), q_len=3, heads=(32, 2), sinks=True, options={"softcap": 4.0}),
    "fp8, unrotated": Case("fp8", (140,), q_len=8, dtype=BF16, cache={"incoherent": False}),
    "several tiles for a worker": Case("int4", (300,), config={"block_k": 64}, options={"num_splits": 2}),
    "128 rows": Case("int8", (100,), q_len=16, dtype=BF16),
    **{f"softcap and sinks, width {dim}": Case("int8", (140, 30), head_dim=dim, sinks=True, options={"softcap": 2.0})
       for dim in WIDTHS},
    **{f"chunks and padding, width {dim}": Case("k8v4", (250, 20), q_len=3, head_dim=dim, leftpad=(7, 19),
                                                options={"attention_chunk": 100}) for dim in WIDTHS},
    "sinks, pages of 8": Case("k8v4", (200, 1), heads=(5, 1), appends=True, sinks=True, cache={"page_size": 8}),
    "pages of 12": Case("int8", (70,), cache={"page_size": 12}),
    "drafts that cross a tile": Case("int4", (126, 254), q_len=4, heads=(32, 1), appends=True, cache=PAGES),
    "width 72, odd pages": Case("k8v4", (50, 9), heads=(4, 2), head_dim=72, appends=True, cache={"page_size": 24}),
    "width 8": Case("int4", (50,), head_dim=8),
    "width 256": Case("int4", (70,), head_dim=256, appends=True),
    **{f"unrotated, width {dim}": Case("k8v4", (140,), head_dim=dim, dtype=BF16, cache={"incoherent": False})
       for dim in (96, *WIDTHS[1:])},
    **{f"rotated twice, width {dim}": Case("int8", (140,), head_dim=dim, cache={"iterations": 2, "seed": 7})
       for dim in WIDTHS},
    **{f"scale {scale}, width {dim}": Case("int4", (32, 100), head_dim=dim, options={"softmax_scale": scale})
       for scale in (-0.3, 0.0) for dim in WIDTHS},
    "appended chunk": Case("int4", (30,), q_len=130, heads=(2, 2), head_dim=40, appends=True, kernel="prefill",
                           options={"softcap": 5.0, "window_size": (20, 0)}),
    "chunks with counts": Case("k8v4", (20, 40), q_len=128, heads=(1, 1), head_dim=64, appends=True, counts=(128, 5),
                               kernel="prefill+decode"),
    **{f"packed drafts, width {dim}": Case("int8", (70, 9, 30), heads=(4, 2), head_dim=dim, packed=(3, 0, 1))
       for dim in WIDTHS},
    **{f"packed step, width {dim}": Case("int4", (40, 150, 60), head_dim=dim, packed=(1, 128, 5), cache=PAGES,
                                         kernel="prefill+decode") for dim in WIDTHS},
    "packed step without room": Case("int8", (140, 130), heads=(1, 1), head_dim=64, packed=(128, 20), room=0,
                                     kernel="prefill+decode", cache={"incoherent": False}),
}
# fmt: on


def relative_error(x, expected):
    return float((x.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_codes_match_the_reference(case, on_path, device, draw, ints, assert_rows_close, monkeypatch, fresh_plans):
    (heads, kv_heads), batch, dim, dtype = case.heads, len(case.lengths), case.head_dim, case.dtype
    prompt, new = max(case.lengths), case.q_len * case.appends
    cache = KVCache(batch, prompt + new, kv_heads, dim, dtype=dtype, device=device, format=case.format, **case.cache)
    if cache.page_table is not None:
        cache.page_table.copy_(cache.page_table.flip(0, 1))
    if case.room is not None:
        monkeypatch.setattr(staging, "ROOM_BYTES", case.room)
    for x in (cache.k.view(torch.int16), cache.v.view(torch.int16), cache._encoding.scales):
        x.fill_(-1)  # unused slots have scales of NaN
    k, v = draw(2, batch, prompt + new, kv_heads, dim, dtype=dtype)
    k[..., -1] += 8  # for the centre to take off
    counts = case.packed or case.counts or [case.q_len] * batch
    q = draw(batch, max(counts), heads, dim, dtype=dtype)
    masks = {"causal": True, **{name: x for name, x in case.options.items() if name != "num_splits"}}
    masks |= {"sinks": draw(heads) + 2} if case.sinks else {}
    arguments = {
        **case.options,
        **masks,
        "config": on_path(fp8=case.format == "fp8", **case.config),
        "counts": case.counts,
    }
    arguments |= {"cache_leftpad": case.leftpad and ints(case.leftpad), "return_softmax_lse": True, "q": q}
    angles = draw(prompt + new, dim // 4).float()
    rope = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if case.appends else {}
    if case.appends:
        arguments |= {"k": k[:, prompt:], "v": v[:, prompt:], **rope}
    if case.packed:
        arguments["q"] = torch.cat([q[b, :count] for b, count in enumerate(counts)])
        arguments |= {"cu_seqlens_q": ints([0, *counts]).cumsum(0).int(), "max_seqlen_q": max(counts)}

    cache.append(k[:, :prompt], v[:, :prompt], counts=case.lengths, **rope)
    cache.append(k[:, :0], v[:, :0])
    plan = cache.explain(**arguments)
    out, lse = cache.attend(**arguments)

    assert plan.path == "reference" or dict(plan.details).get("kernel") == case.kernel
    if case.packed:
        out, lse = out.split(counts), lse.split(counts, 1)
    for b, (length, count) in enumerate(zip(case.lengths, counts, strict=True)):
        given_k, given_v = (torch.cat([x[b, :length], x[b, prompt : prompt + count]])[None] for x in (k, v))
        seen_q, held = q[b, None, :count], cache.read(b)
        if case.appends:
            given_k = reference.rotate(given_k, *rope.values())
            seen_q = reference.rotate(seen_q, *rope.values(), positions=ints(range(length, length + count)))
        for x, given, code in zip(held, (given_k, given_v), codes_of(FORMATS.get(case.format)), strict=True):
            assert relative_error(x, given[0]) < ROUNDING[code and code.bits]
        operands = seen_q.double(), *(x[None, case.leftpad[b] if case.leftpad else 0 :].double() for x in held)
        expected, expected_lse = reference.attention(*operands, return_softmax_lse=True, **masks)
        # The rotations round q and the output once more. A copy has the offset in its keys again, and rounds that too.
        assert_rows_close(out[b][None, :count], expected, epsilons=4 if case.kernel else 2)
        tolerance = 2 * torch.finfo(dtype).eps * (3 if case.kernel else 1)
        torch.testing.assert_close(lse[b][None, :, :count].double(), expected_lse, atol=tolerance, rtol=0)
        assert not out[b][count:].any()


@pytest.mark.parametrize("head_dim", [24, 128])
def test_the_kernel_stores_the_codes_that_the_reference_defines(head_dim, device, draw):
    cache = KVCache(1, 16, 1, head_dim, dtype=BF16, device=device, format="k8v4", incoherent=False)
    k, v = draw(2, 1, 16, 1, head_dim, dtype=BF16)
    k[:, 1::2], v[:, 3], v[:, 4, :, 0] = -k[:, ::2], 0, 50  # no centre; a row of zeros; an outlier
    cache.append(k, v)
    (k_words, k_step), (v_words, v_step) = reference.quantise(k, 8), reference.quantise(v, 4, 0.335)
    assert torch.equal(cache._encoding.scales[..., None].view(BF16), torch.stack([k_step, v_step], -1))
    for stored, words in ((cache.k, k_words), (cache.v, v_words)):
        assert (stored != words).float().mean() < 0.02  # a tie may go either way


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dim", WIDTHS)
def test_precision_does_not_depend_on_the_size_of_a_token(dim, name, device, draw, assert_rows_close):
    cache, q = KVCache(4, 16, 1, dim, dtype=BF16, device=device, format=name), draw(4, 1, 4, dim, dtype=BF16)
    sizes = torch.tensor([1e-6, 1e-3, 1, 1e9], device=device).view(4, 1, 1, 1)
    k, v = (draw(2, 4, 8, 1, dim).float() * sizes).to(BF16)
    cache.append(k.flip(0), v)
    cache.append(k, v * 2.0**-20)
    out = cache.attend(q, softmax_scale=1e-10)
    for b in range(4):
        held = cache.read(b)
        given = torch.cat([v[b], v[b] * 2.0**-20])
        assert max(map(relative_error, held[1], given)) < 1.5 * ROUNDING[FORMATS[name].values.bits]
        expected = reference.attention(q[b, None].double(), *(x[None].double() for x in held), softmax_scale=1e-10)
        assert_rows_close(out[b, None], expected)


@pytest.mark.parametrize("dim", WIDTHS)
def test_a_sink_without_a_value_does_not_drown_the_other_tokens(dim, on_path, device, draw, assert_rows_close):
    cache = KVCache(1, 64, 1, dim, dtype=BF16, device=device, format="int8")
    q, (k, v) = draw(1, 1, 1, dim, dtype=BF16), draw(2, 1, 64, 1, dim, dtype=BF16)
    k[:, 0], v[:, 0] = 24 / dim**0.5 * q[:, 0], 0  # it leads by about e**24, which float16 weights do not span
    cache.append(k, v)
    expected = reference.attention(q.double(), *(x[None].double() for x in cache.read(0)))
    assert_rows_close(cache.attend(q, config=on_path()), expected, epsilons=4)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize(("side", "value"), [(0, torch.nan), (1, torch.inf)])
@pytest.mark.parametrize("dim", WIDTHS)
def test_what_is_not_finite_shows_in_its_own_sequence(dim, side, value, on_path, device, draw):
    config, cache = on_path(), KVCache(2, 16, 1, dim, dtype=torch.float16, device=device, format="k8v4")
    new = draw(2, 2, 8, 1, dim)
    cache.append(*new)
    new[side, 1, 3, 0, 5] = value
    out = cache.attend(draw(2, 1, 4, dim), *new, config=config)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("dim", WIDTHS)
def test_the_largest_float16_stays_finite(dim, on_path, device, draw):
    config, cache = on_path(), KVCache(1, 8, 1, dim, dtype=torch.float16, device=device, format="int4")
    k = draw(1, 8, 1, dim)
    out = cache.attend(draw(1, 1, 4, dim), k, torch.full_like(k, 65504), config=config)
    assert relative_error(out, torch.full_like(out, 65504)) < ROUNDING[4]


@pytest.mark.parametrize("slope", [0.05, 0.5])
def test_scores_that_keep_rising_move_the_reference(slope, on_path, device, draw, assert_rows_close):
    """Only some of the rows', and by less or by more than float16 spans in each tile."""
    cache = KVCache(1, 600, 1, 128, dtype=torch.float16, device=device, format="int8", incoherent=False)
    q, (k, v) = draw(1, 1, 32, 128), draw(2, 1, 600, 1, 128)
    q[..., 0], k[0, :, 0, 0] = torch.linspace(-11, 11, 32), torch.arange(600) * slope
    cache.append(k, v)
    expected = reference.attention(q.double(), *(x[None].double() for x in cache.read(0)))
    assert_rows_close(cache.attend(q, num_splits=1, config=on_path()), expected, epsilons=32)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "most"), [("int8", 0.012), ("k8v4", 0.115), ("int4", 0.165)])
def test_no_bias_builds_up_over_a_long_row(name, most, draw):
    q, (k, v) = draw(1, 1, 32, 128, dtype=BF16), draw(2, 1, 131072, 1, 128, dtype=BF16)
    cache = KVCache(1, 131072, 1, 128, dtype=BF16, device="cuda", format=name)
    cache.append(k, v)
    out = cache.attend(q, num_splits=2)
    assert relative_error(out, reference.attention(q.double(), k, v)) < most
    assert relative_error(out, reference.attention(q.double(), *(x[None] for x in cache.read(0)))) < 0.004


@pytest.mark.gpu
def test_each_replay_sees_the_token_that_it_appends(draw, assert_rows_close):
    """Tiles are fetched while the append kernel runs. The new key outweighs the others, and crosses into a new tile."""
    cache = KVCache(3, 300, 1, 128, dtype=BF16, device="cuda", format="int4", page_size=16)
    cache.append(*draw(2, 3, 254, 1, 128, dtype=BF16), counts=[124, 1, 254])
    q, v = draw(2, 3, 1, 1, 128, dtype=BF16)
    graph = torch.cuda.CUDAGraph()
    cache.attend(q, q, v)
    with torch.cuda.graph(graph):
        out = cache.attend(q, q, v)
    for _ in range(6):
        q.copy_(draw(*q.shape)), v.copy_(draw(*v.shape))
        graph.replay()
        for b in range(3):
            expected = reference.attention(q[b, None].double(), *(x[None].double() for x in cache.read(b)))
            assert_rows_close(out[b, None], expected, epsilons=2)
    assert cache.lengths.tolist() == [131, 8, 261]
