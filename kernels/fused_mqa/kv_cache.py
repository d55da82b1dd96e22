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
from fused_mqa.config import KernelConfig, Plan
from fused_mqa.dispatch import plan_cache
from fused_mqa.dispatch.plan import Planner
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
    too, it has only so many, and itself hands them to the sequences as they grow.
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
        in_order = torch.arange(batch * width, dtype=torch.int32, device=device).view(batch, width)
        self.page_table = in_order if page_size else None
        self._pool = PagePool(pages, tokens, max_len, in_order.zero_()) if pages else None
        self._bounds, self._encoding = Bounds(max_len=max_len), None
        if self.format:
            scales = storage.new_zeros(blocks, kv_heads, tokens, dtype=torch.int32).mT
            rotates = incoherent and iterations > 0
            hadamard = rotation.matrix(head_dim, seed, iterations, dtype, self.device) if rotates else None
            zeros = storage.new_zeros(kv_heads, head_dim, dtype=torch.float32)
            self._encoding = Encoding(scales, hadamard, zeros, zeros.clone() if codes else None)
        # The host's upper bound on the lengths. It is None once a graph may be advancing them unseen.
        self._longest: int | None = 0
        # With a pool, the lengths themselves while the host knows them.
        self._known: list[int] | None = [0] * batch
        self._padded_tokens = 0  # of an `append` with counts, until the next call

    @property
    def nbytes(self) -> int:
        """Bytes of the keys, the values and any scales."""
        return self.k.nbytes + self.v.nbytes + (self._encoding.scales.nbytes if self._encoding else 0)

    @property
    def free_pages(self) -> int | None:
        """Of a cache that was given `pages`."""
        return None if self._pool is None else len(self._pool.free)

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
    ) -> Any:
        """Appends k and v, if given, and attends to the cache. The keywords are those of `fused_mqa_kernel`.

        `counts` and `sequences` are those of `append`. Only the first `counts[b]` queries count, and the others give 0.
        With `cu_seqlens_q`, q is packed, and its keys and values are in the cache already.
        """
        options = Options(
            softmax_scale, causal, window_size, softcap, rotary_interleaved, return_softmax_lse, config, num_splits,
            attention_chunk=attention_chunk,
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
            self._pool.reserve(dict(enumerate(wanted)))

    def truncate(self, lengths: PerSequence | int) -> None:
        """Forgets each sequence's tokens past its entry in `lengths`, and clears `overflowed`. 0 empties the cache."""
        if isinstance(lengths, Tensor | Sequence):
            self.lengths.clamp_(max=self._per_sequence("lengths", lengths, len(self.lengths))).clamp_(min=0)
        else:
            longest = min(checks.check_count("lengths", lengths), self.max_len)
            self.lengths.clamp_(max=longest)
            if self._longest is not None and not self._capturing():
                self._longest = min(self._longest, longest)
            if self._encoding and longest == 0:
                centre.clear(self._encoding)
        self.overflowed.zero_()
        self._known = None
        if self._pool and self._capturing():
            self._longest = None
        elif self._pool:
            self._pool.release(self._host_lengths())

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """Sequence `index` as float32 k and v, `[length, kv_heads, head_dim]`, with its format's encoding undone."""
        paging = Cached(page_table=self.page_table)
        stored = Problem(None, self.k, self.v, Options(), cache=paging, encoding=self._encoding, format=self._codes)
        return pytorch.read(stored, index, int(self.lengths[index]))

    def _problem(
        self, q: Any, k: Any, v: Any, options: Options, cos: Any, sin: Any, leftpad: Any = None, out: Any = None,
        sinks: Any = None, counts: Any = None, sequences: Any = None, cu_q: Any = None, max_q: Any = None,
    ) -> Problem:  # fmt: skip
        name, lead = ("k", k) if q is None else ("q", q)
        if lead.dtype != self.dtype:
            raise TypeError(f"{name} is {lead.dtype}, but the cache takes {self.dtype}")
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
        problem = Problem(
            *(q, self.k, self.v, options, out),
            rotary=None if cos is None and sin is None else Rotary(cos, sin),
            cache=Cached(lengths, sequences, leftpad, self.page_table),
            new=None if k is None and v is None else NewTokens(k, v, counts, overflowed, room),
            packing=None if q is None or counts is None else Packing(seqused_q=counts),
            bounds=self._bounds,
            encoding=self._encoding,
            sinks=sinks,
            format=self._codes,
        )
        return problem if cu_q is None else api.packed(problem, Packing(cu_q), max_q, None)

    def _run(self, problem: Problem, counts: Any, sequences: Any) -> Results:
        """`counts` and `sequences` are as they were given, since a list can be read without waiting for the device."""
        call, new = plan_cache.lookup(problem), problem.new
        if new is None:
            return call(problem)
        assert problem.cache
        is_first = self._encoding is not None and new.k.numel() > 0 and self._is_empty()
        self._check_room(problem)
        known = None if self._pool is None else self._take_pages(problem, counts, sequences)
        if is_first:
            self._choose_centre(problem)
        if self._pool and sequences is not None:
            problem.new = new._replace(room=self._pool.room[problem.cache.cache_batch_idx])
        results, self._known = call(problem), known
        if sequences is not None:
            self.lengths[problem.cache.cache_batch_idx] = problem.cache.cache_seqlens
            self.overflowed[problem.cache.cache_batch_idx] = new.overflowed
        return results

    def _take_pages(self, problem: Problem, counts: Any, sequences: Any) -> list[int] | None:
        """Returns the lengths after the call, unless it is being captured."""
        assert problem.new and self._pool
        if self._capturing():
            return None
        (batch, tokens, _, _), lengths = problem.new.k.shape, self._host_lengths().copy()
        rows = range(batch) if sequences is None else checks.on_host(sequences)
        for b, count in zip(rows, [tokens] * batch if counts is None else checks.on_host(counts), strict=True):
            lengths[b] += min(max(count, 0), tokens)
        self._pool.reserve({b: lengths[b] for b in rows})
        return lengths

    def _host_lengths(self) -> list[int]:
        if self._known is None or self._longest is None:
            self._known = self.lengths.tolist()
        return self._known

    def _is_empty(self) -> bool:
        """False in a graph, which may be replayed on a cache that no longer is."""
        return not self._longest and not self._capturing() and (self._longest == 0 or not self.lengths.any())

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

    def _check_room(self, problem: Problem) -> None:
        """Waits for the device only when the host's bound cannot vouch for the room."""
        assert problem.new and problem.cache
        tokens, counts, rows = problem.new.k.shape[1], problem.new.counts, problem.cache.cache_batch_idx
        if self._capturing():
            self._longest = None
        elif self._longest is not None and self._longest + tokens <= self.max_len:
            self._longest += tokens
        else:
            wanted = self.lengths.clone()
            wanted[slice(None) if rows is None else rows] += tokens if counts is None else counts.clamp(0, tokens)
            longest, index = (int(x) for x in wanted.max(0))
            if longest > self.max_len:
                raise ValueError(f"sequence {index} would have {longest} tokens, but max_len is {self.max_len}")
            if self._longest is not None:
                self._longest = longest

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
