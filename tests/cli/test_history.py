"""`fabench history` on real git repositories, by a clock that the tests control."""

import json
import shutil
from pathlib import Path

import pytest

from fabench.results.history import HistoryFolder
from tests.cli.repositories import KERNEL, commit, git, last_line, snapshot, suite, write

ROOT = Path(__file__).parents[2]
FILES = {"k.py": KERNEL, "pace.py": "MS = 10", "s.yaml": suite()}
# The time comes from a file that only the build makes.
BUILT = 'call: "k.py:attend", build: "git rev-parse HEAD >> $TEST_LOG; cp pace.in pace.py"'


@pytest.fixture
def history(ab, fabench):
    return lambda *args: fabench("history", *args, "--out", "../out", "--device", "cpu")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Gives the commits that were built since it was last asked."""
    monkeypatch.setenv("TEST_LOG", str(log := tmp_path / "log"))

    def taken():
        lines = log.read_text().split() if log.exists() else []
        log.write_text("")
        return lines

    return taken


@pytest.mark.long
def test_it_finds_a_step_past_a_broken_commit_and_later_measures_only_what_is_new(history, builds):
    kernel = KERNEL.replace("MS + extra", "MS if q.shape[1] == 32 else 10")
    ids = [commit({"k.py": kernel, "pace.in": "MS = 10", "s.yaml": suite(BUILT).replace(": 16,", ": [16, 32],", 1)})]
    Path("pace.in").unlink()
    ids += [commit({}), commit({"pace.in": "MS = 15"}, subject="<b>Slower</b>"), commit({"notes": ""})]
    before = snapshot()
    result = history("s.yaml", f"{ids[0]}..", "--json")
    found = json.loads(result.stdout)
    [step] = found["steps"]
    assert (result.exit_code, snapshot(), sorted(builds())) == (1, before, sorted(ids))
    assert (step["commit"], step["kernel"], step["change"], step["skipped"]) == (ids[2], "mine", 0.5, [ids[1]])
    assert step["case_id"].startswith("w/seq_len=32")
    assert [point["status"] for point in found["series"][0]["points"]] == ["ok", "unbuilt", "ok", "ok"]
    assert "&lt;b&gt;Slower" in Path("../out/history.html").read_text()
    assert 'failures="2"' in Path("../out/history.xml").read_text()

    git("commit", "--amend", "-qm", "Reworded")
    again = history("s.yaml", f"{ids[0]}..")
    assert (again.exit_code, last_line(again).startswith("REGRESSED: 1 slowdown stands"), builds()) == (1, True, [])
    lenient = history("s.yaml", f"{ids[0]}..", "--only", "seq_len=16")
    assert (lenient.exit_code, last_line(lenient).endswith("1 of 2 cases left out by --only")) == (0, True)
    new = commit({"notes": "more"})
    assert (history("s.yaml", f"{ids[0]}..").exit_code, builds()) == (1, [ids[0], new])


@pytest.mark.long
def test_an_interrupted_run_keeps_each_case_and_a_changed_suite_measures_what_changed(history, clock):
    commit({"k.py": KERNEL, "pace.py": "MS = 10"})
    commit({"notes": ""})
    write({"s.yaml": (two := suite().replace(": 16,", ": [16, 32],", 1))})

    def interrupt(kernel, now):
        if "seq_len=16" in Path("../out/measurements.json").read_text():
            raise KeyboardInterrupt
        return 1

    clock.noise = interrupt
    assert history("s.yaml", "HEAD~..").exit_code == 130
    assert "UNFINISHED" in Path("../out/history.html").read_text()
    clock.noise = lambda kernel, now: 1
    result = history("s.yaml", "HEAD~..")
    assert (result.exit_code, "[1/1] w/seq_len=32" in result.stderr) == (0, True), result.output
    write({"s.yaml": two.replace('attend"', 'attend", args: {extra: 5}')})
    result = history("s.yaml", "HEAD~..")
    assert ("[2/2]" in result.stderr, "15.0 ms" in result.stdout) == (True, True)


@pytest.mark.long
def test_a_commit_has_its_own_args_and_a_kernel_starts_where_it_was_added(history):
    commit({"README": ""})
    commit(FILES)
    slower = commit({"s.yaml": suite('call: "k.py:attend", args: {extra: 10}')})
    found = json.loads(history("s.yaml", "HEAD~2..", "--json").stdout)
    assert [(step["commit"], step["change"]) for step in found["steps"]] == [(slower, 1)]
    assert found["series"][0]["points"][0]["reason"].endswith("does not have mine yet")


@pytest.mark.long
def test_a_commit_in_which_no_worker_starts_is_marked(history):
    shutil.copytree(ROOT / "kernels", "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    whole = Path("kernels/fused_mqa/__init__.py").read_text()
    commit(FILES | {"kernels/fused_mqa/__init__.py": "def ("})
    commit({"kernels/fused_mqa/__init__.py": whole})
    result = history("s.yaml", "HEAD~..", "--json")
    statuses = [point["status"] for point in json.loads(result.stdout)["series"][0]["points"]]
    assert (result.exit_code, statuses) == (2, ["unavailable", "ok"])


@pytest.mark.long
def test_commits_that_may_have_run_one_binary_are_not_stored(history):
    commit(FILES | {"k.cu": ""})
    commit({"k.cu": "// slower"})
    result = history("s.yaml", "HEAD~..")
    assert (result.exit_code, "both may have run one binary" in result.stderr) == (2, True)
    with HistoryFolder(Path("../out")) as folder:
        assert folder.history.measurements == ()


@pytest.mark.long
def test_a_history_stays_on_one_model_of_device(history, fabench):
    commit(FILES)
    commit({"notes": ""})
    write({"../out/measurements.json": (ROOT / "tests/results/stored_history_v1.json").read_text()})
    for result in (history("s.yaml", "HEAD~.."), fabench("history", "s.yaml", "HEAD~..", "--out", "../out")):
        assert (result.exit_code, "measured on Simulated GPU" in result.stderr) == (2, True), result.output
    assert history("s.yaml", "HEAD~..", "--force").exit_code == 0


def test_what_cannot_be_measured_exits_2_and_replaces_nothing(history):
    commit({"s.yaml": suite()})
    commit({"notes": ""})
    write({"k.py": KERNEL})
    assert "HEAD does not have k.py:attend" in history("s.yaml", "HEAD~..").output
    commit({})
    assert "is in no case id" in history("s.yaml", "HEAD~..", "--only", "1G").output
    assert not Path("../out").exists()
    for name in ("measurements.json", "history.md"):
        write({f"../out/{name}": "{}"})
        result = history("s.yaml", "HEAD~..", "--force")
        assert (result.exit_code, name in result.output, Path("../out", name).read_text()) == (2, True, "{}")
