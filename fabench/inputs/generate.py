"""The values of a case's inputs: seeded distributions, or tensors captured from a model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fabench.inputs.layout import QKV, Inputs, lay_out, lay_out_pages
from fabench.inputs.mods import load_mods
from fabench.inputs.work import Lengths, sequence_lengths
from fabench.refusals import Unavailable, Unsupported
from fabench.suite import Case, Suite

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_CHUNK_ELEMENTS = 2**26  # bounds the float32 temporaries
_OUTLIER_STD = 10.0
_OUTLIER_THRESHOLD_RMS = 6.0
# The other keys' weights sum to about kv_len * e^0.6, so this lead over log(kv_len) gives the sink about 90%.
_SINK_LEAD = 3.0
_PEAKED_LOGIT_STD = 16


def make_inputs(suite: Suite, case: Case, device: torch.device) -> Inputs:
    """The same case gives the same bits on the same kind of device."""
    mods = load_mods(case, suite.resolve("."))
    if case.input_file is not None:
        inputs = lay_out(case, *_load(case, suite.resolve(case.input_file), device))
    elif case.operation.mixed or case.requests:
        inputs = _draw_step(case, device)
    else:
        inputs = lay_out(case, *_draw(case, _shapes(case), list(range(case.batch)), device))
    return replace(inputs, mods=mods)


def outlier_share(inputs: Inputs) -> float:
    """The share of the entries of Q, K and V that are over six times their tensor's RMS."""
    outliers = 0
    for x in inputs.qkv:
        squares = sum(float(chunk.float().square().sum()) for chunk in _chunks(x))
        threshold = _OUTLIER_THRESHOLD_RMS * math.sqrt(squares / x.numel())
        outliers += sum(int((chunk.float().abs() > threshold).sum()) for chunk in _chunks(x))
    return outliers / sum(x.numel() for x in inputs.qkv)


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.reshape(-1).split(_CHUNK_ELEMENTS)


def _shapes(case: Case) -> dict[str, tuple[int, int, int, int]]:
    return {"q": (case.batch, case.q_len, case.heads, case.head_dim)} | _kv_shapes(case, case.batch, case.kv_len)


def _kv_shapes(case: Case, entries: int, rows: int) -> dict[str, tuple[int, int, int, int]]:
    """A latent V has no values of its own."""
    widths = {"k": case.head_dim, "v": 0 if case.latent else case.v_dim}
    return {name: (entries, rows, case.kv_heads, width) for name, width in widths.items()}


def _draw_step(case: Case, device: torch.device) -> Inputs:
    """As in an engine, a request has only the pages that it fills, and one page belongs to none."""
    assert case.page_size is not None
    lengths = sequence_lengths(case)
    pages = [math.ceil(each.kv / case.page_size) for each in lengths]
    pools = _kv_shapes(case, sum(pages) + 1, case.page_size)
    shapes = {"q": (sum(each.q for each in lengths), case.heads, case.head_dim), **pools}
    return lay_out_pages(case, lengths, *_draw(case, shapes, [0, *accumulate(pages[:-1])], device), pages)


def _draw(case: Case, shapes: Mapping[str, tuple[int, ...]], firsts: list[int], device: torch.device) -> QKV:
    """`firsts` are the indices of K's first dimension at which the sequences begin."""
    generator = torch.Generator(device).manual_seed(case.input_seed)
    q, k, v = (
        torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.dtype]) for shape in shapes.values()
    )
    if case.outlier_share is not None:
        for chunk in (*_chunks(q), *_chunks(k), *_chunks(v)):
            chosen = torch.rand(chunk.shape, generator=generator, device=device) < case.outlier_share
            chunk += torch.randn(chunk.shape, generator=generator, device=device).mul_(_OUTLIER_STD).mul_(chosen)
    if case.inputs == "sink":
        _add_sink(q, k, firsts, case.kv_len)
    if case.inputs == "peaked":
        q *= _PEAKED_LOGIT_STD
    return q, k, v


def _add_sink(q: Tensor, k: Tensor, firsts: list[int], kv_len: int) -> None:
    """As in trained models: every query shares one large channel, and the first key holds little else."""
    head_dim = k.shape[3]
    shared = math.sqrt(head_dim) / 2
    q[..., 0] = shared * (1 + 0.04 * q[..., 0].float())
    k[firsts, 0] *= 0.25
    k[firsts, 0, :, 0] = (math.log(kv_len) + _SINK_LEAD) * math.sqrt(head_dim) / shared


def _load(case: Case, path: Path, device: torch.device) -> QKV:
    names = "qk" if case.latent else "qkv"
    try:
        with safe_open(path, framework="pt") as file:
            if missing := sorted(set(names) - set(file.keys())):
                raise Unsupported(f"{case.input_file} has no tensor named {' or '.join(missing)}")
            stored = [file.get_tensor(name) for name in names]
    except (OSError, SafetensorError) as error:
        cause = str(error) if path.exists() else "no such file beside the suite; `fabench capture` writes one"
        raise Unavailable(f"cannot read {case.input_file}: {cause}") from None
    q, k, *v = (_cut(case, name, x).to(device) for name, x in zip(names, stored, strict=True))
    return q, k, v[0] if v else k[..., :0]


def _cut(case: Case, name: str, x: Tensor) -> Tensor:
    """The leading sequences, tokens and heads; but the queries are those that stand at the end of the keys.

    Over a cache the file's sequences repeat to fill the batch, and each one's queries stand at the end of its own keys.
    """
    batch, tokens, heads, head_dim = shape = _shapes(case)[name]
    least = (1, *shape[1:]) if case.operation.cached else shape
    if x.ndim != 4 or x.shape[3] != head_dim or any(has < needs for has, needs in zip(x.shape, least, strict=True)):
        raise Unsupported(
            f"{name} in {case.input_file} is {list(x.shape)}; the case needs [batch, seq, heads, dim] of at least "
            f"{list(least)}, with that dim"
        )
    spans = [Lengths(tokens, case.kv_len)] * batch
    if name == "q" and case.operation.cached:
        spans = sequence_lengths(case)
    firsts = torch.tensor([max(min(each.kv, x.shape[1]) - each.q, 0) for each in spans])
    rows = (firsts[:, None] + torch.arange(tokens)).clamp(max=x.shape[1] - 1)
    x = x[:batch, :, :heads].to(DTYPES[case.dtype])[torch.arange(batch)[:, None] % len(x), rows].contiguous()
    if not x.isfinite().all():
        raise Unsupported(f"{name} in {case.input_file} holds values that are not finite in {case.dtype}")
    return x
