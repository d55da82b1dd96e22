import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from fabench.ncu import read_report
from fabench.report import terminal
from fabench.results import Run, read_run
from fabench.verdict import compare, judge
from tests.verdict.runs import make_run, timed


def printed(function, *arguments, width=80):
    console = Console(file=io.StringIO(), width=width)
    function(*arguments, console)
    return console.file.getvalue()


@pytest.mark.parametrize("width", [80, 120])
def test_no_figure_is_cut_at_any_usual_width(width):
    figures = {"tflops": 1189, "hbm_pct": 12.3, "sram_pct": 97.5, "tensor_pct": 81, "rel_error": 0.054}
    cases = [{"kv_len": 4096}, {"kv_len": 131072, "batch": 32, "kv_heads": 8, "window": 1024, "ragged": True}]
    kernels = {"portable-fp8": timed(55.5, precision="fp8", **figures), "cudnn": {"status": "unsupported"}}
    run = make_run(kernels, cases=cases)
    lines = printed(terminal.print_run, run, judge(run), width=width).splitlines()
    row = next(line for line in lines if "portable-fp8" in line).split()
    assert {"55.5", "1.80x†", "1,189", "5.4e-2", "12.3", "97.5"} <= set(row)
    assert ("81.0" in row) == (width == 120)
    assert not any("…" in line for line in lines)
    assert lines[-1] == "PASSED: no gates; 4 records timed and checked; not covered: 2 records unsupported"


@pytest.mark.parametrize("function", [terminal.print_run, terminal.print_verdict])
def test_in_80_columns_no_line_but_the_verdict_is_longer_and_no_word_is_broken(function, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    run = read_run(Path(__file__).parents[2] / "reports/h100")
    harder = [
        workload.model_copy(update={"gates": [gate.model_copy(update={"min": 1e9}) for gate in workload.gates]})
        for workload in run.suite.workloads
    ]
    suite = run.suite.model_copy(update={"workloads": harder})
    run = Run(run.info.model_copy(update={"suite": suite}), run.records, run.profiles.values())
    arguments = (run, judge(run)) if function is terminal.print_run else (judge(run),)
    narrow, wide = (printed(function, *arguments, width=width) for width in (80, 1000))
    assert max(map(len, narrow.splitlines()[:-1])) <= 80
    assert "kv_len=8K," in narrow
    assert set(re.findall(r"[\w=.-]+", narrow)) <= set(re.findall(r"[\w=.-]+", wide))


def test_a_sweep_ends_on_the_summary_and_what_failed_and_only_counts_clear_passes():
    run = make_run({"fused": timed(80)}, [{"metric": "speedup", "min": bound} for bound in (1.1, 1.25, 2)])
    text = printed(terminal.print_run, run, judge(run))
    assert text.index("speedup >= 1.25") < text.index("Summary") < text.index("FAILED w: fused speedup >= 2")
    assert ">= 1.1" not in text and ">= 1.1" in printed(terminal.print_verdict, judge(run))


def test_the_time_from_python_stands_beside_the_latency_where_python_is_the_limit():
    run = make_run({"fused": lambda case: timed(50, eager_us=77 if case.kv_len == 4096 else 52)})
    rows = [line.split() for line in printed(terminal.print_run, run, judge(run)).splitlines() if "50.0 us" in line]
    assert [row[3] for row in rows] == ["77.0", "2.00x", "2.00x"]


def test_a_table_too_wide_drops_its_last_figures_and_says_so():
    figures = {"tflops": 1189, "hbm_pct": 12.3, "sram_pct": 97.5, "eager_us": 999}
    run = make_run({"a-kernel-with-a-very-long-name": timed(55.5, **figures)})
    text = printed(terminal.print_run, run, judge(run))
    assert "a-kernel-with-a-very-long-name 55.5 us" in text
    assert "A wider terminal also shows: SRAM%." in text and "…" not in text


def test_markup_and_control_characters_stay_text():
    run = make_run({"[red]x[/b]": {"status": "crashed", "reason": "\x1b[2J:smile:"}}, name="[/]")
    text = printed(terminal.print_run, run, judge(run))
    assert "[red]x[/b] on [/]/seq_len=4K and 2 other cases: crashed: \ufffd[2J:smile:" in text


def test_a_comparison_ends_with_its_verdict():
    text = printed(terminal.print_comparison, compare(make_run({"fused": timed(50)}), make_run({"fused": timed(60)})))
    assert "+20.0% time" in text
    assert text.splitlines()[-1].startswith("REGRESSED")


def test_a_run_that_fails_keeps_the_last_line_from_a_comparison_that_passes():
    run = make_run({"fused": timed(50)}, [{"metric": "speedup", "min": 9}])
    text = printed(lambda console: terminal.print_comparison(compare(run, run), console, judge(run)))
    assert [line.split()[0] for line in text.splitlines()[-2:]] == ["NO", "FAILED:"]


def test_launches():
    report = read_report(Path(__file__).parents[1] / "ncu/samples/raw_base.csv")
    row = next(line for line in printed(terminal.print_launches, report).splitlines() if line.startswith("1 "))
    assert row.split()[-6:] == ["200", "us", "43.1", "71.9", "0.0", "79.7"]
