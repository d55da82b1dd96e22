"""A preallocated KV cache that keeps its own lengths on the device."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_mqa import api
from fused_mqa.call import checks
from fused_mqa.call.cache_lengths import CacheLengths, PerSequence, numbers
from fused_mqa.call.problem import Bounds, Options, Problem, Results
from fused_mqa.call.storage import E4M3, Cached, Encoding, NewTokens, Packing, Rotary
from fused_mqa.common import devices
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.dispatch import derivatives, plan_cache
from fused_mqa.dispatch.planner import Planner
from fused_mqa.fallback import pytorch
from fused_mqa.formats import centre, rotation
from fused_mqa.formats.integer import FORMATS as INTEGER_FORMATS
from fused_mqa.page_pool import PagePool, PageTable

FORMATS = ("fp8", *INTEGER_FORMATS)


def format_of(format: str | None, fp8: bool = False) -> str | None:
    """The one format that both arguments ask for."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be None or one of {', '.join(map(repr, FORMATS))}, not {format!r}")
    if fp8 and format not in (None, "fp8"):
        raise ValueError(f"fp8=True means format='fp8', but format is {format!r}")
    return "fp8" if fp8 else format


class KVCache:
    """Keys and values of `batch` sequences of up to `max_len` tokens.

    `dtype` is that of the queries, keys and values that it is given. With a `format` it stores fewer bits and a scale
    per token and head: e4m3 for "fp8" (or `fp8=True`), and integers for "int8", "k8v4" and "int4". The keys are then
    centred, and `incoherent`, `seed` and `iterations` set their Hadamard rotation, which integer values get too.

    With `page_size` it is read through `page_table`, which starts in order and may be rewritten in place. With `pages`
    too, it has only so many, hands them to the sequences as they grow, and copies a shared one before it is written.
    """

    def __init__(
        self,
        batch: int,
        max_len: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str,
        fp8: bool = False,
        page_size: int | None = None,
        incoherent: bool = True,
        seed: int = 42,
        iterations: int = 1,
        pages: int | None = None,
        format: str | None = None,
    ) -> None:
        sizes = {"batch": batch, "max_len": max_len, "kv_heads": kv_heads, "head_dim": head_dim}
        sizes |= {name: size for name, size in (("page_size", page_size), ("pages", pages)) if size is not None}
        for name, size in sizes.items():
            if checks.check_count(name, size) == 0:
                raise ValueError(f"{name} must be at least 1")
        if pages and not page_size:
            raise ValueError("pages needs page_size")
        widest = checks.MAX_HEAD_DIM if fp8 or format else checks.MAX_PORTABLE_HEAD_DIM
        if head_dim % 8 or head_dim > widest:
            raise ValueError(f"head_dim must be a multiple of 8 up to {widest}, not {head_dim}")
        if dtype not in checks.DTYPES:
            raise TypeError(f"dtype must be float16 or bfloat16, not {dtype}; fp8=True or a format stores fewer bits")
        seed, iterations = checks.check_count("seed", seed), checks.check_count("iterations", iterations)

        self.max_len, self.head_dim, self.dtype, self.format = max_len, head_dim, dtype, format_of(format, fp8)
        self._codes = codes = INTEGER_FORMATS.get(self.format or "")
        tokens = page_size or max_len
        width = -(-max_len // tokens)
        blocks = pages or batch * width
        widths = (head_dim // codes.keys.parts, head_dim // codes.values.parts) if codes else (head_dim, head_dim)
        stored, rows = torch.int16 if codes else E4M3 if self.format else dtype, blocks * kv_heads * tokens
        storage = torch.zeros(rows * sum(widths), dtype=stored, device=device)
        self.device, halves = storage.device, (storage[: rows * widths[0]], storage[rows * widths[0] :])
        self.k, self.v = (half.view(blocks, kv_heads, tokens, -1).transpose(1, 2) for half in halves)
        """The storage, shaped as `fused_mqa_kernel` takes a cache. In a `format` it needs the scales: see `read`."""
        self._lengths = CacheLengths(batch, max_len, self.device)
        self.lengths = self._lengths.on_device
        """Tokens held by each sequence. Change it through `append`, `attend` and `truncate` only."""
        self.overflowed = storage.new_zeros(batch, dtype=torch.bool)
        """Set for a sequence whose new tokens a graph replay dropped, for want of room. Its output is then NaN."""
        self._bounds, self._encoding = Bounds(max_len=max_len), None
        if self.format:
            scales = storage.new_zeros(blocks, kv_heads, tokens, dtype=torch.int32).mT
            rotates = incoherent and iterations > 0
            hadamard = rotation.matrix(head_dim, seed, iterations, dtype, self.device) if rotates else None
            self._encoding = Encoding(scales, hadamard, *centre.allocate(self.k, batch, head_dim, dtype, page_size))
        self._pool = PagePool(self._stores, batch, max_len, self._encoding) if pages else None
        self._table: PageTable | None = self._pool
        if page_size and not pages:
            self._table = PageTable(torch.arange(batch * width, dtype=torch.int32, device=device).view(batch, width))
        self.page_table = None if self._table is None else self._table.table
        self._padded_tokens = 0  # of an `append` with counts, until the next call
        # It ties what is read from the cache to the last tokens that came in under autograd.
        self._link: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Bytes of the keys, the values and any scales."""
        return sum(store.nbytes for store in self._stores[:3])

    @property
    def free_pages(self) -> int | None:
        """Of a cache that was given `pages`."""
        return None if self._pool is None else self._pool.free_pages

    def append(
        self,
        k: Tensor,
        v: Tensor,
        *,
        counts: PerSequence | None = None,
        sequences: PerSequence | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        rotary_interleaved: bool = True,
    ) -> None:
        """Adds k and v, `[batch, tokens, kv_heads, head_dim]`; with `counts`, the first `counts[b]` of sequence b.

        With `sequences`, the batch is just those of the cache's, in that order. If any sequence lacks the room, it
        raises ValueError and changes nothing.
        """
        checks.check_tensor("k", k)
        options = Options(rotary_interleaved=rotary_interleaved)
        problem = self._problem(None, k, v, options, rotary_cos, rotary_sin, counts=counts, sequences=sequences)
        self._run(problem, counts, sequences)
        self._padded_tokens = 0 if counts is None else k.shape[1]

    def attend(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        cache_leftpad: Tensor | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        rotary_interleaved: bool = True,
        num_splits: int = 0,
        return_softmax_lse: bool = False,
        config: KernelConfig | None = None,
        out: Tensor | None = None,
        sinks: Tensor | None = None,
        attention_chunk: int = 0,
        counts: PerSequence | None = None,
        sequences: PerSequence | None = None,
        cu_seqlens_q: Tensor | None = None,
        max_seqlen_q: int | None = None,
        pack_gqa: bool | None = None,
        sm_margin: int = 0,
        fp8: bool = False,
    ) -> Any:
        """Appends k and v, if given, and attends to the cache. The keywords are those of `fused_mqa_kernel`.

        `counts` and `sequences` are those of `append`. Only the first `counts[b]` queries count, and the others give 0.
        With `cu_seqlens_q`, q is packed, and its keys and values are in the cache already. `fp8` computes long chunks
        in 8 bits, and needs a cache without a `format`.
        """
        options = Options(
            softmax_scale, causal, window_size, softcap, rotary_interleaved, return_softmax_lse, config, num_splits,
            pack_gqa, sm_margin, fp8=fp8, attention_chunk=attention_chunk,
        )  # fmt: skip
        q = checks.check_tensor("q", q)
        others = cache_leftpad, out, sinks, counts, sequences, cu_seqlens_q, max_seqlen_q
        problem = self._problem(q, k, v, options, rotary_cos, rotary_sin, *others)
        padded, self._padded_tokens = self._padded_tokens, 0
        results = self._run(problem, counts, sequences)
        if padded > 1 and padded == q.shape[1] and problem.packing is None and k is None and problem.is_masked:
            advice = "If q is padded on the right as k was, give attend the same counts"
            warnings.warn(f"the last query is taken to be each sequence's last token. {advice}", stacklevel=2)
        return api.returned(results, out, cu_seqlens_q)

    def explain(self, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, **keywords: Any) -> Plan:
        """The path and the settings that `attend` takes with these arguments. It neither appends nor attends."""
        checks.check_keywords(KVCache.attend, keywords)
        names = "rotary_cos", "rotary_sin", "cache_leftpad", "out", "sinks", "counts", "sequences"
        tensors = [keywords.pop(name, None) for name in (*names, "cu_seqlens_q", "max_seqlen_q")]
        problem = self._problem(checks.check_tensor("q", q), k, v, Options(**keywords), *tensors)
        return Planner(checks.checked(problem)).describe(problem)

    def reserve(self, lengths: Sequence[int] | int) -> None:
        """With `pages`, gives each sequence enough of them for so many tokens. A graph's replay cannot take any."""
        wanted = numbers("lengths", lengths if isinstance(lengths, Sequence) else [lengths] * len(self.lengths))
        if len(wanted) != len(self.lengths) or max(wanted) > self.max_len:
            raise ValueError(f"lengths must be {len(self.lengths)} numbers of at most {self.max_len}, not {wanted}")
        self._follow_table()
        if self._pool:
            self._pool.reserve(dict(enumerate(wanted)), self._lengths.on_host)

    def truncate(self, lengths: PerSequence | int) -> None:
        """Forgets each sequence's tokens past its entry in `lengths`. 0 empties the cache.

        It clears `overflowed`, except where the entry is beyond the sequence's length and so counts lost tokens.
        With `pages`, a sequence that loses tokens gives back its pages past them, also the reserved ones.
        """
        is_captured = self._capturing()
        self._follow_table(rounds=False)
        before = self._lengths.on_host() if self._pool and not is_captured else None
        is_empty = self._lengths.truncate(lengths, self.overflowed, is_captured)
        if self._pool and before is not None:
            after = self._lengths.on_host()
            self._pool.release([b for b, length in enumerate(after) if is_empty or length < before[b]], after)
            is_empty = not any(after)
        elif self._pool:
            self._lengths.bound = None
        if is_empty:
            self._link = None

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """Sequence `index` as float32 k and v, `[length, kv_heads, head_dim]`, with its format's encoding undone."""
        self._follow_table()
        paging = Cached(page_table=self.page_table)
        stored = Problem(None, self.k, self.v, Options(), cache=paging, encoding=self._encoding, format=self._codes)
        k, v = pytorch.read(stored, index, int(self.lengths[index]))
        return self.tracked(k), self.tracked(v)

    def tracked(self, x: Tensor) -> Tensor:
        """For a tensor that was read from the storage. If autograd followed the tokens, its backward pass raises."""
        return x if self._link is None else derivatives.refusing(x, [self._link], checks.NO_DECODE_BACKWARD)

    def copy_sequences(self, source: "KVCache", sequences: Tensor, tokens: int) -> None:
        """Sequence i becomes the first `tokens` of `source`'s `sequences[i]`, without rounding them again.

        `source` may be this cache. Both have no pages, and the same heads and format.
        """
        for own, other in zip(self._stores[:3], source._stores[:3], strict=True):
            as_type = torch.uint8 if own.dtype == E4M3 else own.dtype  # PyTorch cannot index FP8 on every device
            own.view(as_type)[:, :tokens] = other.view(as_type)[sequences, :tokens]
        self.lengths.copy_(source.lengths[sequences].clamp(max=tokens))
        self.overflowed.copy_(source.overflowed[sequences])
        if self._encoding and source._encoding:
            self._encoding.centres.copy_(source._encoding.centres[sequences])
            self._encoding.first_keys.copy_(source._encoding.first_keys[sequences])
        self._lengths.bound, self._link = None if self._lengths.bound is None else tokens, source._link

    @property
    def _stores(self) -> tuple[Tensor, ...]:
        """Each is [sequences or pages, ...], and the first three have the tokens next."""
        return (self.k, self.v, self._encoding.scales, self._encoding.centres) if self._encoding else (self.k, self.v)

    def _problem(
        self, q: Any, k: Any, v: Any, options: Options, cos: Any, sin: Any, leftpad: Any = None, out: Any = None,
        sinks: Any = None, counts: Any = None, sequences: Any = None, cu_q: Any = None, max_q: Any = None,
    ) -> Problem:  # fmt: skip
        name, lead = ("k", k) if q is None else ("q", q)
        if lead.dtype != self.dtype:
            raise TypeError(f"{name} is {lead.dtype}, but the cache takes {self.dtype}")
        if options.fp8 and self.format:
            raise UnsupportedError(
                f"fp8=True would round a cache in {self.format} again: it needs one without a format"
            )
        lengths, overflowed, room = self.lengths, self.overflowed, None if self._pool is None else self._pool.room
        if sequences is not None:  # the kernels get copies of these sequences' state, which `_run` writes back
            sequences = self._lengths.rows(sequences, self._capturing())
            lengths, overflowed = lengths[sequences], overflowed[sequences]
            room = None if room is None else room[sequences]
        if cu_q is not None and counts is not None:
            raise ValueError("counts and cu_seqlens_q both say how many queries a sequence has: give one")
        if cu_q is not None and checks.check_tensor("cu_seqlens_q", cu_q).shape != (len(lengths) + 1,):
            raise ValueError(f"cu_seqlens_q must be [{len(lengths) + 1}] for these sequences, not {list(cu_q.shape)}")
        if cu_q is None and lead.shape[:1] != lengths.shape:
            whose = "the cache has" if sequences is None else "it is for"
            raise ValueError(f"{name} has shape {list(lead.shape)}, but {whose} {len(lengths)} sequences")
        if counts is not None:
            tokens = lead.shape[1] if lead.ndim > 1 else None
            counts = self._lengths.per_sequence("counts", counts, len(lengths), name, tokens)
            if q is not None and isinstance(k, Tensor) and k.shape[1:2] != q.shape[1:2]:
                raise ValueError(
                    f"with counts, q and k need the same tokens, but are {list(q.shape)} and {list(k.shape)}"
                )
        rotary = None if cos is None and sin is None else Rotary(cos, sin)
        new = None if k is None and v is None else NewTokens(k, v, counts, overflowed, room)
        cache = Cached(lengths, sequences, leftpad, self.page_table, overflowed if new is None else None)
        problem = Problem(q, self.k, self.v, options, out, rotary, None, cache, new)
        problem.bounds, problem.encoding, problem.format = self._bounds, self._encoding, self._codes
        problem.packing, problem.sinks = None if q is None or counts is None else Packing(seqused_q=counts), sinks
        return problem if cu_q is None else api.packed(problem, Packing(cu_q), max_q, None)

    def _run(self, problem: Problem, counts: Any, sequences: Any) -> Results:
        """`counts` and `sequences` are as they were given, since a list can be read without waiting for the device."""
        if derivatives.is_transformed():
            raise UnsupportedError("a KVCache has no forward-mode derivatives, and cannot run under torch.func")
        if torch.is_grad_enabled() and (self._link is not None or derivatives.is_tracked(problem)):
            return self._run_tracked(problem, counts, sequences)
        assert problem.cache
        call, new, rows, lengths = plan_cache.lookup(problem), problem.new, problem.cache.cache_batch_idx, self._lengths
        self._follow_table()
        if new is None:
            return call(problem)
        bound = known = None
        if self._capturing():
            lengths.bound = None
        else:
            bound = lengths.bound_after(new.k.shape[1], new.counts, rows)
            if self._pool:
                wanted = lengths.after(new.k.shape[1], counts, sequences)
                self._pool.reserve(wanted, lengths.on_host)
                known = [wanted.get(b, length) for b, length in enumerate(lengths.known or ())]
        if self._pool and rows is not None:
            problem.new = new._replace(room=self._pool.room[rows])
        results, lengths.known, lengths.bound = call(problem), known, bound
        if rows is not None:
            self.lengths[rows], self.overflowed[rows] = problem.cache.cache_seqlens, new.overflowed
        return results

    def _run_tracked(self, problem: Problem, counts: Any, sequences: Any) -> Results:
        with torch.no_grad():
            results = self._run(problem, counts, sequences)
        # Only the last tokens are linked, or a loop outside `no_grad` would keep every step's activations.
        if problem.new and (tokens := [x for x in (*problem.new[:2], *(problem.rotary or ())[:2]) if x.requires_grad]):
            self._link = derivatives.refusing(self.k.new_empty(0, dtype=self.dtype), tokens, checks.NO_DECODE_BACKWARD)
        inputs = derivatives.inputs_of(problem) + ([] if self._link is None else [self._link])
        return derivatives.without_backward(problem, results, inputs, checks.NO_DECODE_BACKWARD)

    def _follow_table(self, rounds: bool = True) -> None:
        """In a format, the centres follow what the user has written to the page table. See `formats.centre`."""
        table, encoding = self._table, self._encoding
        if not (table and encoding and (table.is_rewritten or table.may_have_changed)) or self._capturing():
            return
        table.follow()
        if table.is_rewritten:
            centre.lend_first_keys(encoding, table.table, self.lengths)
            if rounds:
                centre.match_first_pages(self.k, encoding, self._codes, table.table, self.lengths)
                table.is_rewritten = False

    def _capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with devices.current(self.device):
            return torch.cuda.is_current_stream_capturing()
