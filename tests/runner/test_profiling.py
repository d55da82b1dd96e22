import fcntl
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fabench import ncu
from fabench.results import Environment, Record
from fabench.revisions.checkout import Revision
from fabench.runner import precompile
from fabench.runner.process import Worker
from fabench.runner.profiling import profile_records
from fabench.runner.protocol import Open, ProfileJob, failed_mark, finished_mark
from fabench.runner.worker import profiled
from fabench.suite import parse_suite
from tests.inputs.cases import CPU, NO_SUITE, small_case
from tests.runner.in_process import write_suite

GPU = Environment(device="cuda")
SAMPLE = Path(__file__).parents[1] / "ncu" / "samples" / "raw_base.csv"


def record(kernel, case=None, **fields):
    return Record(case=case or small_case(), kernel=kernel, baseline="sdpa", status="ok", **fields)


@pytest.fixture
def ncu_runs(monkeypatch):
    """Replaces ncu with one under which the kernel `dies` ends the process, and `raises` raises."""
    runs, launches = [], ncu.read_report(SAMPLE).launches[1:2]

    def profile_ranges(command, ranges, *, env, timeout_s, flush_caches, capability):
        with open(command[-1], "rb") as plan:
            _, jobs = pickle.load(plan)
            with pytest.raises(BlockingIOError):  # which is how the profiled process knows that the sweep lives
                fcntl.flock(plan, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert ranges == [job.name for job in jobs]
        assert env["FUSED_MQA_FALLBACK"] == "0"
        runs.append(([job.record.kernel for job in jobs], flush_caches))
        output, found = "", {}
        for job in jobs:
            found[job.name] = launches
            if job.record.kernel == "dies":
                return ncu.RangeProfile(found, "The program failed.", output)
            output += failed_mark(job) + "KeyError\n" if job.record.kernel == "raises" else finished_mark(job)
        return ncu.RangeProfile(found, None, output)

    monkeypatch.setattr(ncu, "profile_ranges", profile_ranges)
    return runs


def test_all_cases_share_one_process_unless_their_l2_differs(ncu_runs):
    records = [record("a"), record("warm", small_case(l2="warm")), record("b", small_case(batch=2))]
    profiles = list(profile_records(NO_SUITE, records, GPU, None))
    assert ncu_runs == [(["a", "b"], True), (["warm"], False)]
    assert all(profile.status == "ok" and profile.launches == 1 and profile.dram_bytes for profile in profiles)


def test_a_kernel_that_fails_under_ncu_costs_its_own_profile_only(ncu_runs):
    profiles = profile_records(NO_SUITE, [record(name) for name in ("a", "raises", "dies", "b")], GPU, None)
    assert [(profile.kernel, profile.reason) for profile in profiles] == [
        ("a", None),
        ("raises", "KeyError"),
        ("dies", "The program failed."),
        ("b", None),
    ]
    assert [kernels for kernels, _ in ncu_runs] == [["a", "raises", "dies", "b"], ["b"]]


def test_without_ncu_every_profile_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(ncu.tool, "find_ncu", lambda: None)
    profiles = profile_records(NO_SUITE, [record("a"), record("b")], GPU, None)
    assert [(profile.status, profile.reason) for profile in profiles] == [("failed", ncu.NOT_FOUND)] * 2


def test_a_range_holds_one_call_with_the_settings_that_were_timed(tmp_path, monkeypatch, capsys):
    source = "def loud(q, k, v, **keywords): print('call')\ndef raises(q, k, v, **keywords): raise KeyError"
    suite = write_suite(tmp_path, source, {"loud": "", "raises": ""}, "op: decode, kv_len: 32")
    monkeypatch.setattr(profiled.nvtx, "start_range", lambda name: print("start", name))
    monkeypatch.setattr(profiled.nvtx, "end_range", lambda marked: print("end"))
    monkeypatch.setattr(
        profiled, "faulthandler", type("Timer", (), {"__getattr__": lambda *_: lambda *_, **__: None})()
    )
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *_, **__: print(*q.shape) or q)
    case = suite.cases[0]
    records = [record("raises", case), record("loud", case), record("sdpa", case, settings={"grouping": "fold"})]
    profiled._run_case(suite, [ProfileJob(f"r{n}", each) for n, each in enumerate(records)], CPU)
    failure, *lines = capsys.readouterr().out.splitlines()
    assert failure.startswith("r0 failed: KeyError")
    assert lines[:5] == ["call", "start r1", "call", "end", "r1 finished"]
    assert lines[5:] == ["1 1 2 16", "start r2", "1 1 2 16", "end", "r2 finished"]


VARIANTS = parse_suite("""
baseline: sdpa
defaults: {heads: 2, head_dim: 32}
workloads:
  - {name: a, seq_len: [64, 16], dtype: [fp16, bf16], inputs: [normal, sink], kernels: [portable, reference]}
  - {name: b, op: decode, kv_len: [16, 32], kernels: [portable]}
""")


def test_each_variant_of_our_kernels_is_compiled_once_on_its_smallest_case():
    jobs = precompile.variants(VARIANTS, VARIANTS.cases)
    assert [(job.kernel, job.case.op, job.case.kv_len, job.case.dtype) for job in jobs] == [
        ("portable", "prefill", 16, "fp16"),
        ("portable", "prefill", 16, "bf16"),
        ("portable", "decode", 16, "fp16"),
        ("portable", "decode", 32, "fp16"),
    ]


def test_the_compiling_workers_share_the_jobs_and_have_ended_on_return(monkeypatch):
    answered = []

    class Watched(Worker):
        def ask(self, request):
            super().ask(request)
            answered.append((self, request))

    monkeypatch.setattr(precompile, "Worker", Watched)
    monkeypatch.setattr(precompile, "_usable_cores", lambda: 3)
    precompile.precompile(VARIANTS, VARIANTS.cases, "cpu")
    assert {request for _, request in answered if hasattr(request, "case")} == set(
        precompile.variants(VARIANTS, VARIANTS.cases)
    )
    assert [worker.usable for worker in {worker for worker, _ in answered}] == [False, False]


@pytest.mark.long
def test_the_profiled_process_runs_the_revision_that_it_is_given(tmp_path):
    for name in ("old", "tree"):
        (tmp_path / name).mkdir()
        source = f"def loud(q, k, v, **keywords): print('code of {name}')"
        suite = write_suite(tmp_path / name, source, {"loud": ""})
    opening = Open(suite, "cpu", Revision("old", None, tmp_path / "tree", tmp_path / "old"))
    with open(tmp_path / "plan", "wb") as plan:
        pickle.dump((opening, [ProfileJob("job", record("loud", suite.cases[0]))]), plan)
        plan.flush()
        fcntl.flock(plan, fcntl.LOCK_EX)
        output = subprocess.check_output([sys.executable, "-m", profiled.__name__, plan.name], text=True)
    assert output.splitlines() == ["code of old", "code of old", "job finished"]
