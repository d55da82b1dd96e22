"""Ways in which a run could pass without having measured what it claims."""

from pathlib import Path

import pytest

from fabench.results import read_run
from fabench.runner.sources import code_sources, input_sources
from fabench.suite import parse_suite

KERNEL = "from fused_mqa.reference import attention as attend\ndef later():\n    import helper\n"
SUITE = "workloads: [{name: w, seq_len: [8, 16], heads: 2, head_dim: 16, kernels: sdpa}]"
SWEEP = ("sweep", "suites/s.yaml", "--device", "cpu", "--kernel")


@pytest.fixture
def files(fabench):
    Path("suites").mkdir()
    for name, text in {"k.py": KERNEL, "helper.py": "TILE = 1", "suites/s.yaml": SUITE}.items():
        Path(name).write_text(text)


def test_a_misspelt_function_is_an_error_that_names_it(fabench, files):
    result = fabench(*SWEEP, "mine=k.py:atend", "--out", "run")
    assert result.exit_code == 2
    assert "unknown function 'atend'; did you mean 'attend'" in result.output
    assert not Path("run").exists()


@pytest.mark.long
def test_an_edited_kernel_is_neither_resumed_nor_merged(fabench, files):
    sweep = (*SWEEP, "mine=k.py:attend", "--shard")
    assert fabench(*sweep, "1/2", "--out", "first").exit_code == 0
    assert [record.status for record in read_run("first").records] == ["ok", "ok"]
    Path("helper.py").write_text("TILE = 2")
    assert fabench(*sweep, "2/2", "--out", "second").exit_code == 0
    for command in ((*sweep, "1/2", "--out", "first", "--resume"), ("merge", "first", "second", "--out", "whole")):
        result = fabench(*command)
        assert (result.exit_code, "helper.py has changed" in result.output) == (2, True)


def test_the_sources_are_the_files_that_a_kernel_imports_builds_or_reads(tmp_path):
    texts = {
        "k.py": "import torch, pkg.inner\nload('csrc/attend.cu')",
        "pkg/__init__.py": "from . import sibling",
        **dict.fromkeys(["pkg/inner.py", "pkg/sibling.py", "pkg/unused.py", "csrc/attend.cu", "qkv.bin"], ""),
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    text = "kernels: {a: {call: 'k.py:f'}}\nworkloads: [{seq_len: 8, inputs: {file: qkv.bin}, kernels: a}]"
    suite = parse_suite(text, tmp_path / "s.yaml")
    assert {*code_sources(suite), *input_sources(suite)} == {*texts, "fused_mqa"} - {"pkg/unused.py"}


@pytest.mark.parametrize(
    ("stored", "words"),
    [({"only": "=4K"}, "skipped gate"), ({"status": "unavailable"}, "missing record"), ({}, "unfinished run")],
)
def test_strict_fails_what_was_not_judged(fabench, store, suite_text, stored, words):
    results = store("run", **stored) / "results.jsonl"
    Path("no-gates.yaml").write_text(suite_text.partition("    gates:")[0])
    if not stored:
        results.write_text("".join(results.read_text().splitlines(keepends=True)[:2]))
    command = ("gate", "run") if "only" in stored else ("gate", "run", "--suite", "no-gates.yaml")
    assert fabench(*command).exit_code == 0
    result = fabench(*command, "--strict")
    assert (result.exit_code, f"--strict allows no {words}" in result.output) == (1, True)


def test_strict_fails_a_merge_that_lacks_a_shard_and_says_so_in_junit(fabench, store):
    store("first", shards=(1,), shard_count=2)
    assert fabench("merge", "first", "--out", "loose").exit_code == 0
    assert fabench("merge", "first", "--out", "strict", "--strict").exit_code == 1
    assert 'failures="1"' in Path("strict/junit.xml").read_text()


def test_a_sweep_is_not_judged_against_a_run_of_another_pacing(fabench, store):
    result = fabench("sweep", "ci", "--against", store("old"))
    assert (result.exit_code, "pacing is sustained" in result.output) == (2, True)
