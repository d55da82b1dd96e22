"""What each of a user's three functions is given, and what it may return."""

import subprocess
import sys

import pytest

from fabench.suite import load_suite, parse_suite
from tests.runner.in_process import measure, write_suite

PAGED = "op: decode, kv_len: 40, batch: 2, ragged: true, page_size: 16, softcap: 5"
SOURCE = """
from tests.gallery.mistaken import tiled
class Wrapper:
    def __init__(self, **layout): self.layout = layout
def plan(q, k, v, cache_seqlens, page_table, gain=1):
    assert not (q.any() or k.any() or v.any()) and k.shape == (6, 16, 1, 16)
    time.sleep(0.002)
    return {"wrapper": Wrapper(cache_seqlens=cache_seqlens, page_table=page_table), "out": torch.empty_like(q) * gain}
def pack(q, k, v, cache_seqlens):
    return q, k.transpose(1, 2).contiguous(), v
def run(q, k, v, causal, softcap, wrapper, out):
    return out.copy_(tiled(q, k.transpose(1, 2), v, causal, softcap=softcap, **wrapper.layout))
def lacks_softcap(q, k, v, causal, wrapper, out): pass
def needs_sinks(q, k, v, causal, softcap, sinks, wrapper, out): pass
def lacks_out(q, k, v, causal, softcap, wrapper): pass
def lists(q, k, v, cache_seqlens, page_table): return [page_table]
def works(q, k, v, **keywords): return {"answer": tiled(q, k, v, **keywords)}
def copies(q, k, v, answer): return answer.clone()
def boxes(q, k, v, **_): return q, k, v, {"answer": [Wrapper()]}
"""
BOTH = "plan: 'mine.py:plan', prepare: 'mine.py:pack'"


def test_a_plan_sees_no_values_and_is_timed_apart(tmp_path):
    suite = write_suite(tmp_path, SOURCE, {"run": f"{BOTH}, args: {{gain: 2}}"}, PAGED, "baseline: reference")
    records = measure(suite)
    assert (records["run"].status, records["run"].reason) == ("ok", None)
    assert records["run"].plan_us >= 2000 and records["reference"].plan_us is None


@pytest.mark.parametrize(
    ("name", "keys", "status", "words"),
    [
        ("lacks_softcap", BOTH, "unsupported", "needs softcap, which lacks_softcap or plan or pack does not take"),
        ("needs_sinks", BOTH, "unsupported", "needs_sinks requires sinks"),
        ("lacks_out", BOTH, "crashed", "plan returns out, which lacks_out does not take"),
        ("run", "plan: 'mine.py:lists'", "crashed", "must return a dict of keywords, not list"),
        ("copies", "plan: 'mine.py:works'", "wrong", "is off by"),
        ("copies", "prepare: 'mine.py:boxes'", "crashed", "returns a Wrapper in answer"),
    ],
)
def test_functions_that_do_not_fit_together_say_why(tmp_path, name, keys, status, words):
    record = measure(write_suite(tmp_path, SOURCE, {name: keys}, PAGED, "baseline: reference"))[name]
    assert (record.status, record.latency_us) == (status, None)
    assert words in record.reason


def test_a_flag_names_all_three_and_a_build():
    flag = "mine=a, b.py:run,plan=p.py:plan, prepare=pkg.mod:pack,build=make a,b"
    spec = parse_suite("workloads: [{seq_len: 8, kernels: fused}]", kernels=[flag]).kernel("mine")
    assert (*spec.functions, spec.build) == ("a, b.py:run", "p.py:plan", "pkg.mod:pack", "make a,b")


@pytest.mark.parametrize("package", ["root_package", "src/src_package"])
def test_a_file_imports_the_packages_of_its_repository(tmp_path, monkeypatch, package):
    monkeypatch.setattr(sys, "path", list(sys.path))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for folder in (package, "bench"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / package / "__init__.py").write_text("from fused_mqa.reference import attention as attend")
    write_suite(tmp_path / "bench", f"from {package.rpartition('/')[2]} import attend", {"attend": ""})
    assert measure(load_suite(str(tmp_path / "bench/suite.yaml")))["attend"].status == "ok"
