"""`flash_attn_with_kvcache` with packed new tokens gives what each sequence gets from a call of its own."""

import pytest
import torch

from fused_mqa import UnsupportedError, fused_mqa_kernel
from fused_mqa.flash_attn_interface import flash_attn_with_kvcache
from tests.fused_mqa.integrations.test_torch import BACKEND
from tests.fused_mqa.prefill.cases import rel_error

E4M3 = torch.float8_e4m3fn
# The third sequence has no room. Row 0 of the new tokens, and their last, belong to no sequence.
CACHED, NEW, QUERIES, ROWS = [5, 0, 30, 17], [1, 4, 5, 8, 8], [0, 3, 4, 6, 8], [4, 0, 2, 1]
CASES = {
    "plain": {},
    "pages and RoPE": {"paged": True, "rope": True, "causal": True},
    "RoPE without a mask": {"rope": True, "rotary_seqlens": [9, 3, 0, 1], "rotary_interleaved": False},
    "even queries": {"even_q": True, "rope": True, "window_size": (4, 0), "cache_leftpad": [2, 0, 0, 9]},
    "even new tokens": {"even_k": True, "causal": True},
    "e4m3 cache": {"cache_type": E4M3, "paged": True, "causal": True},
    "all in e4m3": {"cache_type": E4M3, "q_type": E4M3, "rope": True, "causal": True},
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_a_call_for_each_sequence(case, on_path, draw, ints):
    options = dict(CASES[case])
    paged, rope, even_q, even_k = (options.pop(name, False) for name in ("paged", "rope", "even_q", "even_k"))
    cache_type, q_type = (options.pop(name, torch.float16) for name in ("cache_type", "q_type"))
    if (config := on_path(fp8=cache_type == E4M3)) and config.path == "portable" and torch.cuda.is_available():
        pytest.skip("FA3's functions cannot choose a path")
    own = {name: ints(options.pop(name)) for name in ("rotary_seqlens", "cache_leftpad") if name in options}
    own |= {"cache_seqlens": ints(CACHED), "cache_batch_idx": ints(ROWS)}
    for name, dtype in (("q", q_type), ("k", cache_type), ("v", cache_type)):
        if dtype == E4M3:
            own[f"{name}_descale"] = draw(4, 2).float().abs() / 4 + 0.5
    if paged:
        options["page_table"] = ints(range(20)).flip(0).view(5, 4)
    if rope:
        angles = draw(32, 8).float()
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    q, new = draw(8, 4, 32, dtype=q_type), draw(2, 9, 2, 32, dtype=q_type)
    caches = draw(2, *((20, 8) if paged else (5, 32)), 2, 32, dtype=cache_type)
    expected_caches, queries, tokens = caches.clone(), QUERIES, NEW
    given = {"q": q, "cu_seqlens_q": ints(QUERIES), "max_seqlen_q": 3}
    given_new = {"k": new[0], "v": new[1], "cu_seqlens_k_new": ints(NEW)}
    if even_q:
        given, queries = {"q": q.view(4, 2, 4, 32)}, range(0, 9, 2)
    if even_k:
        given_new, tokens = dict(zip("kv", new[:, :8].unflatten(1, (4, 2)), strict=True)), range(0, 9, 2)

    out = flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **given, **given_new, **own, **options)

    for b in range(4):
        rows, k_and_v = slice(queries[b], queries[b + 1]), new[:, None, tokens[b] : tokens[b + 1]]
        alone = {name: x[b : b + 1] for name, x in own.items()}
        expected = fused_mqa_kernel(q[None, rows], *expected_caches, *k_and_v, **alone, **options)
        if expected.isnan().any():
            assert b == 2 and out.view(q.shape)[rows].isnan().all()
        else:
            assert rel_error(out.view(q.shape)[rows], expected[0].double()) < 2 * torch.finfo(out.dtype).eps
    assert torch.equal(caches.float(), expected_caches.float())
    assert own["cache_seqlens"].tolist() == CACHED


@pytest.fixture
def step(draw, ints):
    tensors = {"q": draw(3, 2, 16), "k_cache": draw(2, 8, 1, 16), "v_cache": draw(2, 8, 1, 16), "max_seqlen_q": 2}
    offsets = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new"], ints([0, 1, 3]))
    return tensors | offsets | {"k": draw(3, 1, 16), "v": draw(3, 1, 16), "cache_seqlens": 4}


def test_it_compiles_whole(step):
    torch.compiler.reset()
    out = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=BACKEND)(**step)
    assert torch.equal(step["k_cache"][1, 4:6], step["k"][1:]) and torch.equal(out, flash_attn_with_kvcache(**step))


def test_backward_to_the_new_tokens_raises(step):
    step["k"].requires_grad_()
    with pytest.raises(UnsupportedError, match="no backward pass"):
        flash_attn_with_kvcache(**step).sum().backward()


def test_errors_name_the_argument_and_nothing_is_written(step, ints):
    before, table = step["k_cache"].clone(), step["k"][:, 0, :8]
    for wrong, message in [
        ({"cu_seqlens_k_new": ints([0, 3])}, r"cu_seqlens_k_new must be \[3\]"),
        ({"cu_seqlens_k_new": ints([0, 1, 3]).long()}, "cu_seqlens_k_new must be int32"),
        ({"k": step["k"][None]}, "k must be"),
        ({"v": None}, "v must be a tensor"),
        ({"v": step["v"].float()}, "v must be torch.float16"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": -1}, "cache_seqlens must be"),
        ({"softcap": -1}, "softcap"),
        ({"rotary_cos": table}, "rotary_cos"),
        ({"rotary_cos": table, "rotary_sin": table}, "rotary_cos has 3 positions"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            flash_attn_with_kvcache(**step | wrong)
    assert torch.equal(step["k_cache"], before)
