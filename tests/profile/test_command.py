"""`fabench profile` and its diagnoses, on stored profiles."""

import json

import pytest

from fabench.results import read_run
from tests.profile.stored_gpu import FAULTS, NO_PERMISSION, PLANTED, STORED

SUITE = PLANTED / "suite.yaml"


def causes(calls):
    return {kernel: call["diagnosis"]["cause"] for kernel, call in calls.items()}


def test_each_planted_fault_gets_its_diagnosis_and_the_unharmed_kernel_none(profiled):
    calls = profiled()
    assert causes(calls) == {"none": None} | {fault: fault for fault in FAULTS}
    assert "decode.py:35" in calls["bank-conflicts"]["diagnosis"]["finding"]
    assert "for each query head" in calls["rereads"]["diagnosis"]["finding"]


@pytest.mark.gpu
@pytest.mark.long
def test_the_same_holds_on_this_gpu(run_fabench):
    calls = json.loads(run_fabench("profile", SUITE, "--json").stdout)["calls"]
    if reason := calls[0]["profile_reason"]:
        pytest.skip(reason)
    assert [call["diagnosis"]["cause"] for call in calls] == [None, *FAULTS]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_needs_no_baseline_to_be_found(profiled, suite_of, fault):
    assert causes(profiled(suite=suite_of(fault))) == {fault: fault}


@pytest.mark.parametrize(
    ("name", "baseline", "cause"),
    [
        ("decode-fa3", None, None),
        ("small-fa3", None, None),
        ("prefill-fa3", None, None),
        ("prefill-cudnn", None, None),
        ("prefill-cudnn", "fa3", "imbalance"),  # its idle SMs count only where they explain a loss
        ("prefill-fa2", "fa3", None),  # it spills, but does not wait for that
        ("prefill-one-warp", None, "spills"),
        ("short-unfused", None, "intermediates"),
        ("short-waits", None, "host-gaps"),
    ],
)
def test_other_kernels(profiled, suite_of, name, baseline, cause):
    assert causes(profiled(suite=suite_of(name, baseline=baseline)))[name] == cause


def test_without_permission_the_timeline_and_the_compiler_still_speak(gpu, profiled, run_fabench):
    gpu.refusal = NO_PERMISSION
    calls = profiled()
    assert {kernel for kernel, cause in causes(calls).items() if cause} == {"spills", "few-programs", "many-launches"}
    assert all("--cap-add SYS_ADMIN" in call["profile_reason"] and call["timeline"] for call in calls.values())
    (launch,) = calls["spills"]["launches"]
    assert (launch["local_bytes"], launch["limited_by"], launch["counters"]) == (224, ["shared memory"], None)
    assert "No counters for 7 calls" in run_fabench("profile", SUITE).stdout


def test_it_shows_a_kernel_beside_the_baseline_and_ends_with_one_diagnosis(gpu, run_fabench):
    result = run_fabench("profile", SUITE, "--kernel", "mine fault=uncoalesced")
    *tables, diagnosis, next_step = result.stdout.splitlines()
    assert "0.27x the speed of mine fault=none. Uncoalesced global accesses" in diagnosis
    assert next_step.startswith("Next step: Let neighbouring threads")
    shown = "\n".join(tables)
    assert "fault=spills" not in shown
    for text in ("HBM 89%", "L1 and shared memory 93%", "4: registers", "decode.py:31", "triton/language/"):
        assert text in shown


def test_ncu_leaves_the_clocks_alone_and_replays_one_of_many_launches(gpu, profiled):
    profiled()
    assert [names for _, names, _ in gpu.ncu_runs] == [["none", *FAULTS[:-1]], ["many-launches"]]
    words = [" ".join(arguments) for arguments, *_ in gpu.ncu_runs]
    assert all("--clock-control none" in each for each in words)
    assert ["--launch-count 1" in each for each in words] == [False, True]


def test_force_replaces_its_own_files_and_none_of_the_users(profiled, run_fabench, tmp_path):
    out = tmp_path / "out"
    (out / "profiles").mkdir(parents=True)
    (out / "profiles" / "mine.ncu-rep").write_text("mine")
    spills = profiled()["spills"]
    assert (out / spills["timeline"]).read_bytes() == (STORED / "spills.trace.json").read_bytes()
    assert (spills["report"], (out / spills["report"]).is_file()) == ("profiles/mine-2.ncu-rep", True)
    assert run_fabench("profile", SUITE, "--out", "out").exit_code == 2

    stored = out / "results.jsonl"
    stored.write_text(stored.read_text().replace(spills["timeline"], "../s.json"))
    (tmp_path / "s.json").write_text("outside")
    (none,) = profiled("--force", "--kernel", "mine fault=none").values()
    left = {f"profiles/{path.name}" for path in (out / "profiles").iterdir()}
    assert left == {none["timeline"], none["report"], "profiles/mine.ncu-rep", spills["timeline"]}
    assert [path.read_text() for path in (out / "profiles" / "mine.ncu-rep", tmp_path / "s.json")] == [
        "mine",
        "outside",
    ]


def test_source_lines_stay_text_on_the_pages(profiled, run_fabench, tmp_path):
    profiled()
    stored = tmp_path / "out" / "results.jsonl"
    stored.write_text(stored.read_text().replace("tl.gather(", "<script>alert(1)</script>|"))
    assert read_run(tmp_path / "out").launch_profiles
    assert run_fabench("report", "out").exit_code == 0
    assert "&lt;script&gt;alert(1)" in (tmp_path / "out" / "report.html").read_text()
    assert "keys[:, None] &lt; length" in (tmp_path / "out" / "profile.html").read_text()


def test_a_kernel_that_cannot_be_traced_costs_only_its_own_profile(gpu, run_fabench):
    gpu.untraceable = {"spills"}
    result = run_fabench("profile", SUITE)
    assert "No timeline: KeyError" in result.stdout and "Bank conflicts" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("NO PROFILE: mine fault=spills could not")
    assert result.exit_code == 2


@pytest.mark.long
def test_on_a_cpu_it_says_that_it_needs_a_gpu(run_fabench, tmp_path):
    result = run_fabench("profile", "smoke", "--device", "cpu")
    assert (result.exit_code, "needs a CUDA GPU" in result.output, list(tmp_path.iterdir())) == (2, True, [])
