import pytest
import torch

from fused_mqa import explain_sparse, new_sparse_cache, sparse_attention, write_sparse_cache
from tests.fused_mqa.sparse.cases import CASES, ON_A_GPU, Call, Case, filled

ROWS = [*CASES, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU)]


def shares_lists(keywords):
    return dict(explain_sparse(**keywords).details).get("tokens_per_list", 1) > 1


@pytest.mark.parametrize("name", ROWS)
def test_matches_dense_attention_over_the_chosen_keys(name, config_for, device, assert_rows_close):
    call = Call((CASES | ON_A_GPU)[name], device)
    config = config_for(call.keywords)
    out, lse = sparse_attention(**call.keywords, num_splits=call.case.splits, return_softmax_lse=True, config=config)
    if "shared" in name and config.path == "hopper":
        assert shares_lists(call.keywords)
    expected, expected_lse = call.expected()
    assert_rows_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=2e-3, rtol=0)


@pytest.mark.parametrize("splits", [1, 2])
def test_an_infinite_sink_takes_all_or_nothing(splits, config_for, device, assert_rows_close):
    call = Call(Case(heads=2, tokens=2, listed=9), device)
    sinks = torch.tensor([torch.inf, -torch.inf], device=device)
    out = sparse_attention(**call.keywords, sinks=sinks, num_splits=splits, config=config_for(call.keywords))
    assert_rows_close(out, call.expected()[0] * (sinks < 0)[:, None])


def test_scales_need_not_be_powers_of_two(config_for, device, draw, assert_rows_close):
    codes, scales, rope = (64 * draw(8, 512)).to(torch.float8_e4m3fn), draw(8, 4).float().abs() / 50, draw(8, 64)
    cache = torch.cat([x.view(torch.uint8) for x in (codes, scales, rope.bfloat16())], 1).view(2, 4, 1, 656)
    keys = torch.cat([codes.double() * scales.repeat_interleave(128, 1), rope.bfloat16()], 1)
    q, indices = draw(1, 8, 576, dtype=torch.bfloat16), torch.arange(8, dtype=torch.int32, device=device)[None]
    keywords = {"q": q, "cache": cache.view(torch.float8_e4m3fn), "indices": indices}
    out = sparse_attention(**keywords, config=config_for(keywords))
    assert_rows_close(out, (q.double() @ keys.T / 24).softmax(-1) @ keys[:, :512])


@pytest.mark.parametrize("format", [656, 584, 528, 288, torch.float8_e4m3fn], ids=str)
def test_a_chosen_nan_shows_in_its_token_alone(format, config_for, device, draw, ints):
    keys = draw(2, 576 if format == 656 else 512)
    keys[1, 7] = torch.nan
    q = draw(2, 8, keys.shape[1], dtype=torch.bfloat16)
    keywords = {"q": q, "cache": filled(format, keys, 2), "indices": ints([[0, 0], [0, 1]])}
    out = sparse_attention(**keywords, num_splits=1, config=config_for(keywords))
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize(("format", "heads"), [(656, 8), (656, 64), (584, 8), (528, 8)])
@pytest.mark.parametrize(("column", "code"), [(3, 0x7F), (446, 0xFF)])
def test_a_nan_code_under_a_finite_scale_shows(format, heads, column, code, config_for, draw, ints):
    """As a writer leaves it whose scale passes over a NaN."""
    cache = filled(format, draw(2, 576 if format == 656 else 512), 1)
    cache[0, 0, 0, column] = code
    q = draw(2, heads, 576 if format == 656 else 512, dtype=torch.bfloat16)
    keywords = {"q": q, "cache": cache, "indices": ints([[1, -1], [0, 1]])}
    out = sparse_attention(**keywords, num_splits=1, config=config_for(keywords))
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("format", "value"), [(torch.bfloat16, torch.nan), (torch.bfloat16, -torch.inf), (584, torch.nan)], ids=str
)
def test_tokens_that_share_a_list_keep_their_own_keys(format, value, device, draw, assert_rows_close):
    """Slots 2**15 apart meet in the table of hashes. One token repeats an index, and one has chosen a bad key."""
    keys, q = draw(3 << 15, 512), draw(1056, 8, 512, dtype=torch.bfloat16)
    keys[5000, 300] = value
    places = torch.arange(1056, device=device)[:, None] * 7 + torch.arange(1024, device=device)
    indices = (places % 700 + (places % 3 << 15)).int()
    indices[3, :500], indices[18, 77] = indices[2, 0], 5000
    keywords = {"q": q, "cache": filled(format, keys, 64), "indices": indices}
    assert shares_lists(keywords)
    out, alone = sparse_attention(**keywords), sparse_attention(**keywords, num_splits=1)
    others = torch.arange(1056, device=device) != 18
    assert out[18].isnan().all() and torch.equal(out[others], sparse_attention(**keywords)[others])
    assert_rows_close(out[others], alone[others].double())


@pytest.mark.gpu
def test_a_cache_past_4_gib(config_for, device, draw, assert_rows_close):
    keys, q = draw(128, 576), draw(1, 8, 576, dtype=torch.bfloat16)
    cache, indices = new_sparse_cache(110_000, 64, 656, device), torch.arange(128, dtype=torch.int32, device=device)
    far = len(cache) * 64 - 1 - 3 * indices
    write_sparse_cache(cache, keys, far)
    config = config_for({"q": q, "cache": cache, "indices": far[None]})
    near = sparse_attention(q, filled(656, keys, 64), indices[None], config=config)
    assert near.any() and torch.equal(sparse_attention(q, cache, far[None], config=config), near)


@pytest.mark.gpu
def test_a_graph_follows_the_indices_and_lengths(config_for, device, assert_rows_close):
    case = ON_A_GPU["656, 16 heads, 5 tokens of 2K"]
    first, second = Call(case, device), Call(case, device, seed=1)
    keywords = first.keywords | {"config": config_for(first.keywords), "return_softmax_lse": True}
    sparse_attention(**keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = sparse_attention(**keywords)
    for name in ("q", "cache", "indices", "lengths", "sinks"):
        keywords[name].copy_(second.keywords[name])
    graph.replay()
    assert_rows_close(out, second.expected()[0])
