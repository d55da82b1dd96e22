"""Flags, exit codes, and what a command may import."""

import pytest

from fabench.cli import commands
from fabench.suite import load_suite


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("sweep smok", "did you mean 'smoke'"),
        ("sweep .", "a folder, not a suite file"),
        ("sweep smoke --resume", "--resume needs --out"),
        ("sweep smoke --resume --force --out x", "give one of them"),
        ("sweep smoke --shard 0/2", "K from 1 to N"),
        ("sweep smoke --shard 3/2", "K from 1 to N"),
        ("sweep smoke --shard 99/99", "--shard 99/99 is empty"),
        ("sweep smoke --only 1G", "is in no case id"),
        ("sweep smoke --baseline fa5", "unknown kernel 'fa5'"),
        ("sweep smoke --device tpu", "cpu, cuda or cuda:N"),
        ("sweep smoke --device cuda:0,cpu", "cannot share a run"),
        ("sweep smoke --device cuda,cuda:0", "two workers on one GPU"),
        ("sweep smoke --against gone", "gone is not a run"),
        ("sweep smoke --speed-tolerance 0.1", "need --against"),
        ("compare a b --speed-tolerance 3", "0.03 or 3%"),
        ("compare a b --error-tolerance nan", "0.03 or 3%"),
        ("gate .", "it has no run.json"),
        ("report gone", "no such folder"),
        ("merge a b --out c", "a is not a run"),
        ("ncu gone.csv", "gone.csv"),
    ],
)
def test_what_cannot_run_exits_2_and_writes_nothing(fabench, tmp_path, args, message):
    result = fabench(*args.split())
    assert result.exit_code == 2
    assert message in result.output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("error", "code", "message"), [(KeyError("x"), 3, "a bug in fabench"), (KeyboardInterrupt(), 130, "interrupted")]
)
def test_bugs_and_interrupts_have_their_own_codes(fabench, monkeypatch, error, code, message):
    def fail(*args):
        raise error

    monkeypatch.setattr(commands, "gate", fail)
    result = fabench("gate", "run")
    assert result.exit_code == code
    assert message in result.output


def test_dry_run_prints_a_line_per_case_and_nothing_else(fabench_process):
    result = fabench_process("sweep", "ci", "--dry-run", "--only", "prefill/", "--shard", "1/2", "--baseline", "cudnn")
    assert result.returncode == 0
    cases = load_suite("ci").workload("prefill").cases[::2]
    assert result.stdout.splitlines() == [f"{case.case_id}  cudnn (baseline), fused, fused-fp8" for case in cases]


def test_names_outside_the_locale_do_not_stop_a_command(fabench_process, tmp_path):
    (tmp_path / "s.yaml").write_text("workloads: [{name: größe, seq_len: 8, kernels: fused}]", encoding="utf-8")
    result = fabench_process("sweep", "s.yaml", "--dry-run", PYTHONIOENCODING="ascii")
    assert result.stdout.startswith("gr??e/seq_len=8")


@pytest.mark.parametrize(
    ("args", "unwanted"),
    [
        ("--help", {"pydantic", "rich", "yaml", "numpy"}),
        ("sweep ci --dry-run", {"matplotlib"}),
        ("gate run", {"matplotlib"}),
        ("compare run run", {"matplotlib"}),
        ("ncu ncu.csv --json", {"matplotlib"}),
        ("report run", set()),
    ],
)
def test_commands_import_only_what_they_need(fabench_process, store, tmp_path, args, unwanted):
    store("run")
    (tmp_path / "ncu.csv").write_text('"ID","Kernel Name","gpu__time_duration.sum"\n"","","ns"\n"0","attend","1000"\n')
    result = fabench_process(*args.split(), python=("-X", "importtime"))
    assert result.returncode == 0
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported & {"torch", "triton", "fused_mqa", *unwanted} == set()
