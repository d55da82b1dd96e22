"""Each row of the table against the reference."""

import pytest
import torch

from fused_mqa import KernelConfig, explain, fused_mqa_kernel
from tests.fused_mqa.latent.cases import EVERY_PATH, GPU, GPU_IN_E4M3, IN_E4M3, PORTABLE, Call


def run(case, config, device, assert_rows_close):
    call = Call(case, device)
    plan = explain(*call.tensors, op="decode", config=config, **call.keywords)
    assert plan.path == (config.path if config else "reference")
    call.check(fused_mqa_kernel(*call.tensors, config=config, **call.keywords), assert_rows_close)


def rows(*tables):
    return pytest.mark.parametrize("case", [pytest.param(x, id=name) for table in tables for name, x in table.items()])


@rows(EVERY_PATH, IN_E4M3)
def test_latent_matches_the_reference(case, on_path, device, assert_rows_close):
    run(case, on_path(fp8=case.e4m3, **case.config), device, assert_rows_close)


@rows(PORTABLE)
def test_what_only_the_portable_kernel_takes(case, device, assert_rows_close):
    run(case, KernelConfig(path="portable", **case.config), device, assert_rows_close)


@pytest.mark.gpu
@rows(GPU, GPU_IN_E4M3)
def test_large_calls(case, on_path, device, assert_rows_close):
    run(case, on_path(fp8=case.e4m3), device, assert_rows_close)


@pytest.mark.hopper
@rows(EVERY_PATH, GPU)
def test_pingpong_changes_no_bit(case, device):
    call = Call(case, device)
    plain, other = (
        fused_mqa_kernel(*call.tensors, config=KernelConfig(pingpong=pingpong, path="hopper"), **call.keywords)
        for pingpong in (False, True)
    )
    assert all(map(torch.equal, plain, other))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(on_path, device, assert_rows_close):
    call, config = Call(GPU["ragged on every SM"], device), on_path()
    lengths = call.keywords["cache_seqlens"]
    final = lengths.clone()
    lengths.clamp_(max=70)
    fused_mqa_kernel(*call.tensors, config=config, **call.keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [fused_mqa_kernel(*call.tensors, config=config, **call.keywords) for _ in range(3)]
    lengths.copy_(final)
    graph.replay()
    call.check(results[0], assert_rows_close)
    assert all(torch.equal(out, results[0][0]) for out, _ in results)
