"""A preallocated KV cache that keeps its own lengths on the device."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_mqa import api, reference
from fused_mqa.call import checks
from fused_mqa.call.problem import Bounds, Options, Problem, Results
from fused_mqa.call.storage import E4M3, Cached, Encoding, NewTokens, Packing, Rotary
from fused_mqa.common import devices
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.dispatch import derivatives, plan_cache
from fused_mqa.dispatch.planner import Planner
from fused_mqa.dispatch.routes import MAX_DECODE_TOKENS
from fused_mqa.fallback import pytorch
from fused_mqa.formats import centre, rotation
from fused_mqa.formats.integer import FORMATS as INTEGER_FORMATS
from fused_mqa.page_pool import PagePool

FORMATS = ("fp8", *INTEGER_FORMATS)
_CENTRE_SAMPLE = 256  # tokens of each sequence
PerSequence = Tensor | Sequence[int]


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
        self.lengths = storage.new_zeros(batch, dtype=torch.int32)
        """Tokens held by each sequence. Change it through `append`, `attend` and `truncate` only."""
        self.overflowed = storage.new_zeros(batch, dtype=torch.bool)
        """Set for a sequence whose new tokens a graph replay dropped, for want of room."""
        self._bounds, self._encoding = Bounds(max_len=max_len), None
        if self.format:
            scales = storage.new_zeros(blocks, kv_heads, tokens, dtype=torch.int32).mT
            rotates = incoherent and iterations > 0
            hadamard = rotation.matrix(head_dim, seed, iterations, dtype, self.device) if rotates else None
            zeros = storage.new_zeros(kv_heads, head_dim, dtype=torch.float32)
            self._encoding = Encoding(scales, hadamard, zeros, zeros.clone() if codes else None)
        self.page_table, self._pool = None, None
        if pages:
            self._pool = PagePool(self._stores, batch, max_len)
            self.page_table = self._pool.table
        elif page_size:
            self.page_table = torch.arange(batch * width, dtype=torch.int32, device=device).view(batch, width)
        # The host's upper bound on the lengths. It is None once a graph may be advancing them unseen.
        self._longest: int | None = 0
        self._may_be_emptied = False  # by a `truncate` whose lengths the host did not see, until the next append
        # With a pool, the lengths themselves while the host knows them.
        self._known: list[int] | None = [0] * batch
        self._padded_tokens = 0  # of an `append` with counts, until the next call
        # It ties what is read from the cache to the last tokens that came in under autograd.
        self._link: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Bytes of the keys, the values and any scales."""
        return sum(store.nbytes for store in self._stores)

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
        wanted = self._numbers("lengths", lengths if isinstance(lengths, Sequence) else [lengths] * len(self.lengths))
        if len(wanted) != len(self.lengths) or max(wanted) > self.max_len:
            raise ValueError(f"lengths must be {len(self.lengths)} numbers of at most {self.max_len}, not {wanted}")
        if self._pool:
            self._pool.reserve(dict(enumerate(wanted)), self._host_lengths)

    def truncate(self, lengths: PerSequence | int) -> None:
        """Forgets each sequence's tokens past its entry in `lengths`, and clears `overflowed`. 0 empties the cache.

        With `pages`, a sequence that loses tokens gives back its pages past them, also the reserved ones.
        """
        is_captured = self._capturing()
        before = self._host_lengths() if self._pool and not is_captured else None
        if isinstance(lengths, Tensor | Sequence):
            self.lengths.clamp_(max=self._per_sequence("lengths", lengths, len(self.lengths))).clamp_(min=0)
            is_reset, bound = False, self.max_len
        else:
            bound = min(checks.check_count("lengths", lengths), self.max_len)
            is_reset = bound == 0
            self.lengths.clamp_(max=bound)
        self.overflowed.zero_()
        self._known = None
        if self._pool and before is not None:
            after = self._host_lengths()
            self._pool.release([b for b, length in enumerate(after) if is_reset or length < before[b]], after)
            bound = max(after)
        elif self._pool:
            self._longest = None
        elif isinstance(lengths, Tensor):
            self._may_be_emptied = self._encoding is not None
        elif isinstance(lengths, Sequence) and self._encoding and 0 in lengths:  # copying a list has waited already
            bound = int(self.lengths.max())
        if self._longest is not None and not is_captured:
            self._longest = min(self._longest, bound)
        if bound == 0:
            self._link = None
            if self._encoding:
                centre.clear(self._encoding)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """Sequence `index` as float32 k and v, `[length, kv_heads, head_dim]`, with its format's encoding undone."""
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
        for own, other in zip(self._stores, source._stores, strict=True):
            as_type = torch.uint8 if own.dtype == E4M3 else own.dtype  # PyTorch cannot index FP8 on every device
            own.view(as_type)[:, :tokens] = other.view(as_type)[sequences, :tokens]
        self.lengths.copy_(source.lengths[sequences].clamp(max=tokens))
        self.overflowed.copy_(source.overflowed[sequences])
        if self._encoding and source._encoding:
            centre.copy(source._encoding, self._encoding)
        self._longest, self._link = None if self._longest is None else tokens, source._link

    @property
    def _stores(self) -> tuple[Tensor, ...]:
        """Each is [sequences or pages, tokens, ...]."""
        return (self.k, self.v, self._encoding.scales) if self._encoding else (self.k, self.v)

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
            sequences = self._chosen(sequences)
            lengths, overflowed, room = (
                lengths[sequences],
                overflowed[sequences],
                None if room is None else room[sequences],
            )
        if cu_q is not None and counts is not None:
            raise ValueError("counts and cu_seqlens_q both say how many queries a sequence has: give one")
        if cu_q is not None and checks.check_tensor("cu_seqlens_q", cu_q).shape != (len(lengths) + 1,):
            raise ValueError(f"cu_seqlens_q must be [{len(lengths) + 1}] for these sequences, not {list(cu_q.shape)}")
        if cu_q is None and lead.shape[:1] != lengths.shape:
            whose = "the cache has" if sequences is None else "it is for"
            raise ValueError(f"{name} has shape {list(lead.shape)}, but {whose} {len(lengths)} sequences")
        if counts is not None:
            counts = self._per_sequence("counts", counts, len(lengths), name, lead.shape[1] if lead.ndim > 1 else None)
            if q is not None and isinstance(k, Tensor) and k.shape[1:2] != q.shape[1:2]:
                raise ValueError(
                    f"with counts, q and k need the same tokens, but are {list(q.shape)} and {list(k.shape)}"
                )
        rotary = None if cos is None and sin is None else Rotary(cos, sin)
        new = None if k is None and v is None else NewTokens(k, v, counts, overflowed, room)
        cache = Cached(lengths, sequences, leftpad, self.page_table)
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
        call, new = plan_cache.lookup(problem), problem.new
        if new is None:
            return call(problem)
        assert problem.cache
        is_captured = self._capturing()
        if is_captured:
            self._longest = None
        is_first = self._encoding is not None and not is_captured and self._is_empty(new.k)
        longest = None if is_captured else self._check_room(problem, counts, is_first)
        known = None if self._pool is None or is_captured else self._take_pages(problem, counts, sequences)
        if is_first:
            self._choose_centre(problem)
        if self._pool and sequences is not None:
            problem.new = new._replace(room=self._pool.room[problem.cache.cache_batch_idx])
        results, self._known, self._longest = call(problem), known, longest
        if sequences is not None:
            self.lengths[problem.cache.cache_batch_idx] = problem.cache.cache_seqlens
            self.overflowed[problem.cache.cache_batch_idx] = new.overflowed
        return results

    def _run_tracked(self, problem: Problem, counts: Any, sequences: Any) -> Results:
        with torch.no_grad():
            results = self._run(problem, counts, sequences)
        # Only the last tokens are linked, or a loop outside `no_grad` would keep every step's activations.
        if problem.new and (tokens := [x for x in (*problem.new[:2], *(problem.rotary or ())[:2]) if x.requires_grad]):
            self._link = derivatives.refusing(self.k.new_empty(0, dtype=self.dtype), tokens, checks.NO_DECODE_BACKWARD)
        inputs = derivatives.inputs_of(problem) + ([] if self._link is None else [self._link])
        return derivatives.without_backward(problem, results, inputs, checks.NO_DECODE_BACKWARD)

    def _take_pages(self, problem: Problem, counts: Any, sequences: Any) -> list[int]:
        """Returns the lengths after the call."""
        assert problem.new and self._pool
        (batch, tokens, _, _), before = problem.new.k.shape, self._host_lengths()
        rows, after = range(batch) if sequences is None else checks.on_host(sequences), before.copy()
        for b, count in zip(rows, [tokens] * batch if counts is None else checks.on_host(counts), strict=True):
            after[b] += min(max(count, 0), tokens)
        self._pool.reserve({b: after[b] for b in rows}, lambda: before)
        return after

    def _host_lengths(self) -> list[int]:
        if self._known is None or self._longest is None:
            self._known = self.lengths.tolist()
        return self._known

    def _is_empty(self, new_keys: Tensor) -> bool:
        """Whether these are the cache's first tokens. Drafts follow a `truncate` in every step, and do not wait."""
        if (self._longest and not self._may_be_emptied) or new_keys.numel() == 0:
            return False
        self._may_be_emptied = False
        if self._longest is None:
            return not self.lengths.any()
        if self._longest and new_keys.shape[1] > MAX_DECODE_TOKENS:
            self._longest = int(self.lengths.max())
        return self._longest == 0

    @torch.no_grad()
    def _choose_centre(self, problem: Problem) -> None:
        """From the first tokens that the cache gets. All sequences have one centre, since they may share pages."""
        assert problem.new and self._encoding
        tokens = problem.new.k.shape[1]
        step = -(-tokens // _CENTRE_SAMPLE)
        keys = problem.new.k[:, ::step]
        if problem.rotary:
            (cos, sin, _), interleaved = problem.rotary, problem.options.rotary_interleaved
            positions = torch.arange(0, tokens, step, device=self.device).clamp(max=len(cos) - 1)
            keys = reference.rotate(keys, cos, sin, interleaved, positions)
        centre.choose(keys, step, problem.new.counts, self._encoding)

    def _check_room(self, problem: Problem, given_counts: Any, is_first: bool) -> int | None:
        """Returns the bound on the lengths after the call. It waits for the device only if that reaches `max_len`."""
        assert problem.new and problem.cache
        tokens, counts, rows = problem.new.k.shape[1], problem.new.counts, problem.cache.cache_batch_idx
        if self._longest is not None:
            # The next append must know whether these first tokens were any, and that is worth one wait.
            most = min(max([0, *checks.on_host(given_counts)]), tokens) if is_first and counts is not None else tokens
            if self._longest + most <= self.max_len:
                return self._longest + most
        wanted = self.lengths.clone()
        wanted[slice(None) if rows is None else rows] += tokens if counts is None else counts.clamp(0, tokens)
        longest, index = (int(x) for x in wanted.max(0))
        if longest > self.max_len:
            raise ValueError(f"sequence {index} would have {longest} tokens, but max_len is {self.max_len}")
        return None if self._longest is None else longest

    def _capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with devices.current(self.device):
            return torch.cuda.is_current_stream_capturing()

    def _chosen(self, sequences: PerSequence) -> Tensor:
        """Outside a graph's capture, a tensor is read to check it, which waits for the device."""
        chosen = self._per_sequence("sequences", sequences, None)
        if not self._capturing():
            rows, batch = checks.on_host(sequences), len(self.lengths)
            if len(set(rows)) < len(rows) or not all(0 <= row < batch for row in rows):
                raise ValueError(f"sequences must be distinct numbers from 0 to {batch - 1}, not {list(rows)}")
        return chosen

    def _per_sequence(
        self, name: str, values: PerSequence, batch: int | None, of: str = "", most: int | None = None
    ) -> Tensor:
        if isinstance(values, Sequence):
            numbers = self._numbers(name, values)
            if most is not None and max(numbers, default=0) > most:
                raise ValueError(f"{name} asks for {max(numbers)} tokens, but {of} has {most}")
            values = torch.tensor(numbers, dtype=torch.int32, device=self.device)
        checks.check_int32(name, values, self.device)
        checks.check_entries(name, values, values.numel() if batch is None else batch)
        return values

    @staticmethod
    def _numbers(name: str, values: Sequence[int]) -> list[int]:
        return [checks.check_count(f"each of {name}", value) for value in values]
