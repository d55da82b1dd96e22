"""`fabench ab` on real git repositories, by a clock that the tests control."""

import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

from fabench.results import read_run
from tests.cli.repositories import KERNEL, commit, git, last_line, snapshot, suite, write

ROOT = Path(__file__).parents[2]
FILES = {"k.py": KERNEL, "pace.py": "MS = 10", "s.yaml": suite()}


def test_the_working_tree_is_timed_against_a_commit_and_left_untouched(ab, fabench):
    commit({f"bench/{name}": text for name, text in FILES.items()})
    write({"bench/pace.py": "MS = 30"})
    before = snapshot()
    result = ab("bench/s.yaml", "HEAD", "--out", "../out")
    assert snapshot() == before
    assert (result.exit_code, last_line(result)) == (1, "REGRESSED: 1 regression in 1 record")
    assert "alternating pacing" in result.output and "+200.0% time" in result.output
    old, new = read_run("../out/old"), read_run("../out/new")
    assert [record.kernel for record in old.records] == ["mine"]
    assert new.environment.git_commit == f"{old.environment.git_commit}-dirty"
    assert "REGRESSED" in Path("../out/comparison.md").read_text()
    assert fabench("compare", "../out/old", "../out/new").exit_code == 1
    assert fabench("compare", "../out/new", "../out/old").exit_code == 0
    again = ab("bench/s.yaml", "HEAD", "--out", "../out")
    assert (again.exit_code, "--force" in again.output, "[1/1]" in again.output) == (2, True, False)


@pytest.mark.long
def test_two_commits_each_bring_their_own_package_and_args(ab, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path("lib").resolve()), prepend=":")  # as an editable install does
    keys = 'call: "mine:attend", args: {extra: %d}'
    commit({"lib/mine/__init__.py": KERNEL, "lib/pace.py": "MS = 10", "s.yaml": suite(keys % 40)})
    commit({"lib/pace.py": "MS = 20", "s.yaml": suite(keys % 0)})
    write({"lib/mine/__init__.py": "raise SystemExit('the working tree was imported')"})
    Path("lib/pace.py").unlink()
    monkeypatch.syspath_prepend("lib")
    result = ab("s.yaml", "HEAD~", "HEAD", "--out", "../out")
    assert last_line(result) == "NO REGRESSION in 1 record; a slowdown of over 5% is ruled out; 1 improved"
    [old], [new] = (read_run(f"../out/{side}").records for side in ("old", "new"))
    assert (old.config, new.config, old.latency_us, new.latency_us) == ("extra=40", "extra=0", 50e3, 20e3)


@pytest.mark.long
def test_our_own_kernels_come_from_each_revision(ab):
    shutil.copytree(ROOT / "kernels", "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    commit({"s.yaml": "workloads: [{seq_len: 16, heads: 1, head_dim: 16, kernels: fused}]"})
    with open("kernels/fused_mqa/__init__.py", "a") as file:
        file.write("\nattention = lambda q, *_, **__: q * 0\n")
    result = ab("s.yaml", "HEAD")
    assert result.exit_code == 1
    assert "was ok, now wrong" in " ".join(result.output.split())


@pytest.mark.parametrize(("busy_s", "code"), [(3, 1), (1e9, 4)])
@pytest.mark.long
def test_on_a_busy_host_it_measures_on_and_never_passes_a_call_three_times_slower(ab, clock, busy_s, code):
    commit(FILES)
    write({"pace.py": "MS = 30"})
    waits = itertools.cycle([1, 8])
    clock.noise = lambda kernel, now: next(waits) if now < busy_s and "old" in kernel else 1
    result = ab("s.yaml", "HEAD", "--out", "../out")
    assert result.exit_code == code, result.output
    assert clock.now > (30 if code == 4 else 3)
    assert last_line(result).startswith("CANNOT TELL" if code == 4 else "REGRESSED")
    assert 'failures="0"' not in Path("../out/comparison.xml").read_text()


@pytest.mark.long
def test_a_cpu_adds_no_rounds_around_a_gpus_tolerance(ab, clock):
    commit(FILES)
    draw = random.Random(0)
    clock.noise = lambda kernel, now: draw.gauss(1.005 if "new" in kernel else 1, 0.005)
    assert ab("s.yaml", "HEAD").exit_code == 0
    assert clock.now < 0.6


@pytest.mark.long
def test_an_old_side_that_cannot_load_is_no_pass(ab):
    files = {"k.py": f"import vendored\n{KERNEL}", "other.py": KERNEL, ".gitignore": "vendored.py", "vendored.py": ""}
    commit(FILES | files | {"s.yaml": suite(other='call: "other.py:attend"')})
    result = ab("s.yaml", "HEAD", "--out", "../out")
    assert result.exit_code == 2
    assert last_line(result).startswith("INCOMPLETE: in the old revision, mine could not be measured (unavailable")
    assert all("INCOMPLETE" in Path(f"../out/comparison.{kind}").read_text() for kind in ("md", "html", "xml"))


@pytest.mark.long
def test_a_pull_request_can_add_the_first_kernel_and_later_ones(ab):
    commit({"README": ""})
    write(FILES)
    untracked = ab("s.yaml", "HEAD")
    assert (untracked.exit_code, "HEAD does not have k.py:attend" in untracked.output) == (2, True)
    commit({})
    first = ab("s.yaml", "HEAD~", "--strict")
    assert (first.exit_code, last_line(first)) == (0, "NO REGRESSION in 0 records; no slowdown is ruled out; 1 new")
    others = {"function": 'call: "k.py:second"', "option": 'call: "k.py:attend", args: {fast: 1}'}
    write({"k.py": KERNEL.replace("extra=0", "extra=0, fast=0") + "second = attend", "s.yaml": suite(**others)})
    later = ab("s.yaml", "HEAD", "--strict")
    assert (later.exit_code, last_line(later).endswith("; 2 new")) == (0, True), later.output


@pytest.mark.long
def test_each_revision_has_its_own_plan_and_a_pull_request_can_add_a_mask(ab):
    keys = 'call: "k.py:attend", plan: "plan.py:plan"'
    commit(FILES | {"plan.py": "def plan(q, k, v): return {'extra': 0}", "s.yaml": suite(keys)})
    masked = suite(keys).replace("seq_len", "mask: [none, 'masks.py:every'], seq_len")
    write({"masks.py": "def every(b, h, q, kv): return kv >= 0", "s.yaml": masked})
    write({"plan.py": "def plan(q, k, v): return {'extra': 10}"})
    assert last_line(ab("s.yaml", "HEAD")) == "REGRESSED: 1 regression in 1 record; 1 new"


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.long
def test_a_typed_kernel_is_compared_in_the_users_repository(ab, monkeypatch, outside):
    commit(FILES | {"s.yaml": suite().replace("[mine]", "[reference]").replace("mine", "unused")})
    write({"pace.py": "MS = 20"})
    if outside:
        monkeypatch.chdir("..")
        result = ab("my repo/s.yaml", "HEAD", "--kernel", "mine=my repo/k.py:attend")
    else:
        result = ab("smoke", "HEAD", "--only", "seq_len=64", "--kernel", "mine=k.py:attend")
    assert (result.exit_code, last_line(result).startswith("REGRESSED: 1 regression in 1 record")) == (1, True), (
        result.output
    )


@pytest.mark.long
def test_a_submodule_is_each_revisions_own(ab):
    commit({"pace.py": "MS = 10"}, "../library")
    commit({"k.py": f"import sys; sys.path.insert(0, 'third party')\n{KERNEL}", "s.yaml": suite()})
    git("submodule", "add", "../library", "third party")
    commit({})
    commit({"pace.py": "MS = 20"}, "third party")
    assert ab("s.yaml", "HEAD").exit_code == 1


@pytest.mark.parametrize("where", ["working tree", "installed copy"])
@pytest.mark.long
def test_changed_code_that_both_sides_share_is_no_pass(ab, monkeypatch, where):
    site = Path("../site-packages").resolve()
    record = {"pace-1.dist-info/RECORD": "pace.py,,", "pace-1.dist-info/direct_url.json": "{}"}
    write({"pace.py": "MS = 10", "pace-1.dist-info/METADATA": "Name: pace", **record}, site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    head = f"import runpy; runpy.run_path({str(Path('lib/pace.py').resolve())!r})\n" * (where == "working tree")
    kernel = KERNEL.replace("from pace import MS", "MS = 10") if head else KERNEL
    commit({"k.py": head + kernel, "lib/pace.py": "MS = 10", "s.yaml": suite()})
    write({"lib/pace.py": "MS = 30"})
    result = ab("s.yaml", "HEAD")
    assert (result.exit_code, where in last_line(result), "lib/pace.py" in last_line(result)) == (2, True, True)


def test_what_cannot_be_compared_exits_2(ab):
    write({"s.yaml": "workloads: [{seq_len: 16, kernels: [fused, reference]}]", "../k.py": KERNEL})
    assert "is in no git repository" in ab("s.yaml", "HEAD").output
    commit({})
    for arguments, words in [
        (("s.yaml", "mian"), "'mian' is no revision"),
        (("s.yaml", "HEAD"), "both revisions would run the same"),
        (("smoke", "HEAD"), "my repo holds the code of none"),
        (("smoke", "HEAD", "--kernel", "mine=../k.py:attend"), "does not hold the code of ../k.py:attend"),
        (("suites/ci.yaml", "HEAD"), "suites/ci.yaml: no such file; the bundled suite of that name is just 'ci'"),
    ]:
        result = ab(*arguments)
        assert (result.exit_code, words in result.output) == (2, True), result.output
