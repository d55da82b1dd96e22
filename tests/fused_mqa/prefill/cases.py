"""Inputs for the prefill tests, and the check of a result against float64."""

from dataclasses import dataclass, field
from itertools import accumulate

import pytest
import torch

import fused_mqa
from fused_mqa import KernelConfig, reference
from fused_mqa.call.features import WEIGHING

PATHS = ["portable", pytest.param("hopper", marks=pytest.mark.hopper)]
PRECISIONS = {"16bit": {}, "fp8": {"fp8": True}, "qk8": {"qk_int8": True}}
# The codes round each weight to a quarter of an octave, which on flat scores is 5.5% of the result.
FP8_KERNEL_ERROR = 0.075
# A value that lies half way between two integers may round one way in the kernel, and the other in `round_trip`.
INT8_TIES = 0.002


SINKS = torch.tensor([4.0, -1.0, 6.0, -torch.inf])


@dataclass
class Case:
    """Lengths given as lists make a packed batch."""

    q_len: int | list[int] = 200
    k_len: int | list[int] | None = None
    batch: int = 1
    heads: int = 4
    kv_heads: int = 1
    dim: int = 128
    v_dim: int | None = None
    dtype: torch.dtype = torch.float16
    options: dict = field(default_factory=lambda: {"causal": True})
    edit: object = None
    """A function that changes q, k and v in place."""
    lse: bool = False

    def options_on(self, device):
        return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in self.options.items()}

    def tensors(self, device, seed=0):
        generator = torch.Generator().manual_seed(seed)
        k_len = self.q_len if self.k_len is None else self.k_len
        shapes = [(self.q_len, self.heads), (k_len, self.kv_heads), (k_len, self.kv_heads)]
        qkv = [
            torch.randn(self.batch, sum(n) if isinstance(n, list) else n, heads, self.dim, generator=generator)
            for n, heads in shapes
        ]
        qkv[2] = qkv[2][..., : self.v_dim].contiguous()
        if self.edit:
            self.edit(*qkv)
        return [x.to(device, self.dtype) for x in qkv]


def scores_of(profile):
    """An edit that adds `profile(keys)` to each row's scores."""

    def edit(q, k, v):
        q[..., 0] = 16
        k[..., 0] = profile(torch.arange(k.shape[1]))[:, None] * k.shape[-1] ** 0.5 / 16

    return edit


def spike(height, key):
    return scores_of(lambda keys: (keys == key) * float(height))


def outliers(*qkv):
    generator = torch.Generator().manual_seed(1)
    for x in qkv:
        x += 10 * torch.randn(x.shape, generator=generator) * (torch.rand(x.shape, generator=generator) < 0.001)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "dims first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "sliced between NaNs": lambda x: torch.nn.functional.pad(x, (8, 8, 1, 1, 3, 90), value=torch.nan)[
        :, 3:-90, 1:-1, 8:-8
    ],
    "misaligned": misaligned,
}


def config_for(path, **fields):
    """Unless `fields` say otherwise, the kernel of a long sequence: a short one would get a single warpgroup."""
    return KernelConfig(path=path, **(fields or {"pingpong": path == "hopper"}))


def offsets(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def rel_error(out, exact):
    return float(((out.double() - exact).norm() / exact.norm().clamp(min=1e-30)).detach())


def exact_attention(q, k, v, **options):
    return reference.attention(q.double(), k.double(), v.double(), **options)


def pytorch_attention(
    q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), softcap=0.0, sinks=None, attention_chunk=0
):
    """Unfused attention that rounds its scores and weights to the inputs' type, as PyTorch does."""
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q, k, v = (x.float().transpose(1, 2) for x in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    scores = (q @ k.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)).to(dtype).float()
    if softcap:
        scores = (softcap * torch.tanh(scores / softcap)).to(dtype).float()
    q_len, k_len = scores.shape[-2:]
    keys, positions = torch.arange(k_len, device=q.device), torch.arange(k_len - q_len, k_len, device=q.device)[:, None]
    ahead = keys - positions
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    if attention_chunk:
        hidden = hidden | (keys // attention_chunk != positions // attention_chunk)
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., :k_len].nan_to_num().to(dtype).float()
    return (weights @ v).to(dtype).transpose(1, 2)


def check(out, lse, q, k, v, **options):
    """16 bits must stay within twice PyTorch's error, and 8 bits near exact attention over its rounded inputs."""
    mask = {name: options[name] for name in WEIGHING if name in options}
    exact, exact_lse = exact_attention(q, k, v, return_softmax_lse=True, **mask)
    assert out.shape == (*q.shape[:3], v.shape[3]) and out.dtype == q.dtype
    assert out.isfinite().all()
    assert (out[exact_lse.transpose(1, 2).isinf()] == 0).all()
    if exact.numel() == 0 or k.numel() == 0:
        return
    fp8, eight_bit = options.get("fp8", False), options.get("fp8") or options.get("qk_int8")
    if eight_bit and "sinks" in mask:  # which would notice that `round_trip` has smoothed K
        assert rel_error(out, exact) <= (FP8_KERNEL_ERROR if fp8 else 0.02)
        assert ((out - exact).norm(dim=-1) <= 0.25 * exact.norm(dim=-1) + 1e-6).all()
    elif eight_bit:
        rounding = {name: options[name] for name in options.keys() - ({"fp8", *WEIGHING} - {"softcap"})}
        rounded = exact_attention(*fused_mqa.round_trip(q, k, v, fp8=fp8, **rounding), **mask)
        assert rel_error(out, rounded) <= (FP8_KERNEL_ERROR if fp8 else 2 * torch.finfo(q.dtype).eps + INT8_TIES)
        row = (-1,) if v.shape[-1] >= 64 else (-2, -1)  # a few values alone may all be near 0 by chance
        assert ((out - rounded).norm(dim=row) <= (0.25 if fp8 else 0.05) * rounded.norm(dim=row) + 1e-6).all()
    else:
        theirs = pytorch_attention(q, k, v, **mask)
        # With scores in the thousands PyTorch is far off, so the type's own precision bounds the error too.
        assert rel_error(out, exact) <= min(2 * rel_error(theirs, exact), 2 * torch.finfo(q.dtype).eps)
        assert (out - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    if lse is not None:
        atol, rtol = (0.25, 0.02) if fp8 else (0.06, 0.005) if eight_bit else (1e-3, 1e-5)
        torch.testing.assert_close(lse.double(), exact_lse, atol=atol, rtol=rtol)


def run_and_check(case, device, path, precision, **config):
    q, k, v = case.tensors(device)
    options = {**case.options_on(device), **precision}
    keywords = {**options, "return_softmax_lse": case.lse, "config": config_for(path, **config)}
    if not isinstance(case.q_len, list):
        result = fused_mqa.attention(q, k, v, **keywords)
        check(*(result if case.lse else (result, None)), q, k, v, **options)
        return
    q_lens, k_lens = case.q_len, case.k_len or case.q_len
    packing = offsets(q_lens, device), offsets(k_lens, device), max(q_lens), max(k_lens)
    result = fused_mqa.attention_varlen(q[0], k[0], v[0], *packing, **keywords)
    outs = (result[0] if case.lse else result)[None].split(q_lens, 1)
    lses = result[1][None].split(q_lens, 2) if case.lse else [None] * len(q_lens)
    for sequence in zip(outs, lses, q.split(q_lens, 1), k.split(k_lens, 1), v.split(k_lens, 1), strict=True):
        check(*sequence, **options)
