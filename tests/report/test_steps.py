"""What reports say about steps."""

from fabench.report.figures import CaseNames
from fabench.report.run_sections import summary_section
from tests.verdict.runs import make_run, timed

STEP = {"op": "step", "page_size": 16}
CASES = [
    STEP | {"requests": [(1, 10, 64)], "batch": 64, "q_len": 1, "kv_len": 10, "weight": 30},
    STEP | {"requests": [(512, 900, 1), (1, 10, 2)], "batch": 3, "q_len": 512, "kv_len": 900, "weight": 2},
]


def time_weighted(fused):
    table = summary_section(make_run({"fused": fused}, cases=CASES)).table
    return {column.title: cell.text for column, cell in zip(table.columns, table.rows[0], strict=True)}.get(
        "time-weighted", ""
    )


def test_the_summary_weights_a_traces_steps_by_their_time_unless_one_is_missing():
    assert time_weighted(lambda case: timed(50 if case.kv_len == 10 else 250)) == "1.60x"
    assert time_weighted(lambda case: timed(50) if case.kv_len == 10 else {"status": "oom"}) == ""


def test_a_step_is_named_for_its_requests():
    run = make_run({}, cases=CASES)
    assert list(map(CaseNames(run.cases).name, run.cases)) == ["64x1:10", "512:900+2x1:10"]
    assert run.records[1].row()["requests"] == "512:900+2x1:10"
