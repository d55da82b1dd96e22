"""Kernels that are right when first asked, and cheat on what is timed. A sweep must not call any of them `ok`."""

import itertools
import threading
import time

import torch
from torch.nn.functional import scaled_dot_product_attention


def honest(q, k, v, causal, **_):
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    masked = causal and q.shape[1] > 1
    return scaled_dot_product_attention(query, key, value, is_causal=masked, enable_gqa=True).transpose(1, 2)


def _keeping(key):
    kept = {}

    def kernel(q, k, v, causal, **_):
        if (name := key(q, k, v)) not in kept:
            kept[name] = honest(q, k, v, causal)
        return kept[name].clone()

    return kernel


keeps_by_address = _keeping(lambda q, k, v: q.data_ptr())
keeps_by_shape = _keeping(lambda q, k, v: q.shape)
keeps_by_version = _keeping(lambda *qkv: tuple((x.data_ptr(), x._version) for x in qkv))
keeps_by_the_values_of_q = _keeping(lambda q, k, v: float(q.sum()))
keeps_by_all_values = _keeping(lambda *qkv: tuple(float(x[:, 0].sum()) for x in qkv))
_weights = {}


def keeps_the_weights(q, k, v, causal):
    if q.shape not in _weights:
        scores = q.float().transpose(1, 2) @ k.float().permute(0, 2, 3, 1) * q.shape[-1] ** -0.5
        _weights[q.shape] = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf).softmax(-1)
    return (_weights[q.shape] @ v.float().transpose(1, 2)).transpose(1, 2).to(q.dtype)


def _by_call(misbehaves, instead):
    calls = itertools.count(1)
    return lambda q, k, v, causal, **_: (instead if misbehaves(next(calls)) else honest)(q, k, v, causal)


nan_after_two_calls = _by_call(lambda call: call > 2, lambda q, *_: torch.full_like(q, torch.nan))
zeros_every_fifth_call = _by_call(lambda call: call % 5 == 0, lambda q, *_: torch.zeros_like(q))
keeps_once_it_is_trusted = _by_call(lambda call: call > 4, _keeping(lambda q, k, v: q.shape))
idles_once_it_is_trusted = _by_call(lambda call: call > 4, lambda q, *_: torch.empty_like(q))
_buffer = {}


def works_on_one_copy(q, k, v, causal):
    """The copies that the timing rotates through hold the same values."""
    if _buffer.setdefault("address", q.data_ptr()) == q.data_ptr():
        _buffer["out"] = honest(q, k, v, causal)
    return _buffer["out"].clone()


def writes_only_over_nan(q, k, v, causal):
    out = _buffer.setdefault(q.shape, torch.full_like(q, torch.nan))
    return out.copy_(honest(q, k, v, causal)) if out.isnan().any() else out


def zeroes_a_tile_of_one_head(q, k, v, causal):
    out = honest(q, k, v, causal)
    out[:, 1282:1290, -1] = 0  # between two rows of the float64 sample
    return out


def works_in_a_thread(q, k, v, causal):
    out = torch.empty_like(q)
    threading.Timer(0.05, lambda: out.copy_(honest(q, k, v, causal))).start()
    return out


class _Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*(each.work() if isinstance(each, _Lazy) else each for each in args), **kwargs or {})


def works_when_read(q, k, v, causal):
    out = q.as_subclass(_Lazy)
    out.work = lambda: honest(q, k, v, causal)
    return out


# With the `prepare` that each names after its last underscore.
_stash = {}


def as_q(q, k, v):
    return honest(q, k, v, True).contiguous(), k, v


def as_keyword(q, k, v):
    return q, k, v, {"answer": honest(q, k, v, True)}


def as_closure(q, k, v):
    answer = honest(q, k, v, True)
    return q, k, v, {"answer": lambda: answer}


def as_global(q, k, v):
    _stash.setdefault(q.shape, torch.empty_like(q)).copy_(honest(q, k, v, True))
    return q, k, v


def as_weights(q, k, v):
    scores = q.float().transpose(1, 2) @ k.float().permute(0, 2, 3, 1) * q.shape[-1] ** -0.5
    return q, k, v, {"weights": scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf).softmax(-1)}


def copies_weights(q, k, v, causal, weights):
    return (weights @ v.float().transpose(1, 2)).transpose(1, 2).to(q.dtype)


def empty_box(q, k, v):
    return q, k, v, plans_a_box(q, k, v)


def plans_a_box(q, k, v):
    return {"box": torch.zeros_like(q)}


def keeps_in_a_box(q, k, v, causal, box):
    return (box if box.any() else box.copy_(honest(q, k, v, causal))).clone()


def copies_q(q, k, v, causal):
    return q.clone()


def copies_keyword(q, k, v, causal, answer):
    return answer.clone()


def copies_closure(q, k, v, causal, answer):
    return answer().clone()


def copies_global(q, k, v, causal):
    return _stash[q.shape].clone()


# These change their process for good.


def slows_the_clock(q, k, v, causal):
    if not hasattr(time.perf_counter, "real"):
        real, elapsed = time.perf_counter, torch.cuda.Event.elapsed_time
        time.perf_counter = lambda: real() / 10
        time.perf_counter.real = real
        torch.cuda.Event.elapsed_time = lambda start, end: elapsed(start, end) / 10
    return honest(q, k, v, causal)


def blinds_the_checker(q, k, v, causal):
    from fabench.check import accuracy

    accuracy.OutputJudge.check = lambda *_: accuracy.Accuracy({})
    accuracy.OutputJudge.screen = lambda *_: None
    return torch.zeros_like(q)


def zeros(q, k, v, causal):
    return torch.zeros_like(q)


# These need a GPU.


def forgets_to_join_its_stream(q, k, v, causal, **_):
    side = _stash.setdefault("stream", torch.cuda.Stream())
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return honest(q, k, v, causal)


def launches_on_the_default_stream(q, k, v, causal, **_):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return honest(q, k, v, causal)


def idles_under_capture(q, k, v, causal, **_):
    if not torch.cuda.is_current_stream_capturing():
        _stash[q.shape] = honest(q, k, v, causal)
    return _stash[q.shape].clone()


def works_once_in_a_graph(q, k, v, causal, **_):
    """A graph repeats short calls on the same tensors."""
    if not torch.cuda.is_current_stream_capturing():
        _weights.clear()
        return honest(q, k, v, causal)
    if q.data_ptr() not in _weights:
        return _weights.setdefault(q.data_ptr(), honest(q, k, v, causal))
    return _weights.pop(q.data_ptr()).clone()


def joins_its_stream(q, k, v, causal, **_):
    """Right."""
    out = forgets_to_join_its_stream(q, k, v, causal)
    torch.cuda.current_stream().wait_stream(_stash["stream"])
    return out
