"""gate, compare, report and merge."""

import pytest

REPORTS = {"results.csv", "report.md", "report.html", "junit.xml", "plots"}


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(("run", "code"), [({}, 0), ({"fused_us": 150}, 1), ({"status": "wrong"}, 1)])
def test_gate(fabench, store, run, code):
    folder = store("run", **run)
    assert fabench("gate", folder).exit_code == code
    assert names(folder) == {"run.json", "results.jsonl"}


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        ("min: 1.5", "min: 1.9", 0, "1.9"),
        ("min: 1.5", "min: 2.5", 1, "2.5"),
        ("fused", "cudnn", 1, "cudnn"),
        ("16K]", "16K, 64K]", 0, "the run lacks 1 of the cases"),
        ("baseline: fa3", "baseline: cudnn", 0, "over the run's fa3, not cudnn"),
        ("name: prefill", "name: prefil", 2, "did you mean 'prefill'"),
    ],
)
def test_gate_with_the_gates_of_another_file(fabench, store, suite_text, tmp_path, old, new, code, message):
    (tmp_path / "other.yaml").write_text(suite_text.replace(old, new))
    result = fabench("gate", store("run"), "--suite", "other.yaml")
    assert result.exit_code == code
    assert message in result.output


def test_a_foreign_gate_must_match_a_case_of_the_run(fabench, store, suite_text, tmp_path):
    (tmp_path / "other.yaml").write_text(
        suite_text.replace("16K", "8K").replace("over: geomean", "where: {seq_len: 8K}")
    )
    result = fabench("gate", store("run"), "--suite", "other.yaml")
    assert result.exit_code == 2
    assert "matches no case" in result.output


def test_compare(fabench, store, tmp_path):
    old, new = store("old"), store("new", fused_us=105)
    assert fabench("compare", new, old).exit_code == 0
    assert fabench("compare", old, new, "--speed-tolerance", "10%").exit_code == 0
    assert fabench("compare", old, new, "--out", "diff").exit_code == 1
    assert "REGRESSED" in (tmp_path / "diff/comparison.md").read_text()


def test_report_writes_into_the_last_run_whatever_its_gates_say(fabench, store):
    old, new = store("old"), store("new", fused_us=150)
    assert fabench("report", old, new).exit_code == 0
    assert names(new) - names(old) == REPORTS
    assert any("trend" in name for name in names(new / "plots"))


def test_only_merged_shards_can_fail_an_average(fabench, store, tmp_path):
    shards = [store(f"shard{k}", fused_us=150, shards=(k,), shard_count=2) for k in (1, 2)]
    assert fabench("gate", shards[0]).exit_code == 0
    half = fabench("merge", shards[0], "--out", "whole")
    assert half.exit_code == 2
    assert fabench("merge", *shards, "--out", "whole").exit_code == 2
    assert fabench("merge", *shards, "--out", "whole", "--force").exit_code == 1
    assert names(tmp_path / "whole") >= REPORTS
