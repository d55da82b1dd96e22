"""A run folder under kills, full disks, second sweeps and flags."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fabench.errors import RunFolderError
from fabench.results import Profile, RunWriter, merge_runs, read_run, write_file


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def sweep(measure):
    def finish(folder, info, **flags):
        with RunWriter(folder, info, **flags) as writer:
            for case in writer.run().pending_cases():
                writer.add_case(measure(case, rel_error=1 / 3))
            for record in writer.run().pending_profiles():
                writer.add_profile(Profile(case_id=record.case_id, kernel=record.kernel, sram_pct=200 / 3))
            return writer.run()

    return finish


def test_a_run_reads_back_as_it_was_written(tmp_path, info, sweep):
    written, read = sweep(tmp_path, info), read_run(tmp_path)
    assert read.finished
    assert read.records == written.records
    assert read.info == info.model_copy(update={"suite": info.suite.model_copy(update={"folder": None})})


def test_a_case_that_is_measured_again_replaces_its_records(tmp_path, info, measure):
    with RunWriter(tmp_path, info) as writer:
        writer.add_case(measure(info.suite.cases[0]))
        writer.add_case(measure(info.suite.cases[0], samples_us=[5] * 6))
        with pytest.raises(ValueError, match="one record for each kernel"):
            writer.add_case(measure(info.suite.cases[1])[:1])
    assert [record.speedup for record in read_run(tmp_path).records] == [1, 4]


def test_a_run_cut_anywhere_opens_and_resumes_to_the_same_bytes(tmp_path, info, sweep):
    sweep(tmp_path, info)
    results = tmp_path / "results.jsonl"
    whole = results.read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in (0, *(end + offset for end in line_ends for offset in (-30, -1, 0, 1))):
        results.write_bytes(whole[:cut])
        whole_cases = sum(end - 1 <= cut for end in line_ends[1:6:2])
        assert len(read_run(tmp_path).records) == 2 * whole_cases
        sweep(tmp_path, info, resume=True)
        assert results.read_bytes() == whole


def test_resume_tries_a_failed_profile_again(tmp_path, info, measure, sweep):
    case = info.suite.cases[0]
    with RunWriter(tmp_path, info) as writer:
        writer.add_case(measure(case))
        writer.add_profile(Profile(case_id=case.case_id, kernel="fused", status="failed", reason="no permission"))
    sweep(tmp_path, info, resume=True)
    record = read_run(tmp_path).record(case.case_id, "fused")
    assert (record.profile_status, record.profile_reason) == ("ok", None)


def test_a_damaged_line_is_named_and_not_cut_away(tmp_path, info, sweep):
    sweep(tmp_path, info)
    results = tmp_path / "results.jsonl"
    results.write_text(results.read_text().replace("[10,", "[0,", 1))
    before = contents(tmp_path)
    with pytest.raises(RunFolderError, match=r"results.jsonl:2: this line is damaged: samples_us"):
        sweep(tmp_path, info, resume=True)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path, info, sweep):
    sweep(tmp_path, info)
    before = contents(tmp_path)
    hold = (
        "import sys; from fabench.results import RunWriter, read_run; run = read_run(sys.argv[1]);"
        "writer = RunWriter(run.folder, run.info, resume=True); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        for flags in ({}, {"force": True}, {"resume": True}):
            with pytest.raises(RunFolderError, match="another fabench is writing"):
                RunWriter(tmp_path, info, **flags)
        first.kill()
        assert first.wait() == -signal.SIGKILL
    assert sweep(tmp_path, info, resume=True).finished
    assert contents(tmp_path) == before


def test_a_run_is_not_overwritten_without_force(tmp_path, info, sweep):
    sweep(tmp_path, info)
    before = contents(tmp_path)
    with pytest.raises(RunFolderError, match=r"already holds a run.*--resume.*--force"):
        RunWriter(tmp_path, info)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.md", "results.jsonl"])
@pytest.mark.parametrize("resume", [False, True])
def test_nor_is_a_file_of_the_users(tmp_path, info, name, resume):
    (tmp_path / name).write_text("mine")
    with pytest.raises(RunFolderError, match=f"holds {name}"):
        RunWriter(tmp_path, info, resume=resume)
    assert contents(tmp_path) == {name: b"mine"}


def test_force_removes_the_old_run_and_nothing_else(tmp_path, info, sweep):
    shutil.copytree(Path(__file__).parent / "stored_v1_with_pages", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "report.md").open("a") as report:
        report.write("![](plots/mine.png)\n![](plots/../notes.txt)\n![](plots/copy.png)x\n")
    shutil.copy(tmp_path / "plots/speedup.png", tmp_path / "plots/copy.png")
    for name in ("plots/latency.png", "plots/mine.png", "notes.txt"):
        write_file(tmp_path / name, "x")
    RunWriter(tmp_path, info, force=True).close()
    mine = {"plots/latency.png", "plots/mine.png", "plots/copy.png", "notes.txt"}
    assert set(contents(tmp_path)) == {"run.json", "results.jsonl", *mine}
    assert read_run(tmp_path).records == []


@pytest.mark.parametrize("name", ["run.json", "results.jsonl", "results.csv", "report.md", "report.html", "junit.xml"])
def test_force_renames_a_file_of_the_users_that_has_a_runs_name(tmp_path, info, sweep, name):
    stem, kind = name.split(".")
    (tmp_path / name).write_text("mine")
    (tmp_path / f"{stem}-kept.{kind}").write_text("older")
    assert sweep(tmp_path, info, force=True).finished
    assert [(tmp_path / f"{stem}-{end}.{kind}").read_text() for end in ("kept", "kept-2")] == ["older", "mine"]


def test_a_report_of_the_users_in_a_run_survives_resume_and_force(tmp_path, info, sweep):
    sweep(tmp_path, info)
    (tmp_path / "report.md").write_text("# fabench notes")
    with pytest.raises(RunFolderError, match=r"report.md, which fabench did not write"):
        sweep(tmp_path, info, resume=True)
    sweep(tmp_path, info, force=True)
    assert (tmp_path / "report-kept.md").read_text() == "# fabench notes"


def test_a_suite_too_large_to_read_back_replaces_nothing(tmp_path, info, sweep, monkeypatch):
    sweep(tmp_path, info)
    before = contents(tmp_path)
    monkeypatch.setattr("fabench.results.writer.MAX_INFO_BYTES", 100)
    with pytest.raises(RunFolderError, match="too large to store"):
        RunWriter(tmp_path, info, force=True)
    assert contents(tmp_path) == before


OTHER_SUITE = "workloads: [{name: w, seq_len: [1K, 2K], baseline: fa3, kernels: [fused]}]"
CHANGES = [
    ({"gpu": "H200"}, r"the GPU differs \(H100 and H200\)"),
    ({"torch": "2.12.0"}, "torch differs"),
    ({"suite": OTHER_SUITE}, r"the suite differs \(cases of workload 'w'"),
    ({"only": "K"}, "--only differs"),
    ({"profile": False}, "--no-profile differs"),
]


@pytest.mark.parametrize(("change", "message"), [*CHANGES, ({"shard_count": 2}, "--shard differs")])
def test_resume_refuses_a_change(tmp_path, make_info, sweep, change, message):
    sweep(tmp_path, make_info())
    before = contents(tmp_path)
    with pytest.raises(RunFolderError, match=message):
        RunWriter(tmp_path, make_info(**change), resume=True)
    assert contents(tmp_path) == before


def test_a_full_disk_is_named_and_leaves_the_run_whole(tmp_path, info, measure, sweep, monkeypatch):
    real_write, room = os.write, [50]

    def write(file, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_write(file, data[: room.pop()])

    with RunWriter(tmp_path, info) as writer:
        writer.add_case(measure(info.suite.cases[0]))
        before = contents(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(RunFolderError, match=r"the disk is full.*--resume"):
            patch.setattr(os, "write", write)
            writer.add_case(measure(info.suite.cases[1]))
    assert contents(tmp_path) == before
    assert sweep(tmp_path, info, resume=True).finished


def test_a_file_in_place_of_the_folder_is_named(tmp_path, info):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RunFolderError, match="is a file, not a folder"):
        RunWriter(tmp_path / "file", info, force=True)
    with pytest.raises(RunFolderError, match="cannot write"):
        write_file(tmp_path / "file" / "report.md", "x")


def test_shards_merge_into_the_run_that_one_sweep_gives(tmp_path, make_info, sweep):
    shards = [sweep(tmp_path / str(k), make_info(shards=(k,), shard_count=3)).folder for k in (3, 1, 2)]
    part = merge_runs(shards[:2], tmp_path / "part")
    assert [part.left_out(case) for case in part.suite.cases] == [False, True, False]
    merge_runs([part.folder, shards[2]], tmp_path / "merged")
    merged, whole = read_run(tmp_path / "merged"), sweep(tmp_path / "whole", make_info())
    assert (merged.records, merged.info.selection) == (whole.records, whole.info.selection)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *CHANGES,
        ({"commit": "def"}, "git commit differs"),
        ({"shard_count": 3}, "number of shards differs"),
        ({"shards": (1,)}, "both hold shard 1/2"),
    ],
)
def test_merge_refuses_runs_that_are_not_shards_of_one(tmp_path, make_info, sweep, change, message):
    sweep(tmp_path / "a", make_info(shard_count=2))
    sweep(tmp_path / "b", make_info(**{"shards": (2,), "shard_count": 2} | change))
    with pytest.raises(RunFolderError, match=message):
        merge_runs([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_merge_never_replaces_a_shard(tmp_path, info, sweep):
    sweep(tmp_path, info)
    with pytest.raises(RunFolderError, match="one of the runs to merge"):
        merge_runs([tmp_path], tmp_path, force=True)
