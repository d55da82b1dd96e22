"""What a well-formed suite means."""

import pytest

from fabench.catalogue import KERNELS
from fabench.errors import SuiteError
from fabench.suite import Case, Gate, KernelSpec, Selection, load_suite, parse_suite

FULL = """
name: full
requires: sm90
timeout_s: 60
kernels:
  small-tiles: {use: portable, block_q: 32, block_k: 64, tolerance: 2%}
  mine: {call: "my_attention.py:attend", args: {splits: 4, scale: 1e-3, fast: yes, mode: "8", tiles: [[1, ~]]}}
defaults: {heads: 16, causal: true}
workloads:
  - name: prefill
    seq_len: [4K, 16K]
    kv_heads: [1, 8]
    kernels: [fused, fused-fp8, fa3-fp8, mine]
    profile: {seq_len: 16K, kernel: fused}
    gates:
      - {kernel: fused-fp8, metric: speedup, min: 1.5x, over: geomean, where: {seq_len: 16K}}
      - {kernel: fused-fp8, metric: rel_error, vs: fa3-fp8, min: 2.6, over: mean}
      - {kernel: fused, metric: sram_pct, min: 80%}
      - {kernel: fused-fp8, metric: rel_error, max: 7.5%}
  - op: decode
    baseline: cudnn
    l2: [cold, warm]
    cases: [{kv_len: 4K}, {batch: 64, kv_len: 8K, q_len: 4, heads: 32}]
    kernels: [small-tiles]
    gates: [{kernel: small-tiles, metric: speedup, vs: cudnn, min: 1}]
"""


def cases(keys, defaults=""):
    return parse_suite(f"defaults: {{{defaults}}}\nworkloads:\n- {{name: w, kernels: fused, {keys}}}").cases


def test_lists_multiply_out_and_points_do_not():
    assert [case.case_id for case in parse_suite(FULL).cases] == [
        "prefill/seq_len=4K,heads=16,causal=true",
        "prefill/seq_len=16K,heads=16,causal=true",
        "prefill/seq_len=4K,heads=16,kv_heads=8,causal=true",
        "prefill/seq_len=16K,heads=16,kv_heads=8,causal=true",
        "decode/op=decode,kv_len=4K,heads=16,causal=true",
        "decode/op=decode,kv_len=4K,heads=16,causal=true,l2=warm",
        "decode/op=decode,batch=64,q_len=4,kv_len=8K,causal=true",
        "decode/op=decode,batch=64,q_len=4,kv_len=8K,causal=true,l2=warm",
    ]


def test_kernels():
    suite = parse_suite(FULL)
    assert [workload.kernels for workload in suite.workloads] == [
        ("fa3", "fused", "fused-fp8", "fa3-fp8", "mine"),
        ("cudnn", "small-tiles"),
    ]
    assert suite.kernel("fa3") == KernelSpec(name="fa3", use="fa3")
    assert suite.kernel("small-tiles") == KernelSpec(
        name="small-tiles", use="portable", options={"block_q": 32, "block_k": 64}, tolerance=0.02
    )
    assert suite.kernel("mine").args == {"splits": 4, "scale": 0.001, "fast": True, "mode": "8", "tiles": [1, None]}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_kernel_takes_every_option_that_the_catalogue_gives_it(kernel):
    options = {key: {"cache_bytes": 656, "path": "portable", "backend": "fa2"}.get(key, 1) for key in kernel.options}
    suite = parse_suite(f"kernels: {{x: {options | {'use': kernel.name}}}}\nworkloads: [{{seq_len: 8, kernels: x}}]")
    assert suite.kernel("x").options == options


def test_gates():
    workload = parse_suite(FULL).workload("prefill")
    assert workload.gates == (
        Gate(kernel="fused-fp8", metric="speedup", min=1.5, over="geomean", where={"seq_len": (16384,)}),
        Gate(kernel="fused-fp8", metric="rel_error", vs="fa3-fp8", min=2.6, over="mean"),
        Gate(kernel="fused", metric="sram_pct", min=80),
        Gate(kernel="fused-fp8", metric="rel_error", max=0.075),
    )
    assert [case.kv_len for case in workload.cases_of(workload.gates[0])] == [16384, 16384]
    assert [gate.describe() for gate in workload.gates[:2]] == [
        "fused-fp8 geomean speedup >= 1.5 where seq_len=16K",
        "fused-fp8 mean rel_error times better than fa3-fp8 >= 2.6",
    ]


def test_profile_filter_picks_cases_and_kernels():
    prefill, decode = parse_suite(FULL).workloads
    chosen = [
        (case.kv_len, kernel) for case in prefill.cases for kernel in prefill.kernels if prefill.profiles(case, kernel)
    ]
    assert chosen == [(16384, "fused")] * 2
    assert not decode.profiles(decode.cases[0], "cudnn")


def test_another_baseline_drops_the_old_one_unless_it_is_named():
    prefill, decode = parse_suite(FULL, baseline="fa2").workloads
    assert (prefill.baseline, prefill.kernels) == ("fa2", ("fa2", "fused", "fused-fp8", "fa3-fp8", "mine"))
    assert decode.kernels == ("fa2", "cudnn", "small-tiles")
    with pytest.raises(SuiteError, match="--baseline: unknown kernel 'cudn'; did you mean 'cudnn'"):
        parse_suite(FULL, baseline="cudn")


def test_a_suite_that_may_run_on_a_cpu_defaults_to_sdpa():
    assert parse_suite("workloads: [{seq_len: 8, kernels: fused}]").workloads[0].baseline == "sdpa"


def test_case_id_ignores_spelt_out_defaults_and_the_order_of_keys():
    plain = cases("seq_len: [1K, 2K], inputs: outliers, batch: [1, 2]")
    spelt_out = cases(
        "batch: [1, 2], l2: cold, outlier_share: 0.1%, inputs: outliers, window: none, kv_len: [1024, 2048], softcap: 0"
    )
    assert [case.case_id for case in plain] == [case.case_id for case in spelt_out]
    assert plain[0].case_id == "w/seq_len=1K,inputs=outliers"


def test_a_copy_of_a_case_has_its_own_id():
    case = Case(workload="w", q_len=8, kv_len=8)
    assert (case.case_id, case.model_copy(update={"batch": 2}).case_id) == ("w/seq_len=8", "w/batch=2,seq_len=8")


def test_keys_apply_only_where_they_mean_something():
    shares = cases("seq_len: 8, inputs: [normal, outliers], outlier_share: [0.001, 0.01]")
    assert [(case.inputs, case.outlier_share) for case in shares] == [
        ("normal", None),
        ("outliers", 0.001),
        ("outliers", 0.01),
    ]
    assert [case.page_size for case in cases("seq_len: 8, op: [prefill, decode]", "page_size: 16")] == [None, 16]


def test_window_size_is_fa3s():
    windows = [case.window_size for case in cases("seq_len: 8K, causal: [no, yes], window: [~, 1K]")]
    assert windows == [(-1, -1), (1024, 1024), (-1, -1), (1024, 0)]


def test_files_are_relative_to_the_suite(tmp_path):
    (tmp_path / "real.yaml").write_text(
        "workloads: [{seq_len: 8, inputs: {file: data/qkv.safetensors}, kernels: fused}]"
    )
    suite = load_suite(tmp_path / "real.yaml")
    assert suite.name == "real"
    assert suite.resolve(suite.cases[0].input_file) == tmp_path / "data/qkv.safetensors"


def test_shards_share_out_what_only_leaves():
    suite = parse_suite(FULL)
    shards = [Selection(only="prefill/", shards=(k,), shard_count=3).cases(suite) for k in (1, 2, 3)]
    assert shards == [[suite.cases[0], suite.cases[3]], [suite.cases[1]], [suite.cases[2]]]


def test_a_v_as_wide_as_k_is_the_default_case():
    ids = [case.case_id for case in cases("seq_len: 8, head_dim: [128, 192], head_dim_v: 128")]
    assert ids == ["w/seq_len=8", "w/seq_len=8,head_dim=192,head_dim_v=128"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [("head_dim_v: 256", "more than head_dim 128"), ("kv_layout: interleaved", "nothing to interleave")],
)
def test_a_latent_v_must_lie_within_k(keys, words):
    with pytest.raises(SuiteError, match=words):
        cases(f"op: decode, kv_len: 8, latent: true, {keys}")
