"""A case's tensors, in the layout that FA3's functions take."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fabench.inputs.chosen import indices_of, is_chosen
from fabench.inputs.e4m3 import movable, quantise, rescale
from fabench.inputs.mods import Mods
from fabench.inputs.work import Lengths, sequence_lengths, visible_keys
from fabench.suite import Case

QKV = tuple[Tensor, Tensor, Tensor]
_IN_THE_INDICES = ("cache_seqlens", "page_table", "causal")  # so a sparse kernel does not get them


def is_packed(case: Case) -> bool:
    """Whether the keys are packed, as the queries then are too."""
    return not case.operation.cached and case.ragged


def _packs_queries(case: Case) -> bool:
    return is_packed(case) or case.operation.mixed or case.operation.sparse


@dataclass(frozen=True)
class Inputs:
    """q, k and v are `[batch, seq, heads, dim]`, with two exceptions.

    A packed batch and the queries of a step or a sparse case are `[tokens, heads, dim]`, and a paged cache is
    `[pages, page_size, heads, dim]`. In a latent case, v is a view of k.
    """

    case: Case
    lengths: list[Lengths]
    q: Tensor
    k: Tensor
    v: Tensor
    # The keywords that describe the tensors, such as cache_seqlens, page_table, cu_seqlens_q or k_descale.
    layout: dict[str, Any] = field(default_factory=dict)
    d_out: Tensor | None = None  # in a backward case, the gradient of the output
    softmax_scale: float | None = None  # only `fabench check` sets it
    sinks: Tensor | None = None  # float32 `[heads]`, of values that bfloat16 holds
    mods: Mods = field(default_factory=Mods)
    # Of the operands that a user's `prepare` made: the keywords that it added, and the inputs that it was given.
    prepared: dict[str, Any] = field(default_factory=dict)
    source: "Inputs | None" = None
    # By kernel and settings. Every copy shares them, as the layers of a model do.
    plans: dict[Any, dict[str, Any]] = field(default_factory=dict)

    @property
    def scale(self) -> float:
        return self.case.head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def qkv(self) -> QKV:
        return self.q, self.k, self.v

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.case.v_dim

    @property
    def like_out(self) -> Tensor:
        """Has the output's shape and device, and no values."""
        return self.q.new_empty(()).expand(self.out_shape)

    @property
    def leaves(self) -> dict[str, Tensor]:
        """What a backward pass gives the gradients of."""
        return dict(zip("qkv", self.qkv, strict=True)) | ({} if self.sinks is None else {"sinks": self.sinks})

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        every = self.leaves | {"d_out": self.d_out} | self.layout
        return {name: x for name, x in every.items() if isinstance(x, Tensor)}

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.named_tensors.values())

    @property
    def mask(self) -> dict[str, Any]:
        """`causal`, and the other keywords that shape the scores where the case has them."""
        keywords: dict[str, Any] = {"causal": self.case.causal}
        if self.case.window is not None:
            keywords["window_size"] = self.case.window_size
        if self.case.attention_chunk:
            keywords["attention_chunk"] = self.case.attention_chunk
        if self.case.softcap:
            keywords["softcap"] = self.case.softcap
        if self.softmax_scale is not None:
            keywords["softmax_scale"] = self.softmax_scale
        if self.sinks is not None:
            keywords["sinks"] = self.sinks
        return keywords

    @property
    def keywords(self) -> dict[str, Any]:
        if not self.case.operation.sparse:
            return self.layout | self.mask
        keywords = {name: x for name, x in (self.layout | self.mask).items() if name not in _IN_THE_INDICES}
        return ({"extra_cache": self.k[1:]} if self.case.extra_topk else {}) | keywords

    @property
    def has_own_mask(self) -> bool:
        """Whether what a query sees follows from more than its position."""
        return self.mods.mask is not None or self.case.operation.sparse

    def without_unchosen(self, keys: Tensor, sequence: int, filler: float = 0.0) -> Tensor:
        """A sparse sequence's `[keys, 1, dim]`, with `filler` for each key that no query has chosen."""
        is_used = is_chosen(self.case, sequence, self.lengths[sequence], keys.device).any(0)
        return keys.where(is_used[:, None, None], filler)

    def bound_mods(self) -> dict[str, Any]:
        """The case's `mask_mod` and `score_mod`, as FlexAttention takes them."""
        mods = {"mask_mod": self.mods.mask, "score_mod": self.mods.score}
        return {name: mod.bound(self.lengths, self.case.heads, self.q.device) for name, mod in mods.items() if mod}

    @cached_property
    def starts(self) -> list[Lengths]:
        """How many queries and keys precede each sequence."""
        return list(accumulate(self.lengths, lambda a, b: Lengths(a.q + b.q, a.kv + b.kv), initial=Lengths(0, 0)))

    def sequence(self, index: int) -> QKV:
        """One sequence's values as a batch of one, without unused slots. Those that have a descale are float32."""
        lengths, (start, end) = self.lengths[index], self.starts[index : index + 2]
        q = self.q[start.q : end.q] if _packs_queries(self.case) else self.q[index]
        if is_packed(self.case):
            k, v = self.k[start.kv : end.kv], self.v[start.kv : end.kv]
        elif self.case.page_size is None:
            k, v = self.k[index], self.v[index]
        else:
            pages = self.layout["page_table"][index, : math.ceil(lengths.kv / self.case.page_size)]
            k, v = gather_pages(self.k, pages), gather_pages(self.v, pages)
        q, k, v = (
            x if (scales := self.layout.get(f"{name}_descale")) is None else rescale(x, scales[index])
            for name, x in zip("qkv", (q, k[: lengths.kv], v[: lengths.kv]), strict=True)
        )
        if self.case.operation.sparse:  # whose other keys may be NaN
            k = self.without_unchosen(k, index)
            v = latent_values(self.case, k)
        return q[None], k[None], v[None]

    def joined(self, sequences: Iterable[Tensor]) -> Tensor:
        """Each sequence's `[seq, heads, ...]` in the layout of q, with zeros in rows that belong to none."""
        rows = torch.cat(list(sequences))
        if spare := math.prod(self.q.shape[:-2]) - len(rows):
            rows = torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])])
        return rows.unflatten(0, self.q.shape[:-2])

    def place(self, row: int, head: int, keys: bool = False) -> str:
        """Where a query, or with `keys` a key, lies that is counted through all sequences."""
        starts = [start.kv if keys else start.q for start in self.starts]
        sequence = bisect_right(starts, row) - 1
        return f"sequence {sequence}, {'key' if keys else 'query'} {row - starts[sequence]}, head {head}"

    def lse_rows(self, lse: Any) -> Tensor | None:
        """A log-sum-exp as `[tokens, heads]`; None unless it is `[batch, heads, seq]`, or packed `[heads, tokens]`."""
        *outer, tokens, heads, _ = self.q.shape
        if not (isinstance(lse, Tensor) and lse.is_floating_point() and lse.shape == (*outer, heads, tokens)):
            return None
        return lse.mT.reshape(-1, heads)[: self.starts[-1].q]

    def clone(self) -> "Inputs":
        layout = {name: _copy(x) if isinstance(x, Tensor) else x for name, x in self.layout.items()}
        d_out, sinks = (None if x is None else x.clone() for x in (self.d_out, self.sinks))
        if self.case.kv_layout == "interleaved":
            k, v = _interleaved(self.k, self.v)
        else:
            k = self.k.clone()
            v = latent_values(self.case, k) if self.case.latent else self.v.clone()
        return replace(self, q=self.q.clone(), k=k, v=v, layout=layout, d_out=d_out, sinks=sinks)

    def blank(self) -> "Inputs":
        """With zeros in q, k and v, which lie in memory as these do, and with its own copies of the keywords."""
        storages: dict[int, Tensor] = {}

        def zeros(x: Tensor) -> Tensor:
            memory = x.untyped_storage()
            if memory.data_ptr() not in storages:
                storages[memory.data_ptr()] = x.new_zeros(memory.nbytes(), dtype=torch.uint8)
            own = storages[memory.data_ptr()].untyped_storage()
            return x.new_empty(0).set_(own, x.storage_offset(), x.shape, x.stride())

        layout = {name: _copy(x) if isinstance(x, Tensor) else x for name, x in self.layout.items()}
        sinks = None if self.sinks is None else self.sinks.clone()
        return replace(self, q=zeros(self.q), k=zeros(self.k), v=zeros(self.v), layout=layout, sinks=sinks, d_out=None)

    def in_e4m3(self, names: str) -> "Inputs":
        """With these of q, k and v rounded, and their descales. vLLM's layout has one scale for each tensor."""
        case, tensors, layout = self.case, dict(zip("qkv", self.qkv, strict=True)), dict(self.layout)
        as_in_vllm = case.kv_layout == "interleaved"
        for name in names.replace("v", "") if case.latent else names:
            rounded = quantise(tensors[name], self._owners(name), case.batch, case.kv_heads, shared=as_in_vllm)
            tensors[name], layout[f"{name}_descale"] = rounded
        q, k, v = tensors.values()
        if as_in_vllm and "k" in names:
            k, v = _interleaved(k, v)
        if case.latent and "k" in names:
            v, layout["v_descale"] = latent_values(case, k), layout["k_descale"]
        return replace(self, q=q, k=k, v=v, layout=layout)

    def _owners(self, name: str) -> Tensor:
        """The sequence that each index of a tensor's first dimension belongs to; for a spare one, any."""
        sequences = torch.arange(self.case.batch, device=self.q.device)
        if (offsets := self.layout.get("cu_seqlens_q" if name == "q" else "cu_seqlens_k")) is not None:
            rows = torch.arange(len(getattr(self, name)), device=offsets.device)
            return torch.searchsorted(offsets[1:-1].long(), rows, right=True)
        if name != "q" and (table := self.layout.get("page_table")) is not None:
            owners = sequences.repeat_interleave(table.shape[1])
            return sequences.new_zeros(len(self.k)).scatter_reduce(0, table.flatten().long(), owners, "amax")
        return sequences


def latent_values(case: Case, k: Tensor) -> Tensor:
    return k[..., : case.v_dim]


def gather_pages(pool: Tensor, pages: Tensor) -> Tensor:
    """`[..., tokens, heads, dim]` from the pages that the last dimension of `pages` lists."""
    return movable(pool)[pages.long()].view(pool.dtype).flatten(-4, -3)


def lay_out(case: Case, q: Tensor, k: Tensor, v: Tensor, lengths: list[Lengths] | None = None) -> Inputs:
    """Packs or pages dense tensors as the case asks. A ragged cache keeps real values in its unused slots."""
    lengths = lengths or sequence_lengths(case)
    q_lens, kv_lens = [length.q for length in lengths], [length.kv for length in lengths]
    if _packs_queries(case):
        q = _pack(q, q_lens)
    if is_packed(case):
        k, v = _pack(k, kv_lens), _pack(v, kv_lens)
    if not case.operation.cached or case.page_size is None:
        return _finished(case, lengths, q, k, v, {})
    k, v = _cut_pages(k, case.page_size), _cut_pages(v, case.page_size)
    return lay_out_pages(case, lengths, q, k, v, [len(k) // case.batch] * case.batch)


def lay_out_pages(case: Case, lengths: list[Lengths], q: Tensor, k: Tensor, v: Tensor, pages: list[int]) -> Inputs:
    """Shuffles pools that hold so many `pages` of each sequence in turn. The last page pads the table's rows."""
    order = torch.randperm(len(k), generator=torch.Generator().manual_seed(case.input_seed))
    places = order.argsort()
    table = torch.nn.utils.rnn.pad_sequence(list(places[: sum(pages)].split(pages)), True, int(places[-1]))
    if case.max_len and case.page_size:
        unused = math.ceil(case.max_len / case.page_size) - table.shape[1]
        table = torch.nn.functional.pad(table, (0, unused), value=int(places[-1]))
    order = order.to(q.device)
    return _finished(case, lengths, q, k[order], v[order], {"page_table": table.to(q.device, torch.int32)})


def described(case: Case, lengths: list[Lengths], device: torch.device) -> dict[str, Any]:
    """The keywords that give a kernel these lengths."""
    q_lens, kv_lens = [length.q for length in lengths], [length.kv for length in lengths]

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    keywords: dict[str, Any] = {}
    if is_packed(case) or case.operation.mixed:
        keywords |= {"cu_seqlens_q": integers([0, *accumulate(q_lens)]), "max_seqlen_q": case.q_len}
    if is_packed(case):
        keywords |= {"cu_seqlens_k": integers([0, *accumulate(kv_lens)]), "max_seqlen_k": case.kv_len}
    if case.operation.cached:
        keywords["cache_seqlens"] = integers(kv_lens)
    return keywords


def _finished(case: Case, lengths: list[Lengths], q: Tensor, k: Tensor, v: Tensor, paging: dict[str, Any]) -> Inputs:
    d_out = None
    if case.operation.gradients:  # another seed, or it would equal q
        generator = torch.Generator(q.device).manual_seed(case.input_seed + 1)
        d_out = q.new_empty(*q.shape[:-1], case.v_dim).normal_(generator=generator)
    if case.extra_topk:  # a first page of no sequence's, which the second cache leaves out
        k, paging = torch.cat([torch.zeros_like(k[:1]), k]), {"page_table": paging["page_table"] + 1}
    if case.operation.sparse:
        paging = paging | indices_of(case, lengths, paging["page_table"])
    if case.latent:
        v = latent_values(case, k)
    if case.kv_layout == "interleaved" and not case.kv_dtype:
        k, v = _interleaved(k, v)
    sinks = _sinks(case, lengths).to(q.device) if case.sinks else None
    inputs = Inputs(case, lengths, q, k, v, described(case, lengths, q.device) | paging, d_out, sinks=sinks)
    return inputs.in_e4m3("kv") if case.kv_dtype else inputs


def _sinks(case: Case, lengths: list[Lengths]) -> Tensor:
    """Each weighs about as much as all the keys of the row that sees the fewest, so that it shows in the output."""
    spans = [end - first for first, end in (visible_keys(case, each) for each in set(lengths) if each.q)]
    fewest = max(1, min(span.min() for span in spans))
    fewest = min(fewest, case.chosen_keys or fewest)
    leads = 3 * torch.rand(case.heads, generator=torch.Generator().manual_seed(case.input_seed)) - 1
    return (math.log(fewest) + leads).bfloat16().float()


def _interleaved(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Views of one new tensor, in which each head's value follows its key."""
    k, v = torch.cat([movable(k), movable(v)], -1).view(k.dtype).split([k.shape[-1], v.shape[-1]], -1)
    return k, v


def _copy(x: Tensor) -> Tensor:
    """A scale that is shared stays so."""
    return x.flatten()[0].clone().expand(x.shape) if x.numel() and not any(x.stride()) else x.clone()


def _pack(x: Tensor, lengths: list[int]) -> Tensor:
    return torch.cat([sequence[:length] for sequence, length in zip(x, lengths, strict=True)])


def _cut_pages(x: Tensor, page_size: int) -> Tensor:
    if spare := -x.shape[1] % page_size:
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, spare))
    return x.unflatten(1, (x.shape[1] // page_size, page_size)).flatten(0, 1)
