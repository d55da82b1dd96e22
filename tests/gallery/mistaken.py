"""Attention as people write it, right and then with one mistake each. `fabench check` must tell them apart."""

import itertools
import math
from functools import partial

import torch

TILE = 64


def tiled(q, k, v, causal, window_size=(-1, -1), softcap=0.0, softmax_scale=None, return_softmax_lse=False, **layout):
    """Online softmax over padded tiles, for dense, packed, cached and paged inputs, and for steps."""
    bug = layout.pop("bug", None)
    options = {"causal": causal, "window": window_size, "softcap": softcap, "scale": softmax_scale, "bug": bug}
    options |= {"sinks": layout.pop("sinks", None), "chunk": layout.pop("attention_chunk", 0)}
    if bug == "packed_drops_the_softcap" and "cu_seqlens_k" in layout:
        options["softcap"] = 0.0
    if bug == "swaps_the_windows_sides" and not causal:
        options["window"] = window_size[::-1]
    if bug == "takes_k_and_v_for_two_tensors" and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr():
        v = k
    if bug == "scores_of_the_latent_alone" and k.data_ptr() == v.data_ptr():
        q = q * (torch.arange(q.shape[-1], device=q.device) < v.shape[-1])
    if bug == "ignores_strides":
        q, k, v = (x.as_strided(x.shape, torch.empty(x.shape).stride()) for x in (q, k, v))
    results = [_sequence(*each, **options) for each in _sequences(q, k, v, bug, **layout)]
    spare = q[..., 0, 0].numel() - sum(len(out) for out, _ in results)
    results.append((q.new_zeros(spare, q.shape[-2], v.shape[-1]), q.new_zeros(spare, q.shape[-2])))
    out = torch.cat([out for out, _ in results]).unflatten(0, q.shape[:-2]).to(q.dtype)
    lse = torch.cat([lse for _, lse in results]).view(q.shape[:-1]).mT
    return (out, lse) if return_softmax_lse else out


def _sequences(q, k, v, bug, cu_seqlens_q=None, cu_seqlens_k=None, cache_seqlens=None, page_table=None, **more):
    if cu_seqlens_k is not None:
        spans = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
        for (a, b), (c, d) in zip(*spans, strict=True):
            c = 0 if bug == "sees_earlier_sequences" else c
            yield q[a:b], k[c:d], v[c:d], d - c
        return
    if page_table is not None:
        pages = page_table.flatten().sort().values.view_as(page_table) if bug == "pages_in_order" else page_table
        if bug == "one_owner_for_each_page":
            rows = torch.arange(len(pages), device=pages.device)[:, None].expand_as(pages)
            owners = rows.new_zeros(len(k)).scatter_reduce(0, pages.flatten().long(), rows.flatten(), "amax")
            pages = torch.where(owners[pages.long()] == rows, pages, 0)
        slots = 1 << k.shape[1].bit_length() - 1 if bug == "pages_of_a_power_of_two" else None
        k, v = (x.float()[pages.long(), :slots].flatten(1, 2) for x in (k, v))
    if "k_descale" in more:
        scales = [
            more[name][:1] if bug == "first_sequences_scales" else more[name] for name in ("k_descale", "v_descale")
        ]
        k, v = (x.float() * scale[:, None, :, None] for x, scale in zip((k, v), scales, strict=True))
    if cu_seqlens_q is not None:
        q, cache_seqlens = _requests(q, cu_seqlens_q, cache_seqlens, bug)
    lengths = [k.shape[1]] * len(q) if cache_seqlens is None else cache_seqlens.tolist()
    lengths = {"ignores_lengths": [k.shape[1]] * len(q), "first_length_for_all": lengths[:1] * len(q)}.get(bug, lengths)
    for index, length in enumerate(lengths):
        owner = 0 if bug == "first_sequences_keys" else index
        end = None if bug == "masks_unused_slots" else length
        yield q[index], k[owner, :end], v[owner, :end], length


def _requests(q, offsets, lengths, bug):
    if bug == "plans_once":
        offsets, lengths = vars(offsets).setdefault("plan", (offsets.clone(), lengths.clone()))
    rows = offsets.diff().tolist()
    if bug == "last_request_takes_the_rest":
        rows[-1] = len(q) - int(offsets[-2])
    if bug == "single_tokens_come_first":
        rows.sort(key=lambda count: count > 1)
    if bug == "stops_at_a_padded_request" and 0 in rows:
        rows = rows[: rows.index(0)] + [0] * (len(rows) - rows.index(0))
    return q[: sum(rows)].split(rows), lengths


def _sequence(q, k, v, length, *, causal, window, softcap, scale, sinks, chunk, bug):
    rows, heads, dim = q.shape
    group = heads // k.shape[1]
    owners = torch.arange(heads) % k.shape[1] if bug == "interleaves_groups" else torch.arange(heads) // group
    if bug == "groups_of_a_power_of_two":
        owners = (torch.arange(heads) >> group.bit_length() - 1).clamp(max=k.shape[1] - 1)
    if bug == "groups_of_up_to_8":
        q = q[:, torch.arange(heads) // group * group + torch.arange(heads) % group % 8]
    if bug == "bf16_through_fp16":
        v = v.half()
    if bug == "secretly_fp8":
        q, k = (x.clamp(-448, 448).to(torch.float8_e4m3fn) for x in (q, k))
    q, k, v = q.float().transpose(0, 1), *(x.float()[:, owners].transpose(0, 1) for x in (k, v))
    if scale is None or bug == "ignores_the_scale":
        scale = {"scale_of_width_128": 128, "scale_of_the_values_width": v.shape[-1]}.get(bug, dim) ** -0.5
    position = torch.arange(rows, device=q.device)[:, None] + (0 if bug == "aligns_top_left" else length - rows)
    top = q.new_full((heads, rows, 1), 0 if bug in ("no_maximum", "maximum_starts_at_0") else -torch.inf)
    total, out = torch.zeros_like(top), q.new_zeros(heads, rows, v.shape[-1])
    end = {"drops_the_newest_key": length - (length > 512), "drops_the_partial_tile": length // TILE * TILE or length}
    step = TILE if length < 1000 else 16 * TILE
    for start in range(0, end.get(bug, length), step):
        keys, values = (_padded(x[:, start : start + step], step) for x in (k, v))
        scores = _capped(q @ keys.mT * scale, softcap, bug)
        index = start + torch.arange(step, device=q.device)
        seen = _seen(index, position, end.get(bug, length), causal, window, bug)
        if chunk:
            origin = length - rows if bug == "chunks_count_from_the_first_query" else 0
            same = (index - origin) // chunk == (position - origin) // chunk
            seen = seen & (index > position - chunk if bug == "chunk_as_a_window" else same)
        scores = scores.masked_fill(~seen, -1e4 if bug == "finite_mask" else -torch.inf)
        new_top = top if bug == "no_maximum" else torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        shift = new_top.nan_to_num(neginf=0)
        weights, decay = (scores - shift).exp(), 1 if bug == "forgets_to_rescale" else (top - shift).exp()
        out, total, top = out * decay + weights @ values, total * decay + weights.sum(-1, keepdim=True), new_top
        if bug == "sums_in_16_bits":
            out = out.half().float()
    if sinks is not None:
        out, total, top = _with_sinks(out, total, top, sinks, length, bug)
    out = out / (total if bug == "nan_without_keys" else total.masked_fill(total == 0, 1))
    lse = (top + total.log())[..., 0].T.detach()
    lse = {
        "lse_is_nan": lse * torch.nan,
        "lse_in_base_2": lse * 1.442695,
        "lse_without_maximum": total.log()[..., 0].T,
    }.get(bug, lse)
    if bug == "lse_without_the_sink" and sinks is not None:
        lse = lse + torch.log1p(-(sinks - lse).exp())
    return out.transpose(0, 1), lse


def _with_sinks(out, total, top, sinks, length, bug):
    sinks = {
        "first_heads_sink_for_all": sinks[:1],
        "sink_in_every_split": sinks + math.log(max(1, length // 1024)),
        "halves_the_sinks_gradient": sinks / 2 + (sinks / 2).detach(),
    }.get(bug, sinks)[:, None, None]
    new_top = torch.maximum(top, sinks.detach())
    decay = (top - new_top).exp()
    return out * decay, total * decay + (sinks - new_top).exp(), new_top


def _padded(x, rows):
    return torch.nn.functional.pad(x, (0, 0, 0, rows - x.shape[1]))


def _capped(scores, softcap, bug):
    if not softcap or (bug == "ignores_softcap_50" and softcap == 50):
        return scores
    if bug == "softcap_by_clamping":
        return scores.clamp(-softcap, softcap)
    capped = softcap * torch.tanh(scores / softcap)
    return scores + (capped - scores).detach() if bug == "gradient_skips_softcap" else capped


def _seen(keys, position, end, causal, window, bug):
    left, right = window[0], 0 if causal else window[1]
    if bug == "ignores_causal_for_few_queries" and len(position) <= 4 and end > 16384:
        right = -1
    if right >= 0:
        right += {"sees_the_next_key": 1, "misses_the_diagonal": -1}.get(bug, 0)
    seen = (keys < end) | (bug == "tail_unmasked" and end >= 1000)
    seen = seen & ((keys <= position + right) | (right == -1 and bug != "misses_the_diagonal"))
    if left >= 0:
        seen = seen & (keys >= position - left - {"window_too_wide": 1, "window_too_narrow": -1}.get(bug, 0))
    return seen & (keys != 255) if bug == "skips_one_key" else seen


def unfused(q, k, v, causal):
    """Right, and as coarse as PyTorch gets: every step in the inputs' type."""
    group = q.shape[2] // k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    rows, keys = scores.shape[-2:]
    if causal:
        scores = scores.masked_fill(
            torch.ones(rows, keys, dtype=bool, device=q.device).triu(keys - rows + 1), -torch.inf
        )
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)


def in_fp8(q, k, v, **keywords):
    """Right at `--precision fp8`."""

    def rounded(x):
        scale = x.float().nan_to_num().abs().amax().clamp(min=1e-9) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    result = tiled(*(x if x.itemsize == 1 else rounded(x) for x in (q, k, v)), **keywords)
    return result if isinstance(result, tuple) else result.to(q.dtype)


def picky(q, k, v, causal):
    """Right, where it accepts the call."""
    assert q.shape[2] == k.shape[2], "no groups"
    if {q.shape[-1], v.shape[-1]} != {64} or q.dtype != torch.bfloat16:
        raise ValueError("bf16 of width 64 only")
    if q.shape[1] % 64 or k.shape[1] % 64:
        raise NotImplementedError("whole tiles only")
    return tiled(q, k, v, causal)


def leaves_a_row_unwritten(q, k, v, **keywords):
    out = torch.empty_like(q)
    out[:, :256] = tiled(q, k, v, **keywords)[:, :256]
    return out


def scales_q_in_place(q, k, v, **keywords):
    return tiled(q.mul_(q.shape[-1] ** -0.5), k, v, **keywords | {"softmax_scale": 1.0})


def zeroes_ten_late_rows(q, k, v, **keywords):
    return tiled(q, k, v, **keywords).index_fill(1, torch.arange(q.shape[1], device=q.device)[2500:2510], 0)


def always_returns_a_nan_lse(q, k, v, causal):
    return tiled(q, k, v, causal, return_softmax_lse=True, bug="lse_is_nan")


def forgets_the_last_keys_gradient(q, k, v, **keywords):
    return tiled(q, k, torch.cat([v[:, :-1], v[:, -1:].detach()], 1), **keywords)


def averages_a_groups_gradients(q, k, v, **keywords):
    share = k.shape[2] / q.shape[2]
    return tiled(q, k * share + (k * (1 - share)).detach(), v, **keywords)


def only_pages_and_no_maximum(q, k, v, causal, cache_seqlens, page_table):
    assert q.shape[1] == 1 and q.shape[-1] == v.shape[-1] == 64 and k.shape[1] == 64
    return tiled(q, k, v, causal, cache_seqlens=cache_seqlens, page_table=page_table, bug="no_maximum")


def asserts_that_its_output_is_finite(q, k, v, causal):
    out = tiled(q, k, v, causal, bug="no_maximum")
    assert out.isfinite().all()
    return out


def nan_without_keys_or_an_lse(q, k, v, causal, sinks=None, **layout):
    if layout.keys() - {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "return_softmax_lse"}:
        raise NotImplementedError
    layout.pop("return_softmax_lse", None)
    return tiled(q, k, v, causal, sinks=sinks, bug="nan_without_keys", **layout)


_kept = {}


def returns_one_buffer(q, k, v, causal):
    return _kept.setdefault((q.shape, q.dtype), torch.empty_like(q)).copy_(tiled(q, k, v, causal))


class _SavesInAGlobal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal):
        _kept["saved"] = [x.detach().requires_grad_() for x in (q, k, v)], causal
        return tiled(q, k, v, causal)

    @staticmethod
    def backward(ctx, d_out):
        qkv, causal = _kept["saved"]
        with torch.enable_grad():
            return *torch.autograd.grad(tiled(*qkv, causal), qkv, d_out), None


def saves_in_a_global(q, k, v, causal):
    return _SavesInAGlobal.apply(q, k, v, causal)


def __getattr__(bug):
    if bug.startswith("_"):
        raise AttributeError(bug)
    return partial(tiled, bug=bug)
