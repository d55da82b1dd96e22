import math
import random

import pytest

from fabench.results import Run
from fabench.suite import Selection
from fabench.verdict import compare
from tests.verdict.runs import CPU, H100, make_run, timed

H200 = H100.model_copy(update={"gpu": "H200"})
ONE = {"cases": [{"kv_len": 4096}]}


def run(fused, **options):
    return make_run({"fused": fused, **options.pop("others", {})}, **ONE | options)


def found(comparison, outcome="regressed"):
    return {(change.record.kernel, change.metric) for change in comparison.having(outcome)}


BOTH = {("fused", "speedup"), ("fused", "latency_us")}


@pytest.mark.parametrize(
    ("latency", "spread", "outcome"),
    [(52.5, 0.01, "regressed"), (52.5, 0.04, "unsure"), (51, 0.001, "unchanged"), (47, 0.01, "improved")],
)
def test_a_regression_needs_its_whole_interval_beyond_the_tolerance(latency, spread, outcome):
    comparison = compare(run(timed(50, spread)), run(timed(latency, spread)))
    assert found(comparison, outcome) >= BOTH
    assert comparison.exit_code == (outcome == "regressed")


def test_tolerances_are_the_callers():
    old, new = run(timed(50)), run(timed(52.5, rel_error=4.6e-4))
    assert found(compare(old, new, speed_tolerance=0.1)) == {("fused", "rel_error")}
    assert found(compare(old, new, error_tolerance=0.2)) == BOTH


def test_too_few_rounds_cannot_show_a_regression():
    assert found(compare(run({"samples_us": [50]}), run({"samples_us": [90]})), "unsure") == BOTH


def test_in_runs_of_several_cards_a_latency_is_judged_only_on_the_card_that_measured_it_before():
    def run(scale, cards):
        kernels = {"fa3": 100, "fused": 50}
        fields = {name: lambda case, us=us: timed(us * scale, card=cards[case.kv_len]) for name, us in kernels.items()}
        return make_run(
            fields, environment=H100.model_copy(update={"card": None}), cases=[{"kv_len": 1}, {"kv_len": 2}]
        )

    comparison = compare(run(1, {1: "a", 2: "b"}), run(1.1, {1: "a", 2: "a"}))
    assert [(each.metric, each.record.case.kv_len) for each in comparison.having("regressed")] == [("latency_us", 1)]
    assert "Several cards measured" in comparison.notices[0]


def test_a_slowdown_shared_with_the_baseline_shows_only_on_the_same_card():
    slower = {"others": {"fa3": timed(120, 0)}}
    same = compare(run(timed(50)), run(timed(60), **slower))
    assert found(same) == {("fused", "latency_us")}
    for card in ("b", None):
        second = compare(run(timed(50)), run(timed(60), environment=H100.model_copy(update={"card": card}), **slower))
        assert second.passed
        assert "do not name the same card" in second.notices[0]
    other = compare(run(timed(50)), run(timed(60), environment=H200, **slower))
    assert other.passed
    assert "GPUs differ (H100, now H200)" in other.notices[0]
    assert found(compare(run(timed(50)), run(timed(70), environment=H200, **slower))) == {("fused", "speedup")}


@pytest.mark.parametrize(("latency", "outcome"), [(52.5, "unsure"), (55, "regressed")])
def test_on_another_card_a_speedup_may_move_a_little_more(latency, outcome):
    other = run(timed(latency), environment=H100.model_copy(update={"card": "b"}))
    assert found(compare(run(timed(50)), other), outcome) == {("fused", "speedup")}


def test_times_of_a_cpu_are_never_set_against_a_gpus():
    assert compare(run(timed(50)), run(timed(5000), environment=CPU)).passed
    on_cpus = compare(run(timed(50), environment=CPU), run(timed(70), environment=CPU))
    assert found(on_cpus) == {("fused", "speedup")}
    assert "No speed result" in on_cpus.notices[0]


def test_a_changed_baseline_is_compared_like_with_like():
    cudnn = {"others": {"cudnn": timed(60, 0)}}
    comparison = compare(run(timed(50), **cudnn), run(timed(50), baseline="cudnn", **cudnn))
    assert comparison.passed
    assert comparison.notices == ["Baselines differ: w was fa3, now cudnn."]


def test_versions_and_settings_that_differ_are_named():
    old, new = (
        run(timed(50), environment=H100.model_copy(update={"versions": {"fa3": version}}), settings={"rounds": rounds})
        for version, rounds in (("3.0", 9), ("3.1", 7))
    )
    assert compare(old, new).notices == [
        "Versions differ: fa3 was 3.0, now 3.1.",
        "Settings differ: rounds was 9, now 7.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "passed"), [(4e-4, math.nan, False), (4e-4, None, False), (0, 1e-9, True), (0, 1e-3, False)]
)
def test_errors_at_the_edges(old, new, passed):
    assert compare(run(timed(50, rel_error=old)), run(timed(50, rel_error=new))).passed == passed


@pytest.mark.parametrize(
    ("status", "environment", "regressed"),
    [
        ("wrong", H200, True),
        ("timeout", H100, True),
        ("oom", H100, True),
        ("oom", H200, False),
        ("unavailable", H100, True),
        ("unavailable", H200, True),
    ],
)
def test_a_record_that_no_longer_runs(status, environment, regressed):
    comparison = compare(run(timed(50)), run({"status": status}, environment=environment))
    assert found(comparison) == ({("fused", "status")} if regressed else set())
    assert len(comparison.missing) == (not regressed)


def test_a_peer_never_regresses_in_speed_and_may_be_absent_from_another_gpu():
    old = run(timed(50), others={"cudnn": timed(60)})
    assert compare(old, run(timed(50), others={"cudnn": timed(90)})).passed
    lost = {"others": {"cudnn": {"status": "unavailable"}}}
    assert found(compare(old, run(timed(50), **lost))) == {("cudnn", "status")}
    assert compare(old, run(timed(50), environment=H200, **lost)).passed
    assert compare(old, run(timed(50), environment=H200, **lost), strict=True).exit_code == 1


def repaced(run, **info):
    suite = run.suite.model_copy(update={"pacing": "alternating"})
    return Run(run.info.model_copy(update={"suite": suite, **info}), run.records)


def test_times_of_two_pacings_are_never_compared():
    comparison = compare(run(timed(50)), repaced(run(timed(70))))
    assert (comparison.exit_code, found(comparison)) == (2, set())
    assert "pacing is sustained and the new one's alternating" in comparison.headline
    assert compare(run(timed(50)), repaced(run({"status": "wrong"}))).exit_code == 1


def test_paired_runs_show_one_percent_through_a_swing_of_ten():
    old, new = (repaced(run(timed(latency, 0.1)), paired="x") for latency in (50, 50.5))
    [change] = compare(old, new, speed_tolerance=0.005).having("regressed")
    assert change.cost == pytest.approx((1.01,) * 3)
    assert compare(old, repaced(new, paired="y"), speed_tolerance=0.005).passed


def test_paired_runs_raise_no_alarm_on_a_sliver_of_a_short_call_or_on_noise():
    def outcome(old, new):
        runs = (repaced(run(fields), paired="x") for fields in (old, new))
        [change] = [each for each in compare(*runs, speed_tolerance=0.005).changes if each.metric == "latency_us"]
        return change.outcome

    assert [outcome(timed(10), timed(latency)) for latency in (10.1, 10.3)] == ["unchanged", "regressed"]
    assert [outcome(timed(100, 0), timed(latency, 0.02)) for latency in (103, 105)] == ["unsure", "regressed"]


def test_a_mended_record_is_an_improvement():
    assert found(compare(run({"status": "wrong"}), run(timed(50))), "improved") == {("fused", "status")}


def test_new_and_missing_cases_are_counted():
    old, new = (run(timed(50), cases=[{"kv_len": 4096}, {"kv_len": length}]) for length in (1024, 2048))
    comparison = compare(old, new)
    assert {record.case_id for record in comparison.added} == {"w/seq_len=2K"}
    assert {record.case_id for record in comparison.missing} == {"w/seq_len=1K"}
    assert comparison.headline == "NO REGRESSION in 2 records; a slowdown of over 3% is ruled out; 2 new; 2 missing"
    assert compare(old, new, strict=True).headline.startswith("FAILED: --strict allows no missing record")


def test_cases_that_the_user_left_out_are_not_missing():
    kernels = {"fused": timed(50)}
    assert compare(make_run(kernels), make_run(kernels, selection=Selection(only="=4K"))).missing == []


def test_runs_with_nothing_in_common_do_not_pass():
    comparison = compare(run(timed(50)), run(timed(50), name="other"))
    assert comparison.exit_code == 2
    assert "NOTHING TO COMPARE" in comparison.headline


def test_noise_alone_is_no_regression_and_five_percent_is_always_caught():
    noise = random.Random(0)

    def noisy(latency):
        return lambda _: {"samples_us": [latency * noise.gauss(1, 0.01) for _ in range(30)]}

    cases = [{"kv_len": length} for length in range(1, 101)]
    old, same, slower = (make_run({"fa3": noisy(100), "fused": noisy(t)}, cases=cases) for t in (50, 50, 52.5))
    assert compare(old, same).passed
    assert len({change.record.case_id for change in compare(old, slower).having("regressed")}) == 100
