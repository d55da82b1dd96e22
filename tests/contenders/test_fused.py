"""Our own kernels as contenders. Their numerics have tests of their own; these check how the harness calls them."""

import pytest
import torch

from fabench.suite import parse_suite
from tests.runner.in_process import measure

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")


def measured(keys, kernels, definitions="{}"):
    return measure(
        parse_suite(f"""
baseline: {kernels[0]}
kernels: {definitions}
defaults: {{heads: 2, head_dim: 32, causal: true}}
workloads: [{{name: w, {keys}, kernels: [{", ".join(kernels)}]}}]
""")
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "preparation"),
    [
        ("seq_len: 32, window: 9, softcap: 30", "included"),
        ("seq_len: 32, batch: 2, ragged: true", "included"),
        ("op: decode, q_len: 2, kv_len: 40, batch: 2, ragged: true, page_size: 16", "excluded"),
    ],
)
def test_16_bit_and_fp8_kernels_are_right_and_the_fp8_error_has_two_parts(keys, preparation):
    records = measured(keys, ["fused", "portable-fp8"])
    assert [(record.status, record.reason, record.path) for record in records.values()] == [
        ("ok", None, "portable")
    ] * 2
    fp8 = records["portable-fp8"]
    assert (fp8.precision, fp8.preparation) == ("fp8", preparation)
    assert 0.01 < fp8.quant_error < 0.08
    assert fp8.kernel_error < fp8.rel_error


def test_int8_scores_err_by_the_rounding_of_q_and_k_alone():
    record = measured("seq_len: 48", ["fused-qk8"])["fused-qk8"]
    assert (record.status, record.precision, record.preparation) == ("ok", "qk8", "included")
    assert record.kernel_error < 0.001 < record.quant_error < 0.015


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        "op: decode, q_len: 2, kv_len: 40, batch: 2, ragged: true, page_size: 16, sinks: true",
        "op: step, requests: [{kv_len: 20}, {q_len: 3, kv_len: 9}]",
    ],
    ids=["decode", "step"],
)
def test_a_cache_of_codes_errs_by_its_rounding_alone(keys):
    records = measured(keys, ["fused-kv8", "fused-kv4"])
    assert [(each.status, each.precision) for each in records.values()] == [("ok", "int8"), ("ok", "int4")]
    kv8, kv4 = records.values()
    assert max(kv8.kernel_error, kv4.kernel_error) < 0.001 < kv8.quant_error < 0.012 < kv4.quant_error < 0.2


def test_a_step_runs_in_16_bits_and_with_fp8():
    records = measured("op: step, requests: [{kv_len: 20}, {q_len: 3, kv_len: 9}]", ["fused", "fused-fp8"])
    assert [(each.status, each.precision, each.preparation) for each in records.values()] == [
        ("ok", "fp16", None),
        ("ok", "fp8", "included"),
    ]


@pytest.mark.parametrize(("kernel", "token_bytes"), [("fused-fp8", 2 * 32), ("fused-k8v4", 32 + 16 + 4)])
def test_a_cache_is_credited_with_its_own_bytes(kernel, token_bytes):
    record = measured("op: decode, kv_len: 64", [kernel])[kernel]
    assert record.effective_gbps * record.latency_us * 1e3 == pytest.approx(64 * token_bytes + 2 * 2 * 32 * 2)


def test_options_reach_the_kernel_and_the_record():
    definitions = "{small: {use: portable, block_q: 32, block_k: 64}, plain: {use: fused-int8, incoherent: false}}"
    records = measured("seq_len: 16", ["small", "plain", "fused-int8"], definitions)
    assert "block_q=32 block_k=64" in records["small"].config
    assert "incoherent=False" in records["plain"].config
    assert records["plain"].quant_error != records["fused-int8"].quant_error


@pytest.mark.parametrize(
    ("keys", "definition", "words"),
    [
        ("seq_len: 16", "use: fused, path: hopper", "needs an SM90 GPU"),
        ("seq_len: 16", "use: fused, num_splits: 2", "option of decode"),
        ("op: decode, kv_len: 16", "use: fused-int8", "option of prefill"),
        ("seq_len: 16", "use: fused-kv8", "format of the cache"),
        ("op: decode, kv_len: 16, head_dim_v: 16", "use: fused-kv4", "of one width"),
        ("op: backward, kv_len: 16", "use: fused-qk8", "option of prefill"),
    ],
)
def test_what_a_kernel_cannot_honour_is_unsupported(keys, definition, words):
    record = measured(keys, ["mine"], f"{{mine: {{{definition}}}}}")["mine"]
    assert record.status == "unsupported"
    assert words in record.reason
