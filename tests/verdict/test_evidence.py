"""No pass without evidence, in one run and between two."""

import pytest

from fabench.report.folder import write_reports
from fabench.results import Run
from fabench.suite import KernelSpec, Selection
from fabench.verdict import compare, judge
from tests.verdict.runs import CPU, H100, make_run, timed

IDLE = ["unavailable", "unsupported", "oom"]
OTHER_CARD = H100.model_copy(update={"card": "b"})


def changed(run, records=None, **info):
    return Run(run.info.model_copy(update=info), run.records if records is None else records)


def with_users(run, **specs):
    kernels = {name: KernelSpec(name=name, call="k.py:f", **keys) for name, keys in specs.items()}
    return changed(run, suite=run.suite.model_copy(update={"kernels": kernels}))


def paired(old, new, **options):
    return compare(*(changed(make_run(each, **options), paired="x") for each in (old, new)), speed_tolerance=0.005)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("status", IDLE)
@pytest.mark.parametrize("gates", [[], [{"metric": "speedup", "min": 1}]])
def test_a_kernel_that_ran_on_no_case_is_no_pass(status, strict, gates):
    ours = make_run({"fused": {"status": status, "reason": "why"}}, gates)
    users = with_users(make_run({"fused": timed(50), "mine": {"status": status, "reason": "why"}}, gates), mine={})
    for kernel, run in (("fused", ours), ("mine", users)):
        verdict = judge(run, strict)
        assert verdict.exit_code == 2
        assert verdict.headline.startswith(f"INCOMPLETE: {kernel} ran on no case ({status}: why)")


def test_every_report_says_so(tmp_path):
    run = make_run({"fused": {"status": "unavailable"}})
    write_reports(run, judge(run), tmp_path)
    markdown, page, junit = ((tmp_path / name).read_text() for name in ("report.md", "report.html", "junit.xml"))
    assert all("fused ran on no case" in text and "PASSED" not in text for text in (markdown, page, junit))
    assert 'failures="1"' in junit


def test_a_failure_that_was_measured_says_more_than_a_kernel_that_never_ran():
    kernels = {"fused": timed(200), "portable": {"status": "unavailable"}}
    verdict = judge(make_run(kernels, [{"metric": "speedup", "min": 1}]))
    assert (verdict.exit_code, "portable ran on no case" in verdict.headline) == (1, True)


def test_a_run_in_which_nothing_ran_is_no_pass():
    assert judge(make_run({"fa3": {"status": "unsupported"}})).exit_code == 2


def test_a_mask_that_no_kernel_ran_with_is_no_pass():
    def fields(case):
        return {"status": "unsupported", "reason": "it raised"} if case.mask else timed(50)

    cases = [{"kv_len": 8}, {"kv_len": 8, "mask": "masks.py:tree"}]
    verdict = judge(make_run({"fa3": fields, "fused": fields}, cases=cases))
    assert verdict.headline.startswith("INCOMPLETE: masks.py:tree ran on no case (unsupported: it raised)")


def test_one_case_or_one_variant_is_enough_and_the_rest_is_counted():
    kernels = {
        "a": lambda case: timed(50) if case.kv_len == 4096 else {"status": "oom"},
        "b": {"status": "unsupported"},
    }
    run = make_run(kernels, selection=Selection(only="4K"))
    assert judge(with_users(run, a={"variant_of": "mine"}, b={"variant_of": "mine"})).headline == (
        "PASSED: no gates; 3 records timed and checked; "
        "not covered: 2 records unsupported, 1 record oom, 1 of 3 cases left out by --only"
    )


@pytest.mark.parametrize(("status", "code"), [("unsupported", 0), ("unavailable", 2)])
def test_a_shard_leaves_to_the_merge_only_what_depends_on_its_cases(status, code):
    run = make_run({"fused": {"status": status}}, selection=Selection(shards=(2,), shard_count=3))
    assert judge(run).exit_code == code
    assert judge(run).headline.endswith("this is shard 2/3, and `fabench merge` judges the whole")


@pytest.mark.parametrize("profile", [None, {"kernel": ["fa3"]}])
def test_a_gate_that_the_suite_never_profiles_is_no_pass_unless_a_flag_skips_it(profile):
    kernels, gates = {"fa3": {"status": "oom"}, "fused": timed(50)}, [{"metric": "sram_pct", "min": 80}]
    assert "needs a `profile`" in judge(make_run(kernels, gates, profile=profile)).headline
    assert judge(make_run(kernels, gates, profile=profile, selection=Selection(profile=False))).passed


def test_an_unfinished_run_is_no_pass_alone_or_on_either_side():
    whole = make_run({"fused": timed(50)})
    part = changed(whole, whole.records[:4])
    assert judge(part).headline.startswith("INCOMPLETE: 1 of 3 cases did not run")
    assert [each.exit_code for each in (judge(part), compare(whole, part), compare(part, whole))] == [2, 2, 2]


@pytest.mark.parametrize("status", IDLE)
def test_a_kernel_that_runs_on_neither_side_is_no_pass(status):
    run = make_run({"fused": timed(50), "portable": {"status": status}})
    assert compare(run, run).headline == f"INCOMPLETE: in the new run, portable ran on no case ({status})"


@pytest.mark.parametrize(
    ("status", "code"), [("unavailable", 2), ("crashed", 2), ("timeout", 2), ("wrong", 0), ("unsupported", 0)]
)
def test_an_old_side_that_was_not_measured_is_no_pass_and_a_mended_or_wider_kernel_is(status, code):
    old, new = ({"fused": timed(50), "portable": fields} for fields in ({"status": status}, timed(500)))
    assert compare(make_run(old), make_run(new)).exit_code == paired(old, new).exit_code == code


def test_peers_alone_do_not_pass_for_a_kernel_that_the_new_run_lacks():
    assert compare(make_run({"fused": timed(50)}), make_run({})).headline == "INCOMPLETE: the new run lacks fused"


def test_a_kernel_that_is_its_own_baseline_has_no_time_to_compare_on_another_card():
    old = make_run({"fused": timed(50)}, baseline="fused")
    comparison = compare(old, make_run({"fused": timed(150)}, baseline="fused", environment=OTHER_CARD))
    assert (comparison.exit_code, "no time of fused compares" in comparison.headline) == (2, True)


@pytest.mark.parametrize(
    ("environment", "latency", "spread", "code"),
    [(H100, 100, 0.05, 0), (H100, 100, 0.07, 4), (H100, 300, 0.07, 1), (CPU, 100, 0.2, 0), (CPU, 300, 0.6, 4)],
)
def test_paired_times_must_rule_out_a_tenth_or_on_a_cpu_a_half(environment, latency, spread, code):
    comparison = paired({"fused": timed(100, 0)}, {"fused": timed(latency, spread)}, environment=environment)
    assert comparison.exit_code == code


@pytest.mark.parametrize(
    ("environment", "latency", "spread", "code"),
    [(H100, 100, 0.15, 0), (H100, 115, 0.15, 4), (H100, 100, 0.6, 4), (CPU, 100, 0.6, 0), (CPU, 300, 0.7, 4)],
)
def test_stored_times_cannot_tell_where_they_look_slower_or_say_nothing(environment, latency, spread, code):
    old, new = (make_run({"fused": each}, environment=environment) for each in (timed(100, 0), timed(latency, spread)))
    assert compare(old, new).exit_code == code


def test_the_last_line_gives_the_slowdown_that_every_interval_rules_out():
    new = {"fused": lambda case: timed(100, 0.02 if case.kv_len == 4096 else 0)}
    assert paired({"fused": timed(100, 0)}, new).headline.endswith("a slowdown of over 3.4% is ruled out")


def test_the_times_of_a_paired_row_agree_with_its_change():
    old, new = [100] * 4 + [300] * 5, [98] * 4 + [294] * 3 + [100] * 2
    changes = paired({"fused": {"samples_us": old}}, {"fused": {"samples_us": new}}).changes
    change = next(each for each in changes if each.is_of_time)
    assert change.new / change.old == pytest.approx(change.cost.value) == pytest.approx(0.98)
