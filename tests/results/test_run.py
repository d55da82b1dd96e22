"""What a run says about its records, in memory and as a table."""

import csv
import math

import pytest

from fabench.results import COLUMNS, Profile, Record, Run, RunWriter, read_run, to_frame, with_statistics, write_csv
from fabench.suite import METRICS


def test_every_figure_is_a_column_and_every_metric_a_figure():
    samples = {"samples_us", "first_token_samples_ms", "token_samples_ms"}
    assert set(Record.model_fields) - set(COLUMNS) == {"case", "settings", *samples}
    assert set(METRICS) <= set(COLUMNS)


def test_statistics_come_from_the_samples(info, measure):
    _, fused = with_statistics(measure(info.suite.cases[0], samples_us=[4, 5, 10, 10, 16, 20], speedup=99))
    assert (fused.latency_us, fused.speedup, fused.speedup_low, fused.speedup_high) == (10, 2, 1, 5)


@pytest.mark.parametrize("wrong", [0, 1])
def test_no_speedup_unless_both_kernels_are_right(info, measure, wrong):
    records = measure(info.suite.cases[0])
    records[wrong] = records[wrong].model_copy(update={"status": "wrong"})
    assert with_statistics(records)[1].speedup is None


def test_profiles_join_their_records_or_say_why_not(info, measure):
    first, second, third = info.suite.cases
    records = [record for case in info.suite.cases for record in with_statistics(measure(case, effective_gbps=100))]
    run = Run(info, records, [Profile(case_id=first.case_id, kernel="fused", dram_bytes=5e6, sram_pct=90)])
    profiled, pending, filtered = (run.record(case.case_id, "fused") for case in (first, second, third))
    assert (profiled.hbm_gbps, profiled.hbm_pct, profiled.effective_pct, profiled.sram_pct) == (500, 25, 5, 90)
    assert [record.profile_status for record in (profiled, pending, filtered)] == ["ok", "failed", "skipped"]
    assert pending.hbm_gbps is None
    assert run.pending_profiles() == [pending]
    assert not run.finished


def test_what_the_user_left_out_is_not_pending(make_info, measure):
    info = make_info(only="1K", profile=False)
    run = Run(info, measure(info.suite.cases[0]))
    assert run.finished
    assert [run.left_out(case) for case in info.suite.cases] == [False, True, True]
    assert {record.profile_status for record in run.records} == {"skipped"}


def test_the_data_frame_has_numbers_even_where_nothing_was_measured(info, measure):
    frame = to_frame(Run(info, with_statistics(measure(info.suite.cases[0]))))
    assert frame.pivot(index="case_id", columns="kernel", values="speedup").loc["w/seq_len=1K", "fused"] == 2
    assert math.isnan(frame["hbm_gbps"][0])


def test_a_figure_that_is_not_finite_is_stored_as_such(tmp_path, info, measure):
    with RunWriter(tmp_path, info) as writer:
        writer.add_case(measure(info.suite.cases[0], status="wrong", rel_error=math.nan, max_error=math.inf))
    record = read_run(tmp_path).records[1]
    assert math.isnan(record.rel_error)
    assert (record.max_error, record.rmse) == (math.inf, None)


@pytest.mark.parametrize(
    ("reason", "cell"),
    [*((text, "'" + text) for text in ("=1+1", "+1", "-1", "@A1", " =1", "\tx")), ('a,"b"\n|ü', 'a,"b"\n|ü')],
)
def test_csv_keeps_text_as_text_and_missing_figures_empty(tmp_path, info, measure, reason, cell):
    write_csv(Run(info, with_statistics(measure(info.suite.cases[0], reason=reason))), tmp_path)
    with (tmp_path / "results.csv").open(newline="", encoding="utf-8") as file:
        row = list(csv.DictReader(file))[1]
    assert tuple(row) == COLUMNS
    assert (row["reason"], row["speedup"], row["hbm_gbps"], row["causal"]) == (cell, "2", "", "false")
