"""The bytes of each format, against layouts that are spelt out here as FlashMLA and vLLM define them."""

import struct

import pytest
import torch

from fused_mqa import new_sparse_cache, read_sparse_cache, write_sparse_cache
from tests.fused_mqa.sparse.cases import E4M3, filled

LARGEST, MINUS_ONE = 0x7E, 0xB8  # the e4m3 codes of 448 and -1
ROPE = [0xC0, 0x3F] * 64  # 1.5 in bfloat16


def groups(count, size):
    """Group g is 448, then -1s, all times 2**g."""
    values = [x * 2.0**g for g in range(count) for x in (448, *[-1] * (size - 1))]
    return values, [LARGEST, *[MINUS_ONE] * (size - 1)] * count


def layout(size):
    """A key, and the bytes of a page of two that holds it in its second slot."""
    if size == 656:
        values, codes = groups(4, 128)
        return values + [1.5] * 64, [0] * 656 + codes + list(struct.pack("<4f", 1, 2, 4, 8)) + ROPE
    if size == 584:
        values, codes = groups(7, 64)
        return values + [1.5] * 64, [0] * 576 + codes + ROPE + [0] * 8 + [*range(127, 134), 0]
    if size == 528:
        values, codes = groups(16, 32)
        return values, [0] * 528 + codes + list(range(127, 143))
    sizes = [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = [sign * x * scale for scale in (1, 2) for sign in (1, -1) for x in sizes] * 16
    return values, [0] * 288 + [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 32 + [0x38, 0x40] * 16


@pytest.mark.parametrize("size", [656, 584, 528, 288])
def test_the_bytes_of_a_page(size, device, ints):
    values, page = layout(size)
    cache, keys = new_sparse_cache(3, 2, size, device), torch.tensor([values] * 3, device=device)
    write_sparse_cache(cache, keys, ints([-1, 3, 6]))
    assert cache[1].flatten().tolist() == page and not cache[0].any() and not cache[2].any()
    assert read_sparse_cache(cache, ints([[3, -1, 6, 2]])).tolist() == [[values, *[[0] * len(values)] * 3]]


def test_pages_of_584_are_padded_to_multiples_of_576():
    assert new_sparse_cache(2, 64, 584).stride(0) == 37_440


def test_e2m1_rounds_ties_to_even(device, ints):
    keys = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 1.9, 3.9, -2.6, 0, 0, 0, 0] * 32], device=device)
    held = read_sparse_cache(filled(288, keys, 1), ints([0]))
    assert held[0, :12].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, 6, 2, 4, -3]


@pytest.mark.parametrize(
    ("format", "most"), [(656, 0.03), (584, 0.03), (528, 0.03), (288, 0.11), (E4M3, 0.03), (torch.bfloat16, 0.002)]
)
def test_a_round_trip_loses_only_rounding(format, most, draw, device):
    keys = draw(8, 576 if format == 656 else 512).float()
    held = read_sparse_cache(filled(format, keys, 4, padded=True), torch.arange(8, device=device))
    assert ((held - keys).norm(dim=1) / keys.norm(dim=1)).max() < most


@pytest.mark.parametrize(("format", "largest"), [(E4M3, 448), (288, 2688)], ids=str)
def test_a_value_past_the_range_is_stored_as_nan(format, largest, device, ints):
    keys = torch.tensor([[-largest], [-1.1 * largest]], device=device).expand(2, 512)
    held = read_sparse_cache(filled(format, keys, 2), ints([0, 1]))
    assert (held[0] == -largest).all() and held[1].isnan().all()
