"""Advice from made-up stored runs."""

import json
import shlex
from types import SimpleNamespace

import pytest

from fabench.advisor.comparison import Comparison
from fabench.advisor.matmuls import matmul_us
from fabench.advisor.options import vllm_offer
from fabench.advisor.totals import step_weights
from fabench.errors import Exit
from fabench.report.advice import advice_sections
from fabench.results import Run
from fabench.serving.configs.weights import Weights
from fabench.serving.schedule import play
from fabench.serving.traces import TracedRequest
from fabench.suite.deployment import StratumSample
from fabench.verdict import judge
from tests.advisor.made_up import GPU, KERNELS, call_us, lognormal_requests, planned, store
from tests.advisor.test_planning import write_trace

REQUESTS = lognormal_requests(60, 6000, 150)
DEEPSEEK = {
    **{"model_type": "deepseek_v2", "num_hidden_layers": 27, "hidden_size": 2048, "vocab_size": 102_400},
    **{"num_attention_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    **{"qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 10_944, "moe_intermediate_size": 1408},
    **{"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "first_k_dense_replace": 1},
}
UNSUPPORTED = {"status": "unsupported", "reason": "not on this GPU", "samples_us": ()}


@pytest.fixture
def advised(tmp_path):
    def run(config=None, change=lambda case, kernel: {}, environment=GPU, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        trace = write_trace(tmp_path / "t.csv", REQUESTS)
        suite = planned(tmp_path / "config.json" if config else "llama3-8b", trace=trace, **flags)
        return store(tmp_path / "run", suite, environment, change)

    return run


def rows(run):
    table = advice_sections(run)[0].table
    titles = [column.title for column in table.columns]
    return {(row[0].text, row[1].text): dict(zip(titles, row, strict=True)) for row in table.rows}


def text(run):
    return " ".join(line for section in advice_sections(run) for line in (section.caption, *section.listed))


def flags(section):
    return shlex.split(section.command)[3:]


def test_the_table_has_the_totals_of_the_whole_trace_on_all_gpus(advised):
    run = advised(tp=2, max_requests=16)
    steps = [batch.step() for batch in play([TracedRequest(*each) for each in REQUESTS], 8192, 16)]
    attention = {kernel: 32 * sum(call_us(kernel, run.cases[0], step) for step in steps) for kernel in KERNELS}
    layers, output = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336) / 2, 4096 * 128_256 / 2
    rest = sum(max(2 / 3e6, 2 * sum(q for q, _ in step) / 6e8) * layers + 2 / 3e6 * output for step in steps)
    row = rows(run)["fused-fp8", "bf16"]
    own, theirs = attention["fused-fp8"], attention["vllm-fa3"]
    assert row["GPU-s"].value == pytest.approx(2 * own / 1e6, rel=0.04)
    assert row["speedup"].value == pytest.approx(theirs / own, rel=0.04)
    assert row["of step"].value == pytest.approx(own / (own + rest), rel=0.03)
    assert row["whole step"].value == pytest.approx((theirs + rest) / (own + rest), rel=0.02)
    assert row["bytes a token"].value == 32 * 4 * 2 * 128 * 2
    assert row["tokens that fit"].value == (0.92 * 80 * 2**30 - 2 * (layers + 2 * output)) // 65_536
    assert f"the whole of t.csv: 60 requests in {len(steps):,} steps" in text(run)


def test_layers_of_two_kinds_add_up(advised):
    layers = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 128}
    run = advised({"model_type": "gpt_oss", "num_attention_heads": 64, **layers})
    cases = run.suite.workloads[0].cases
    wanted = sum(case.weight * run.record(case.case_id, "fused").latency_us for case in cases) / 1e6
    assert len(cases) == 24 and rows(run)["fused", "bf16"]["GPU-s"].value == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("max_error", "words", "wanted"),
    [
        (0.005, "fused with the bf16 cache", "CUSTOM"),
        (0.03, "fused-kv8 with the int8", "CUSTOM --kv-cache-dtype int8_per_token_head"),  # FP8's own rounding is 0.04
        (0.05, "fused with the fp8 cache", "CUSTOM --kv-cache-dtype fp8"),
        (0.06, "vllm-fa3-fp8 with the fp8 cache", "FLASH_ATTN --kv-cache-dtype fp8"),
        (
            0.1,
            "fused-fp8 with the fp8",
            """CUSTOM --kv-cache-dtype fp8 --additional-config '{"fused_mqa_fp8": true}'""",
        ),
    ],
)
def test_the_second_recommendation_follows_max_error(advised, max_error, words, wanted):
    *_, wide, within = advice_sections(advised(max_error=max_error, tp=2))
    assert flags(wide) == ["--tensor-parallel-size", "2", "--attention-backend", "CUSTOM"]
    assert flags(within)[3:] == shlex.split(wanted)
    assert words in within.items[0]


def test_no_kernel_is_within_too_small_an_error(advised):
    within = advice_sections(advised(max_error=1e-4))[-1]
    assert (within.items[0][:5], within.command) == ("None:", "")


@pytest.mark.parametrize(
    ("kernel", "cache", "shape", "wanted"),
    [
        ("fused-kv4", "int4", {}, ()),
        ("vllm-fa3", "bf16", {"latent": True}, ("FLASH_ATTN_MLA",)),
        ("fused", "fp8", {"latent": True}, ()),
        ("flashinfer", "bf16", {"latent": True}, ()),
        ("vllm-fa3", "bf16", {"latent": True, "topk": 9}, ("FLASH_ATTN_MLA_SPARSE",)),
        ("flashmla", "bf16", {"latent": True, "topk": 9}, ("FLASHMLA_SPARSE",)),
        ("fused", "bf16", {"head_dim": 192, "head_dim_v": 128}, ("CUSTOM",)),
        ("flashinfer", "bf16", {"head_dim": 192, "head_dim_v": 128}, ()),
        ("fused", "bf16", {"head_dim": 512}, ()),
    ],
)
def test_an_option_has_flags_only_if_vllm_can_run_it(kernel, cache, shape, wanted):
    case = SimpleNamespace(**{"latent": False, "topk": None, "head_dim": 128, "head_dim_v": None} | shape)
    offer = vllm_offer(kernel, cache, [case])
    assert offer.flags[1:] == wanted and (wanted or "No engine offers" in offer.remark)


def test_a_gain_that_may_be_chance_leaves_vllms_default(advised, monkeypatch):
    monkeypatch.setitem(KERNELS, "fused", (2, 581, 15, 1.3, 0.002))
    run = advised()
    wide = advice_sections(run)[-2]
    assert [kernel for kernel, cache in rows(run) if cache == "bf16"][-2:] == ["fused", "vllm-fa3"]
    assert flags(wide) == ["--attention-backend", "FLASH_ATTN"]
    assert "cannot be told from that of fused" in wide.items[0]


@pytest.mark.parametrize(("status", "code"), [("wrong", Exit.FAILED), ("oom", Exit.OK)])
def test_a_kernel_that_fails_one_step_has_no_total_and_is_not_recommended(advised, status, code):
    first = advised().suite.workloads[1].cases[0]
    run = advised(max_error=0.1, change=lambda *own: {"status": status} if own == (first, "fused-fp8") else {})
    assert ("fused-fp8", "fp8") not in rows(run) and ("fused-fp8", "bf16") in rows(run)
    assert "fused-fp8 over fp8 has no total: it was right and timed on only 11 of 12 cases" in text(run)
    assert flags(advice_sections(run)[-1]) == ["--attention-backend", "FLASH_ATTN", "--kv-cache-dtype", "fp8"]
    assert judge(run).exit_code == code


def test_with_nothing_installed_and_no_fp8_the_run_passes_and_claims_nothing(advised):
    run = advised(change=lambda case, kernel: {} if kernel == "fused" and not case.kv_dtype else UNSUPPORTED)
    assert judge(run).exit_code == Exit.OK
    assert [section.command for section in advice_sections(run)] == [""] * 4
    assert "only fused ran on every step" in text(run)


def test_without_vllms_fa3_no_gain_over_it_is_claimed(advised, monkeypatch):
    monkeypatch.setitem(KERNELS, "fa3", KERNELS["vllm-fa3"])
    monkeypatch.delitem(KERNELS, "vllm-fa3")
    said = text(advised())
    assert "Speedups are over fa3" in said and "none of this shows a gain over vLLM's default" in said


def test_a_run_in_which_nothing_has_a_total_does_not_pass(advised):
    first = advised().cases[0].requests
    run = advised(change=lambda case, kernel: UNSUPPORTED if case.requests == first else {})
    assert (advice_sections(run)[-1].title, judge(run).passed) == ("No recommendation", False)


def test_neither_a_cpu_nor_an_unfinished_run_recommends(advised):
    on_cpu, whole = advised(environment=GPU.model_copy(update={"device": "cpu"})), advised()
    for run in (on_cpu, Run(whole.info, whole.records[:-3])):
        assert rows(run) and advice_sections(run)[-1].title == "No recommendation"


def test_a_trace_that_is_cut_short_says_where(advised, monkeypatch):
    monkeypatch.setattr("fabench.serving.strata.MOST_STEPS", 10)
    tokens = sum(map(sum, REQUESTS)) - len(REQUESTS)
    assert f"only the first 10 steps of t.csv, which hold {10 * 8192:,} of its {tokens:,} tokens" in text(advised())


def test_a_latent_model_gets_our_back_end_and_a_share_of_its_steps_without_chunks(advised):
    run = advised(DEEPSEEK)
    wide, singles = advice_sections(run)[-2], run.suite.deployment.strata[0]
    assert set(rows(run)) == {("fused", "bf16"), ("fused", "fp8"), ("vllm-fa3", "bf16")}
    assert rows(run)["fused", "bf16"]["bytes a token"].value == 27 * 576 * 2
    assert rows(run)["fused", "fp8"]["bytes a token"].value == 27 * 576
    assert flags(wide) == ["--attention-backend", "CUSTOM"]
    assert Comparison(run).rest_us == matmul_us([singles], run.suite.deployment.weights, GPU.matmul_tflops)
    assert "share of the steps without chunks" in text(run)


def test_a_model_with_chosen_keys_is_advised_on_its_own_caches(advised, monkeypatch):
    monkeypatch.setitem(KERNELS, "fused-fp8", (1.14, 900, 8, 1, 0.03))
    run = advised(DEEPSEEK | {"model_type": "deepseek_v32", "index_topk": 512}, tp=2)
    assert {(case.op, case.topk, case.heads) for case in run.suite.cases} == {("sparse", 512, 8)}
    sizes = {name: row["bytes a token"].value / 27 for name, row in rows(run).items()}
    assert sizes == {("fused", "bf16"): 1152, ("vllm-fa3", "bf16"): 1152, ("fused-fp8", "fp8_ds_mla"): 656}
    assert flags(advice_sections(run)[-1])[2:] == ["--attention-backend", "CUSTOM", "--kv-cache-dtype", "fp8_ds_mla"]
    assert "indexer" in text(run) and "expands" not in text(run)
    weights = step_weights(run.suite.deployment.strata)
    assert [case.weight for case in run.suite.cases] == pytest.approx([27 * weights[n] for n in range(12)], rel=1e-5)


def test_quantised_weights_leave_the_share_and_the_room_unknown(advised):
    run = advised(DEEPSEEK | {"quantization_config": {"quant_method": "fp8"}})
    row = rows(run)["fused", "bf16"]
    assert [row[title].text for title in ("of step", "whole step", "tokens that fit")] == [""] * 3
    assert row["tokens a GiB"].value == 2**30 // (27 * 576 * 2)
    assert "share of a step is not known, since its weights are quantised" in text(run)


@pytest.mark.parametrize(("gib", "words"), [(16, "raise --tp"), (24, "more than fit in 16 bits")])
def test_a_gpu_that_is_too_small_is_named(advised, gib, words):
    assert words in text(advised(environment=GPU.model_copy(update={"memory_mib": gib * 1024})))
    assert words not in text(advised(max_requests=8))


@pytest.mark.parametrize(("tokens", "us"), [(1, 2 / 3 / 8), (64, 2 / 3), (2**14, 2 * 2**14 / 8 / 600)])
def test_only_the_chosen_experts_are_read_or_multiplied_with(tokens, us):
    """One token reads an eighth of them, 64 read all, and with many each has an eighth of the tokens."""
    sample = [StratumSample(has_chunks=False, steps=1, draws=(), tokens=((tokens, 1),), requests=())]
    assert matmul_us(sample, Weights(0, 1e6, 1 / 8, 0, 0), GPU.matmul_tflops) == pytest.approx(us, rel=1e-3)
