"""Our masks against transformers' own, and the kernels under them against the softmax under those."""

import itertools
import random

import pytest
import torch
from transformers import masking_utils as masks

from fused_mqa.integrations.transformers import attend
from fused_mqa.integrations.transformers_mask import Mask, make_mask, span_of
from tests.fused_mqa.integrations.fallbacks import fallbacks

KINDS = ["causal", "window", "chunks", "documents", "documents in chunks", "both ways", "window both ways"]


def request(kind, padding, rng, device):
    """The keywords with which transformers asks for such a mask."""
    has_cache = kind in ("causal", "window", "chunks")
    kv_len, kv_offset = rng.randint(20, 40), rng.choice([0, 0, 6, 7]) * has_cache
    unused = rng.choice([0, 0, 5]) * has_cache  # of a static cache
    q_len = rng.choice([1, 3, kv_len - unused]) if has_cache else kv_len
    tokens, size = kv_offset + kv_len - unused, rng.choice([1, 6])
    kept = torch.ones(3, tokens, dtype=torch.bool, device=device)
    for row in (1, 2):
        count = rng.randint(1, 9)
        places = {"none": slice(0), "left": slice(count), "right": slice(-count, None), "gap": slice(9, 12)}
        kept[row, places[padding]] = False
    chunks = masks.chunked_causal_mask_function(6, (kept.cumsum(1) == 0).sum(1))
    function = {
        "window": masks.sliding_window_causal_mask_function(size),
        "both ways": masks.bidirectional_mask_function,
        "window both ways": masks.sliding_window_bidirectional_mask_function(size),
    }.get(kind, chunks if "chunks" in kind else masks.causal_mask_function)
    if "documents" in kind:
        cuts = [rng.randrange(1, tokens) for _ in kept]
        positions = torch.tensor([[*range(2, cut + 2), *range(tokens - cut)] for cut in cuts], device=device)
        apart = masks.packed_sequence_mask_function(masks.find_packed_sequence_indices(positions))
        if remap := getattr(masks, "remap_positions_for_packed_sequence", None):  # which older releases lack
            function = remap(function, positions)
        function = masks.and_masks(function, apart)
    sizes = {
        "batch_size": 3,
        "q_length": q_len,
        "kv_length": kv_len,
        "q_offset": tokens - q_len,
        "kv_offset": kv_offset,
    }
    skips = {"allow_is_causal_skip": False} | ({"allow_is_bidirectional_skip": False} if "both" in kind else {})
    return sizes | skips | {"mask_function": function, "attention_mask": kept, "dtype": torch.half, "device": device}


@pytest.mark.parametrize(("kind", "padding"), list(itertools.product(KINDS, ["none", "left", "right", "gap"])))
def test_a_mask_and_its_attention_are_transformers_own(kind, padding, device, draw, without_triton):
    rng = random.Random(kind + padding)
    for _ in range(8):
        arguments = request(kind, padding, rng, device)
        mask, expected = make_mask(**arguments), masks.eager_mask(**arguments)
        assert torch.equal(mask, expected) and (isinstance(mask, Mask) or arguments["q_length"] == 1)
        q, k, v = (draw(3, heads, arguments[size], 16) for heads, size in [(2, "q_length"), *[(1, "kv_length")] * 2])
        with fallbacks() as reasons:
            out, _ = attend(torch.nn.Identity(), q, k, v, mask)
        exact = ((q.double() @ k.double().mT / 4 + expected).softmax(-1) @ v.double()).transpose(1, 2)
        rows = arguments["attention_mask"][:, -q.shape[2] :] | (kind == "both ways")
        assert out.isfinite().all() and (out - exact)[rows].abs().max() < 5e-3
        assert not reasons or (padding == "gap" and "window" in kind) or (q.shape[2] == 1 and padding == "gap")


@pytest.fixture
def causal(device):
    sizes = {"batch_size": 2, "q_length": 5, "kv_length": 5, "dtype": torch.half, "device": device}
    return sizes | {"allow_is_causal_skip": False}


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, -2:, :],
        lambda mask: mask[:, :, :, :5].contiguous().detach().to(mask.device, torch.half),
    ],
)
def test_a_mask_that_is_only_passed_on_or_cut_takes_no_memory(use, causal):
    mask = make_mask(**causal)
    assert isinstance(used := use(mask), Mask) and mask._computed is used._computed is None
    assert torch.equal(used, use(masks.eager_mask(**causal)))


@pytest.mark.parametrize(
    "use",
    [lambda mask: mask[1, 0, ::2], lambda mask: 2 + mask.float(), lambda mask: torch.cat([mask, mask], -1)[..., 3:]],
)
def test_any_other_use_of_a_mask_gets_its_values(use, causal):
    used = use(make_mask(**causal))
    assert type(used) is torch.Tensor and torch.equal(used, use(masks.eager_mask(**causal)))


@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_mask_takes_effect(q_len, mode, causal, draw):
    with mode(), fallbacks() as reasons:
        mask = make_mask(**causal | {"q_length": q_len, "q_offset": 5 - q_len})
        assert isinstance(mask, Mask) or span_of(mask)
        mask[:, :, :, 1:].fill_(-torch.inf)
        q, k, v = draw(2, 1, q_len, 16), draw(2, 1, 5, 16), draw(2, 1, 5, 16)
        out, _ = attend(torch.nn.Identity(), q, k, v, mask)
    assert torch.equal(out, v[:, :, :1].expand_as(out)) and "a mask of its own" in reasons[0]


def test_a_mask_function_that_we_do_not_know_is_obeyed(causal):
    causal["mask_function"] = masks.and_masks(masks.causal_mask_function, lambda batch, head, q, k: k != 2)
    mask = make_mask(**causal)
    assert type(mask) is torch.Tensor and torch.equal(mask, masks.eager_mask(**causal))
