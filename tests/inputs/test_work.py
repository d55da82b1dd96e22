import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabench.inputs.work import sequence_lengths, work_of
from tests.inputs.cases import small_case


@pytest.mark.parametrize(("q_len", "kv_len", "pairs"), [(2, 5, 9), (5, 2, 3), (4, 4, 10), (1, 100, 100)])
def test_causal_flops_count_unmasked_pairs_and_are_not_halved(q_len, kv_len, pairs):
    assert work_of(small_case(q_len=q_len, kv_len=kv_len)).flops == 4 * 32 * 4 * pairs


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 20), st.integers(1, 20), st.booleans(), st.none() | st.integers(0, 25), st.booleans())
def test_work_matches_a_count_pair_by_pair(q_len, kv_len, causal, window, ragged):
    case = small_case(q_len=q_len, kv_len=kv_len, causal=causal, window=window, ragged=ragged, batch=3)
    pairs = queries = keys = 0
    for q, kv in sequence_lengths(case):
        ahead = [(j, j - (i + kv - q)) for i in range(q) for j in range(kv)]
        seen = [j for j, by in ahead if not (causal and by > 0) and (window is None or abs(by) <= window)]
        pairs, queries, keys = pairs + len(seen), queries + q, keys + len(set(seen))
    work = work_of(case)
    assert work.flops == 4 * 32 * 4 * pairs
    assert work.moved_bytes == 2 * 32 * (2 * 4 * queries + 2 * 2 * keys)


@pytest.mark.parametrize(
    ("keys", "per_pair", "per_query", "per_key"),
    [
        ({}, 32 + 8, 32 + 8, 32 + 8),
        ({"latent": True}, 32 + 8, 32 + 8, 32),
        ({"op": "backward"}, 3 * 32 + 2 * 8, 2 * 32 + 2 * 8, 2 * 32 + 2 * 8),
    ],
)
def test_each_product_and_tensor_counts_with_its_own_width(keys, per_pair, per_query, per_key):
    work = work_of(small_case(q_len=5, kv_len=7, causal=False, head_dim_v=8, **keys))
    assert work.flops == 2 * per_pair * 4 * 5 * 7
    assert work.moved_bytes == 2 * (4 * 5 * per_query + 2 * 7 * per_key)


def test_an_fp8_cache_has_half_the_bytes():
    case = small_case(op="decode", kv_len=1024)
    assert work_of(case).input_bytes - work_of(case, (2, 1, 1)).input_bytes == 2 * 1024 * 2 * 32


def test_ragged_lengths_are_seeded_and_reach_the_full_length():
    case = small_case(op="decode", q_len=4, kv_len=800, batch=16, ragged=True)
    lengths = sequence_lengths(case)
    assert lengths == sequence_lengths(case) != sequence_lengths(case.model_copy(update={"input_seed": 1}))
    assert max(lengths) == (4, 800)
    assert 100 <= min(lengths).kv < 400


def test_compute_bounds_latent_decode_from_128_heads():
    cases = (small_case(op="decode", latent=True, kv_heads=1, heads=heads, seq_len=4096) for heads in (64, 128))
    assert [case.bound for case in cases] == ["memory", "compute"]
