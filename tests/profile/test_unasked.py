"""What a sweep and `ab` profile by themselves."""

import re
import shlex
import subprocess

import pytest

from fabench.results import read_run
from fabench.runner.protocol import Timeline
from tests.profile import stored_gpu
from tests.profile.stored_gpu import NO_PERMISSION


@pytest.fixture
def sweep(gpu, run_fabench, tmp_path, monkeypatch):
    monkeypatch.setattr("fabench.report.folder.draw_plots", lambda *_: [])

    def run(suite, *flags, code=0):
        result = run_fabench("sweep", suite, "--out", "out", *flags)
        assert result.exit_code == code, result.output
        return (tmp_path / "out" / "report.md").read_text()

    return run


def profiled_kernels(folder):
    return [kernel for _, kernel in read_run(folder).launch_profiles]


def test_a_sweep_gives_the_cause_of_its_losses_and_leaves_its_wins_alone(sweep, suite_of, run_fabench, tmp_path):
    report = sweep(suite_of("none", "rereads", "bank-conflicts", baseline="fa3"))
    assert profiled_kernels(tmp_path / "out") == ["bank-conflicts", "fa3", "rereads"]
    assert "| Bank conflicts. |" in report and "Pad or swizzle" in report and "Unknown" not in report
    assert not (tmp_path / "out" / "profiles").exists()
    assert "Pad or swizzle" in " ".join(run_fabench("report", "out").stdout.split())


def test_a_failed_gate_is_profiled_though_the_kernel_wins(sweep, suite_of, tmp_path):
    gates = [{"kernel": "spills", "metric": "speedup", "min": 3}]
    assert "Register spills" in sweep(suite_of("uncoalesced", "spills", gates=gates), code=1)
    assert profiled_kernels(tmp_path / "out") == ["spills", "uncoalesced"]


@pytest.mark.parametrize(
    ("case_s", "ncu_s", "counted"), [(20, 8, []), (60, 8, ["rereads"]), (100, 8, ["rereads", "fa3"]), (100, 999, [])]
)
def test_profiles_take_at_most_a_fifth_of_the_sweep(gpu, sweep, suite_of, tmp_path, case_s, ncu_s, counted):
    gpu.case_s, gpu.ncu_s = case_s, ncu_s
    report = sweep(suite_of("rereads", baseline="fa3"))
    assert gpu.now - case_s <= gpu.now / 5
    profiles = read_run(tmp_path / "out").launch_profiles.values()
    assert [each.kernel for each in profiles if each.main.counters] == counted
    assert ("no time left" in report) == (len(counted) < 2)


def test_no_profile_leaves_them_out(gpu, sweep, suite_of, tmp_path):
    sweep(suite_of("rereads", baseline="fa3"), "--no-profile")
    assert (profiled_kernels(tmp_path / "out"), gpu.ncu_runs) == ([], [])


def test_a_refusal_of_counters_fails_no_sweep(gpu, sweep, suite_of):
    gpu.refusal = NO_PERMISSION
    report = sweep(suite_of("few-programs", baseline="fa3"))
    assert "Too few programs" in report and "ERR_NVGPUCTRPERM" in report


@pytest.mark.parametrize("trace", [b'{"traceEvents": [', b'{"traceEvents": []}', b"{}"])
def test_nor_does_a_trace_that_is_damaged_or_empty(sweep, suite_of, monkeypatch, trace):
    monkeypatch.setattr(stored_gpu, "timeline", lambda name: Timeline(trace, 3, {}))
    assert "No timeline: " in sweep(suite_of("spills", baseline="fa3"))


def test_the_report_gives_a_command_that_profiles_the_worst_loss(sweep, suite_of, run_fabench, monkeypatch):
    monkeypatch.setitem(stored_gpu.CALLS, "decode-mine", stored_gpu.CALLS["spills"])
    monkeypatch.setattr(stored_gpu, "timeline", lambda name, timeline=stored_gpu.timeline: timeline("spills"))
    suite = suite_of("none")
    command = re.search("fabench (profile SUITE .*)", sweep(suite, "--kernel", "mine=decode.py:attend"))[1]
    assert "mine on decode" in run_fabench(*shlex.split(command.replace("SUITE", str(suite)))).stdout


def test_the_causes_survive_a_merge(sweep, suite_of, run_fabench, tmp_path):
    sweep(suite_of("spills", baseline="fa3"))
    assert "Register spills" in run_fabench("merge", "out", "--out", "merged").stdout


@pytest.fixture
def ab(gpu, run_fabench, suite_of, tmp_path):
    def run(old, new, *flags):
        suite = suite_of(old, baseline="fa3")
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "old"]):
            subprocess.run(["git", *words], cwd=tmp_path, check=True)
        suite.write_text(suite.read_text().replace(f'"fault": "{old}"', f'"fault": "{new}"'))
        return " ".join(run_fabench("ab", suite, "HEAD", *flags).stdout.split())

    return run


def test_ab_says_what_changed_in_the_launches(gpu, ab, run_fabench):
    output = ab("none", "spills", "--out", "out")
    for change in (
        "time 178 us 271 us",
        "registers 113 32",
        "spilled bytes per thread 0 224",
        "spill traffic 0 MB 874 MB",
    ):
        assert change in output
    assert "grid" not in output
    assert [(names, revision.label == "HEAD") for _, names, revision in gpu.ncu_runs] == [
        (["spills"], False),
        (["none"], True),
    ]
    assert "registers 113 32" in " ".join(run_fabench("compare", "out/old", "out/new").stdout.split())


def test_ab_takes_counters_only_for_a_regression(gpu, ab):
    assert ("launches 64 1" in ab("many-launches", "none"), gpu.ncu_runs) == (True, [])


@pytest.mark.parametrize(("new", "flags"), [("none", []), ("spills", ["--no-profile"])])
def test_ab_says_nothing_of_the_same_launches_or_when_told_not_to(ab, new, flags):
    output = ab("none", new, *flags)
    assert "REGRESS" in output and "What changed" not in output
