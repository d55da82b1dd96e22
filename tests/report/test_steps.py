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


def test_each_cache_format_has_its_own_total():
    cases = [*CASES, *(case | {"kv_dtype": "e4m3"} for case in CASES)]
    table = summary_section(make_run({"fused": lambda case: timed(25 if case.kv_dtype else 50)}, cases=cases)).table
    place = [column.title for column in table.columns].index("time-weighted")
    assert [(row[0].text, row[place].text) for row in table.rows] == [
        ("w kv_dtype=none", "2.00x"),
        ("w kv_dtype=e4m3", "4.00x"),
    ]


def test_each_config_has_its_own_total():
    cases = [case | {"total": f"config={name}", "repeat": n} for n, name in enumerate("ab") for case in CASES]
    table = summary_section(make_run({"fused": lambda case: timed(25 if case.repeat else 50)}, cases=cases)).table
    place = [column.title for column in table.columns].index("time-weighted")
    assert [(row[0].text, row[place].text) for row in table.rows] == [("w config=a", "2.00x"), ("w config=b", "4.00x")]


def test_a_step_is_named_for_its_requests():
    run = make_run({}, cases=CASES)
    assert list(map(CaseNames(run.cases).name, run.cases)) == ["64x1:10", "512:900+2x1:10"]
    assert run.records[1].row()["requests"] == "512:900+2x1:10"
