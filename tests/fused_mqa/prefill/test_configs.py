"""Every `KernelConfig` that a path accepts gives the right result, and the others say why not."""

from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch

from fused_mqa import KernelConfig, UnsupportedError, explain
from fused_mqa.common import devices
from tests.emulation import GPUS
from tests.fused_mqa.other_gpus import with_tiles_of
from tests.fused_mqa.prefill.cases import Case, outliers, run_and_check
from tests.offline import as_gpu

HOPPER = pytest.mark.hopper
FP8, QK8 = {"fp8": True}, {"qk_int8": True}
CONFIGS = [
    ("portable", {"block_q": 64, "block_k": 128}, {}),
    ("portable", {"block_q": 32, "block_k": 64}, {}),
    ("portable", {"block_q": 32, "block_k": 64, "prefetch": 1}, FP8),
    ("portable", {"block_k": 64, "block_v": 32}, {}),
    ("portable", {"pack_gqa": False, "num_warpgroups": 1}, {}),
    pytest.param("hopper", {"block_q": 64, "block_k": 128}, {}, marks=HOPPER),
    pytest.param("hopper", {"block_q": 128, "block_k": 32, "prefetch": 5}, {}, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 3, "block_k": 64, "pack_gqa": False}, {}, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 2, "prefetch": 1}, {}, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 2, "pingpong": False, "persistent": False}, {}, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 3}, FP8, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 1}, FP8, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 2, "prefetch": 1}, FP8, marks=HOPPER),
    ("portable", {"block_k": 64, "block_v": 32}, QK8),
    pytest.param("hopper", {"num_warpgroups": 2}, QK8, marks=HOPPER),
    pytest.param("hopper", {"num_warpgroups": 1}, QK8, marks=HOPPER),
]


@pytest.mark.parametrize(("path", "fields", "precision"), CONFIGS, ids=str)
def test_a_config_gives_the_right_result(path, fields, precision, device):
    case = Case(70, 300, edit=outliers) if device == "cpu" else Case(2700, batch=4, edit=outliers)
    run_and_check(case, device, path, precision, **fields)


@HOPPER
@pytest.mark.parametrize("precision", [{}, FP8], ids=str)
@pytest.mark.parametrize("dim", [64, 256])
def test_one_warpgroup_serves_every_width(dim, precision, device):
    run_and_check(Case(300, dim=dim), device, "hopper", precision, num_warpgroups=1)


def plan(path, fields, *, length=4096, keys=None, heads=32, dim=128, **options):
    """Planning needs no GPU: a CPU stands in for an H100."""
    q, k = (torch.empty(1, *shape, dim, dtype=torch.float16) for shape in ((length, heads), (keys or length, 1)))
    with mock.patch.object(devices, "choose_path", return_value=path):
        return explain(q, k, k, config=KernelConfig(**fields), **options).config


@pytest.mark.parametrize("path", ["hopper", "portable"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_chosen_config_is_complete_and_can_be_given_back(path, dim, fp8):
    chosen = plan(path, {}, dim=dim, fp8=fp8)
    assert vars(chosen).keys() - chosen.given().keys() == {"block_v"}
    assert plan(path, replace(chosen, path=None).given(), dim=dim, fp8=fp8) == chosen


@pytest.mark.parametrize("path", ["hopper", "portable"])
@pytest.mark.parametrize("heads", [5, 6, 7, 12])
def test_any_group_is_packed_where_requests_are_short_or_it_is_asked_for(path, heads):
    assert plan(path, {}, heads=heads, length=100).pack_gqa and plan(path, {"pack_gqa": True}, heads=heads).pack_gqa


@pytest.mark.parametrize("gpu", GPUS)
def test_every_shape_gets_tiles_on_other_gpus(gpu, fresh_plans):
    with as_gpu("portable", GPUS[gpu]):
        for dim, length, heads, options in product(range(8, 513, 56), (1, 17, 4096), (1, 5, 32), ({}, QK8, FP8)):
            if dim <= 256 or not options:
                assert plan("portable", {}, length=length, heads=heads, dim=dim, **options).prefetch >= 2


@pytest.mark.parametrize(
    ("dim", "v_dim", "length", "precision", "fields"),
    [
        (128, 128, 9, {}, {}),
        (200, 136, 70, {}, {}),
        (256, 256, 70, {}, {"block_v": 16}),
        (512, 328, 40, {}, {}),
        (128, 128, 9, FP8, {}),
        (128, 128, 9, QK8, {}),
    ],
    ids=str,
)
def test_an_output_in_panels_is_right(dim, v_dim, length, precision, fields, device, fresh_plans):
    """Where warps multiply by themselves, a tile that is wider than it is tall is cut into panels of columns."""
    if precision is FP8 and not devices.has_fp8(torch.device(device)):
        pytest.skip("this GPU has no FP8")
    with with_tiles_of("L4"):
        run_and_check(Case(length, 90, heads=2, dim=dim, v_dim=v_dim), device, "portable", precision, **fields)


def test_int8_scores_hold_two_blocks_and_take_turns():
    default = plan("hopper", {}, **QK8)
    assert (default.prefetch, default.pingpong) == (2, True)


def test_heads_wider_than_256_take_the_portable_path_on_hopper():
    assert plan("hopper", {}, dim=512).path == "portable"


def test_tiles_follow_the_length_the_head_and_the_shared_memory():
    assert [plan("hopper", {}, length=length).block_q for length in (256, 4096)] == [64, 128]
    assert [plan("hopper", {}, length=length, keys=16384).block_q for length in (256, 512)] == [64, 128]
    assert [plan("hopper", {}, dim=dim).block_k for dim in (128, 256)] == [128, 64]
    assert [plan("hopper", {"block_k": keys}).prefetch for keys in (128, 64)] == [2, 5]


@pytest.mark.parametrize(
    ("path", "fields", "options", "message"),
    [
        ("hopper", {"block_q": 32}, {}, "wgmma has 64 rows"),
        ("hopper", {"block_q": 64, "num_warpgroups": 2}, {}, "64 x num_warpgroups"),
        ("hopper", {"block_k": 256}, {}, "spill"),
        ("hopper", {"block_k": 64}, FP8, "blocks of 128"),
        ("hopper", {"num_warpgroups": 3}, {"dim": 256}, "registers for 2"),
        ("hopper", {"num_warpgroups": 1, "pingpong": True}, {}, "two or more warpgroups"),
        ("hopper", {"prefetch": 3}, {}, "bytes of shared memory"),
        ("hopper", {"prefetch": 70, "block_k": 32}, {"dim": 64}, "at most 8"),
        ("portable", {"pingpong": True}, {}, "only the Hopper path"),
        ("portable", {"persistent": True}, {}, "only the Hopper path"),
        ("hopper", {"block_v": 64}, {}, "the size of K's"),
        ("portable", {"block_k": 64, "block_v": 32}, FP8, "in 16 bits"),
        ("portable", {}, {"dim": 512, **FP8}, "up to 256"),
        ("portable", {}, {"dim": 512, **QK8}, "up to 256"),
        ("hopper", {"path": "hopper"}, {"dim": 512}, "up to 256"),
        ("portable", {"block_k": 48}, {}, "one of"),
        ("portable", {"num_warpgroups": 3}, {}, "1, 2 or 4"),
        ("portable", {"prefetch": 9}, {}, "bytes of shared memory"),
    ],
    ids=str,
)
def test_a_field_that_a_path_cannot_honour_says_why(path, fields, options, message):
    with pytest.raises(UnsupportedError, match=message):
        plan(path, fields, **options)


@pytest.mark.parametrize("fields", [{"block_q": 0}, {"prefetch": 2.0}, {"pingpong": 1}, {"path": "cuda"}], ids=str)
def test_a_config_checks_itself(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        KernelConfig(**fields)
