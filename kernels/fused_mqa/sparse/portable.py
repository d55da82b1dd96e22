"""The sparse kernel in plain Triton, for any GPU and every format. A program's rows are heads of one token."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.scores import Scores, logits
from fused_mqa.sm90 import pdl
from fused_mqa.sparse.arguments import SIZES, Keys, Place, Results, locate, share_of
from fused_mqa.sparse.formats import load_keys
from fused_mqa.sparse.results import destination, finish
from fused_mqa.split.arguments import NO_SCORE


class _Softmax(NamedTuple):
    top: tl.tensor
    total: tl.tensor
    sums: tl.tensor


@triton.jit(do_not_specialize=SIZES)
def sparse_kernel(
    q: tl.tensor, stride_token: tl.tensor, stride_head: tl.tensor, keys: Keys, extra: Keys, scores: Scores,
    results: Results, tokens: tl.tensor, splits: tl.tensor, slots: tl.tensor, listed: tl.tensor,
    extra_slots: tl.tensor, extra_listed: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A cache has so many `slots`, and each token has `listed` indices into it."""
    ROWS: tl.constexpr = spec.block_q
    place = locate(tl.program_id(0), splits, spec)
    heads, dims = place.first_head + tl.arange(0, ROWS), tl.arange(0, spec.v_dim)[None, :]
    rows, exists = (q + place.token * stride_token + heads.to(tl.int64) * stride_head)[:, None], heads < spec.heads
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    main = tl.load(rows + dims, exists[:, None], other=0.0)
    if spec.rope_dim:
        rope = tl.load(rows + spec.v_dim + tl.arange(0, spec.rope_dim)[None, :], exists[:, None], other=0.0)
    else:
        rope = main
    zeros = tl.zeros([ROWS], tl.float32)
    state = _Softmax(zeros + NO_SCORE, zeros, tl.zeros([ROWS, spec.v_dim], tl.float32))
    state = _attend(state, main, rope, keys, slots, listed, place, splits, scores, spec.format, spec.page_size, spec)
    if spec.extra_page_size:
        state = _attend(
            state, main, rope, extra, extra_slots, extra_listed, place, splits, scores, spec.extra_format,
            spec.extra_page_size, spec,
        )  # fmt: skip
    factor = finish(state.top, state.total, scores, results, place, heads, tokens, splits, spec.heads)
    to = destination(results, place, heads, splits, spec)
    tl.store(to[:, None] + dims, narrow(state.sums * factor[:, None], to.dtype.element_ty), exists[:, None])


@triton.jit
def _attend(
    state: _Softmax, main: tl.tensor, rope: tl.tensor, keys: Keys, slots: tl.tensor, listed: tl.tensor, place: Place,
    splits: tl.tensor, scores: Scores, FORMAT: tl.constexpr, PAGE_SIZE: tl.constexpr, spec: tl.constexpr,
) -> _Softmax:  # fmt: skip
    top, total, sums = state
    first, end = share_of(keys, listed, place, splits, spec)
    indices, lanes = keys.indices + place.token * keys.stride_indices, tl.arange(0, spec.block_k)
    ahead = tl.load(indices + first + lanes, first + lanes < end, other=-1)
    for start in range(first, end, spec.block_k):
        following = start + spec.block_k + lanes
        chosen, ahead = ahead, tl.load(indices + following, following < end, other=-1)
        exists = (chosen >= 0) & (chosen < slots)  # other slots are never read, since they may hold NaN
        pages, offsets = keys.data + (chosen // PAGE_SIZE).to(tl.int64) * keys.stride_page, chosen % PAGE_SIZE
        values, others = load_keys(
            pages, offsets.to(tl.int64), keys.stride_token, exists, main.dtype, FORMAT, PAGE_SIZE, spec
        )
        products = dot(main, tl.trans(values))
        if spec.rope_dim:
            products = dot(rope, tl.trans(others), products)
        x = tl.where(exists[None, :], logits(products * scores.scale, scores), float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(x - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        sums = dot(narrow(weights, values.dtype), values, sums * decay[:, None])
    return _Softmax(top, total, sums)
